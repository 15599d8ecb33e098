//! Guesses from the weights alone which inputs of a matrix are large, so that int4 can round their columns with care.
//!
//! A few channels of a transformer's activations are tens of times larger than the rest, and cause much of the error.
//! Training leaves small weights on them in the value, up and down projections, so a small column there marks such a
//! channel. The query, key and gate projections show no such sign, but share their input with one that does.

use std::ops::Range;

use shardwright_kernels::Packing;

/// The end of a matrix's name, and what replaces it in the name of the matrix to look at.
const SOURCES: [(&str, &str); 6] = [
    ("self_attn.q_proj.weight", "self_attn.v_proj.weight"),
    ("self_attn.k_proj.weight", "self_attn.v_proj.weight"),
    ("v_proj.weight", "v_proj.weight"),
    ("gate_proj.weight", "up_proj.weight"),
    ("up_proj.weight", "up_proj.weight"),
    ("down_proj.weight", "down_proj.weight"),
];
const SAMPLE_ROWS: u64 = 256;
/// Bounds the importance of a column of zeros.
const LARGEST_RATIO: f32 = 50.0;

/// The matrix whose columns tell about the input of the one called `name`, if one is known.
pub fn source_of(name: &str) -> Option<String> {
    SOURCES.iter().find_map(|(ending, replacement)| Some(format!("{}{replacement}", name.strip_suffix(ending)?)))
}

/// The rows to look at, which are the same for every rank. The last are the values of a fused QKV, and the up
/// projection of a fused MLP.
pub fn sample_of(rows: u64) -> Range<u64> {
    rows.saturating_sub(SAMPLE_ROWS)..rows
}

/// The importance of each column of `sample`, which is `[rows, columns]`. A column is compared only with its own group,
/// so the result does not depend on how ranks split the columns.
pub fn of_columns(sample: &[f32], columns: usize) -> Vec<f32> {
    let mut squares = vec![0.0; columns];
    for row in sample.chunks_exact(columns) {
        squares.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
    }
    let of_group = |group: &[f32]| {
        let mut sorted = group.to_vec();
        sorted.sort_by(f32::total_cmp);
        let median = sorted[sorted.len() / 2];
        // `min` also replaces the NaN of 0 / 0.
        Vec::from_iter(group.iter().map(|own| 1.0 + (median / own).min(LARGEST_RATIO).powi(2)))
    };
    squares.chunks(Packing::LEAST_GROUP as usize).flat_map(of_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_looks_only_at_one_with_the_same_input() {
        for (name, source) in [
            ("layers.0.self_attn.k_proj.weight", Some("layers.0.self_attn.v_proj.weight")),
            ("layers.0.self_attn.qkv_proj.weight", Some("layers.0.self_attn.qkv_proj.weight")),
            ("layers.0.mlp.experts.3.gate_proj.weight", Some("layers.0.mlp.experts.3.up_proj.weight")),
            ("layers.0.encoder_attn.q_proj.weight", None),
            ("layers.0.self_attn.o_proj.weight", None),
        ] {
            assert_eq!(source_of(name).as_deref(), source);
        }
    }

    #[test]
    fn small_columns_are_important_and_zeros_stay_finite() {
        let mut row = [[2.0; 32], [0.0; 32]].concat();
        (row[3], row[4]) = (1.0, 0.0);
        let importance = of_columns(&row.repeat(2), 64);
        assert_eq!(importance[2..5], [2.0, 17.0, 2501.0]);
        assert_eq!(importance[32..], [2501.0; 32]);
    }
}
