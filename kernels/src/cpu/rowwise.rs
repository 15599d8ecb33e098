//! The ops that treat each row separately: `FusedAddRmsNorm`, `ActAndMul` and `Sum`.
//!
//! ```text
//! FusedAddRmsNorm: residual += update;  output = residual / sqrt(mean(residual²) + epsilon) × (offset + weight)
//! ActAndMul:       output = output_scale × activation(gate) × up
//! Sum:             output = parts[0] + parts[1] + ...
//! ```
//!
//! Shapes: all are f32. `residual` is `[tokens, hidden]`, `gate_up` is `[tokens, 2 × width]` and `parts` is
//! `[ranks, width]`.
//!
//! Tiling: a task takes 16 rows of the norm, or one of the activation. The sum runs on the calling thread. The compiler
//! vectorises the loops over a row.

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{exp, sum_of};
use super::simd::Isa;
use crate::{ActAndMul, FusedAddRmsNorm, RmsNorm, Sum};

/// Normalising one row takes less time than handing it to another thread.
const NORMS_PER_TASK: usize = 16;

#[inline(always)]
pub(super) fn normalise<F: Half>(values: &mut [f32], weights: &[u16], RmsNorm { offset, epsilon, .. }: RmsNorm) {
    let scale = (sum_of(values, |value| value * value) / values.len() as f32 + epsilon).sqrt().recip();
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * (offset + F::widen(*weight)));
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn fused_add_rms_norm(self, op: FusedAddRmsNorm) {
        let Self { isa, pool, arena, .. } = self;
        let absent = op.output.emptied();
        views!(arena;
            residual: f32 = op.residual, update: f32 = op.update, rows: u32 = op.rows.unwrap_or(absent),
            update_weight: u16 = op.update_norm.map_or(absent, |rms| rms.weight), weight: u16 = op.norm.weight,
            output: f32 = op.output);
        assert!(rows.is_sorted_by(|a, b| a < b), "the rows of a norm must ascend");
        let (width, residual, output) = (weight.len(), DisjointSlices::new(residual), DisjointSlices::new(output));
        let one_row = |index: usize| {
            let start = rows.get(index).map_or(index, |row| *row as usize) * width;
            // SAFETY: each index is taken once, and names a row of its own.
            let (residual, output) = unsafe { (residual.slice(start, width), output.slice(index * width, width)) };
            isa.enable(
                #[inline(always)]
                || {
                    // The output row is scratch space for the update, until the last line.
                    output.copy_from_slice(&update[start..][..width]);
                    for part in update.chunks_exact(op.residual.count()).skip(1) {
                        output.iter_mut().zip(&part[start..]).for_each(|(sum, update)| *sum += update);
                    }
                    output.iter_mut().for_each(|sum| *sum *= op.update_scale);
                    if let Some(rms) = op.update_norm {
                        normalise::<F>(output, update_weight, rms);
                    }
                    if !op.starts_residual {
                        output.iter_mut().zip(&*residual).for_each(|(sum, value)| *sum += value);
                    }
                    residual.copy_from_slice(output);
                    normalise::<F>(output, weight, op.norm);
                },
            );
        };
        pool.run_in_chunks(op.output.rows, NORMS_PER_TASK, &one_row);
    }

    pub fn act_and_mul(self, op: ActAndMul) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; gate_up: f32 = op.gate_up, output: f32 = op.output);
        let (width, output) = (op.output.columns, DisjointSlices::new(output));
        let (linear, cubic) = op.coefficients();
        pool.run(op.output.rows, &|row| {
            let (gate, up) = gate_up[2 * row * width..][..2 * width].split_at(width);
            // SAFETY: each task takes its own row.
            let output = unsafe { output.slice(row * width, width) };
            isa.enable(
                #[inline(always)]
                || {
                    for ((output, gate), up) in output.iter_mut().zip(gate).zip(up) {
                        *output = gate / (1.0 + exp(-gate * (linear + cubic * gate * gate))) * up * op.output_scale;
                    }
                },
            );
        });
    }

    pub fn sum(self, op: Sum) {
        views!(self.arena; parts: f32 = op.parts, output: f32 = op.output);
        let (first, rest) = parts.split_at(output.len());
        output.copy_from_slice(first);
        for part in rest.chunks_exact(output.len()) {
            output.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
    }
}
