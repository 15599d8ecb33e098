//! The ops that reduce rows to one: `Sum` and `Pool`.
//!
//! ```text
//! Sum:  output = parts[0] + parts[1] + ...
//! Pool: output[s] = the mean, or the maximum, of the rows of `hidden` in ranges[s]
//! ```
//!
//! Shapes: all are f32. `parts` is `[ranks, width]`, and `hidden` is `[tokens, width]`.
//!
//! Tiling: both run on the calling thread.

use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::add;
use super::simd::Isa;
use crate::{Pool, Sum};

/// Folds `rows`, each as long as `output`, from first to last.
fn reduce(rows: &[f32], output: &mut [f32], combine: impl Fn(&mut [f32], &[f32])) {
    let (first, rest) = rows.split_at(output.len());
    output.copy_from_slice(first);
    rest.chunks_exact(output.len()).for_each(|row| combine(output, row));
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn sum(self, op: Sum) {
        views!(self.arena; parts: f32 = op.parts, output: f32 = op.output);
        reduce(parts, output, add);
    }

    pub fn pool(self, op: Pool) {
        views!(self.arena; hidden: f32 = op.hidden, ranges: [u32; 2] = op.ranges, output: f32 = op.output);
        let width = op.output.columns;
        for ([start, end], output) in ranges.iter().zip(output.chunks_exact_mut(width)) {
            let rows = &hidden[*start as usize * width..*end as usize * width];
            if op.takes_max {
                reduce(rows, output, |max, row| {
                    max.iter_mut().zip(row).for_each(|(max, value)| *max = max.max(*value))
                });
            } else {
                reduce(rows, output, add);
                output.iter_mut().for_each(|sum| *sum /= (end - start) as f32);
            }
        }
    }
}
