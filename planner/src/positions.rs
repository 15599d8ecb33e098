//! The ways other than RoPE in which a model tells positions apart.

use crate::parameter::Parameter;

/// Embeddings of the positions, which are added to those of the tokens.
#[derive(Clone, Debug, PartialEq)]
pub enum Positions {
    Learned(Parameter),
    /// The same, but added after the embedding's norm.
    LearnedAfterNorm(Parameter),
    /// Sines, and then cosines. Pair `i` has the frequency `10000^(-i / last_pair)`.
    Sinusoidal {
        last_pair: u64,
    },
}

/// `[positions, hidden]`
pub fn sinusoids(positions: std::ops::Range<u64>, hidden: u64, last_pair: u64) -> Vec<f32> {
    let frequencies = Vec::from_iter((0..hidden / 2).map(|pair| 1e4_f64.powf(-(pair as f64) / last_pair as f64)));
    let mut table = Vec::new();
    for position in positions {
        for wave in [f64::sin, f64::cos] {
            table.extend(frequencies.iter().map(|frequency| wave(position as f64 * frequency) as f32));
        }
    }
    table
}

/// T5's relative position bias, which all the layers of a stack share.
#[derive(Clone, Debug, PartialEq)]
pub struct RelativeBias {
    /// `[buckets, heads]`
    pub weights: Parameter,
    pub max_distance: u64,
}

impl RelativeBias {
    /// The bucket of each `key - query`, from `-max_distance` to `max_distance`.
    ///
    /// Half of a direction's buckets take one distance each, and the rest grow geometrically. The arithmetic is f32, as
    /// in transformers, since rounding decides the distances that lie on a border.
    pub fn buckets(&self, count: u64, is_causal: bool) -> impl Iterator<Item = u64> {
        let (each_way, most) = (if is_causal { count } else { count / 2 }, self.max_distance as i64);
        let exact = each_way / 2;
        let span = (most as f64 / exact as f64).ln() as f32;
        let of_distance = move |distance: u64| {
            let beyond = (distance as f32 / exact as f32).ln() / span * (each_way - exact) as f32;
            if distance < exact { distance } else { (exact + beyond as u64).min(each_way - 1) }
        };
        (-most..=most).map(move |offset| match offset {
            ..=0 => of_distance(offset.unsigned_abs()),
            _ if is_causal => 0,
            _ => each_way + of_distance(offset.unsigned_abs()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_start_at_the_distances_that_they_do_in_transformers() {
        let bias = RelativeBias { weights: Parameter::vector(&[]), max_distance: 128 };
        let starts = |is_causal| {
            let mut backwards = Vec::from_iter(bias.buckets(32, is_causal).take(129));
            backwards.reverse();
            Vec::from_iter((9..=128).filter(|distance| backwards[*distance] != backwards[distance - 1]))
        };
        assert_eq!(starts(false), [12, 16, 23, 32, 46, 64, 91]);
        assert_eq!(
            starts(true),
            [9, 10, 11, 12, 13, 14, 15, 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
        );
        assert_eq!(Vec::from_iter(bias.buckets(32, false).skip(127).take(3)), [1, 0, 17]);
    }
}
