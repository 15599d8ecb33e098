//! `FusedAddRmsNorm` and `FusedAddLayerNorm`.
//!
//! ```text
//! FusedAddRmsNorm:   x = residual + update;  output = x / sqrt(mean(x²) + epsilon) × (offset + weight)
//! FusedAddLayerNorm: x = residual + update;  output = (x - mean(x)) / sqrt(variance(x) + epsilon) × weight + bias
//! ```
//!
//! Shapes: `residual` is `[tokens, hidden]`. All but the weights and biases are f32.
//!
//! Tiling: a task takes some rows. The compiler vectorises the loops over a row.

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{add, sum_of};
use super::pool::{Pool, VALUES_PER_TASK};
use super::simd::{Isa, widened};
use crate::{FusedAddLayerNorm, FusedAddRmsNorm, RmsNorm};

#[inline(always)]
pub(super) fn mean_square(values: &[f32]) -> f32 {
    sum_of(values, |value| value * value) / values.len() as f32
}

/// RMSNorm's factor.
#[inline(always)]
pub(super) fn inverse_rms(mean_square: f32, epsilon: f32) -> f32 {
    (mean_square + epsilon).sqrt().recip()
}

#[inline(always)]
pub(super) fn rms_norm(values: &mut [f32], weights: &[f32], RmsNorm { offset, epsilon, .. }: RmsNorm, scale: f32) {
    let scale = scale * inverse_rms(mean_square(values), epsilon);
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * (offset + weight));
}

/// The tensors that both norms have.
struct Rows<'a> {
    residual: &'a mut [f32],
    update: &'a [f32],
    update_scale: f32,
    /// Empty for all rows.
    picked: &'a [u32],
    /// Empty if the op only adds.
    output: &'a mut [f32],
    width: usize,
}

impl Rows<'_> {
    /// Calls `finish` with each row of the residual, and with its row of the output, which holds the summed update.
    fn for_each(self, isa: impl Isa, pool: &mut Pool, finish: impl Fn(&mut [f32], &mut [f32]) + Sync) {
        let Self { residual, update, update_scale, picked, output, width } = self;
        assert!(picked.is_sorted_by(|a, b| a < b), "the rows of a norm must ascend");
        let (part_size, has_output) = (residual.len(), !output.is_empty());
        let count = if picked.is_empty() { part_size / width } else { picked.len() };
        let (residual, output) = (DisjointSlices::new(residual), DisjointSlices::new(output));
        pool.run_in_chunks(count, VALUES_PER_TASK.div_ceil(width), &|index| {
            let start = picked.get(index).map_or(index, |row| *row as usize) * width;
            // SAFETY: each index is taken once, and names a row of its own.
            let residual = unsafe { residual.slice(start, width) };
            // SAFETY: as above.
            let output = if has_output { unsafe { output.slice(index * width, width) } } else { &mut vec![0.0; width] };
            isa.enable(
                #[inline(always)]
                || {
                    output.fill(0.0);
                    for part in update.chunks_exact(part_size) {
                        add(output, &part[start..]);
                    }
                    output.iter_mut().for_each(|sum| *sum *= update_scale);
                    finish(residual, output);
                },
            );
        });
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn fused_add_rms_norm(self, op: FusedAddRmsNorm) {
        let Self { isa, pool, arena, .. } = self;
        let (absent, width) = (op.residual.emptied(), op.residual.columns);
        let [update_weight, weight] = [op.update_norm, op.norm].map(|norm| norm.map_or(absent, |rms| rms.weight));
        views!(arena;
            residual: f32 = op.residual, update: f32 = op.update.unwrap_or(absent),
            picked: u32 = op.rows.unwrap_or(absent), update_bias: u16 = op.update_bias.unwrap_or(absent),
            update_weight: u16 = update_weight, residual_scale: u16 = op.residual_scale.unwrap_or(absent),
            weight: u16 = weight, output: f32 = op.output.unwrap_or(absent));
        let [update_bias, update_weight, residual_scale, weight] =
            [update_bias, update_weight, residual_scale, weight].map(|bits| widened::<F>(isa, bits));
        let rows = Rows { residual, update, update_scale: op.update_scale, picked, output, width };
        rows.for_each(
            isa,
            pool,
            #[inline(always)]
            |residual, x| {
                add(x, &update_bias);
                if let Some(rms) = op.update_norm {
                    rms_norm(x, &update_weight, rms, 1.0);
                }
                if !op.starts_residual {
                    add(x, residual);
                }
                if let [scale] = residual_scale[..] {
                    x.iter_mut().for_each(|value| *value *= scale);
                }
                if op.update.is_some() {
                    residual.copy_from_slice(x);
                }
                match op.norm {
                    Some(rms) => rms_norm(x, &weight, rms, op.output_scale),
                    None => x.iter_mut().for_each(|value| *value *= op.output_scale),
                }
            },
        );
    }

    pub fn fused_add_layer_norm(self, op: FusedAddLayerNorm) {
        let Self { isa, pool, arena, .. } = self;
        let absent = op.output.emptied();
        views!(arena;
            residual: f32 = op.residual, update: f32 = op.update.unwrap_or(absent),
            picked: u32 = op.rows.unwrap_or(absent), update_bias: u16 = op.update_bias.unwrap_or(absent),
            weight: u16 = op.weight.unwrap_or(absent), bias: u16 = op.bias.unwrap_or(absent), output: f32 = op.output);
        let [update_bias, weight, bias] = [update_bias, weight, bias].map(|bits| widened::<F>(isa, bits));
        let rows = Rows { residual, update, update_scale: op.update_scale, picked, output, width: op.output.columns };
        rows.for_each(
            isa,
            pool,
            #[inline(always)]
            |residual, x| {
                add(x, &update_bias);
                if !op.starts_residual {
                    add(x, residual);
                }
                if !op.normalizes_residual {
                    residual.copy_from_slice(x);
                }
                let mean = sum_of(x, |value| value) / x.len() as f32;
                let variance = sum_of(x, |value| (value - mean) * (value - mean)) / x.len() as f32;
                let scale = (variance + op.epsilon).sqrt().recip();
                x.iter_mut().zip(&weight).for_each(|(value, weight)| *value = (*value - mean) * scale * weight);
                add(x, &bias);
                if op.normalizes_residual {
                    residual.copy_from_slice(x);
                }
            },
        );
    }
}
