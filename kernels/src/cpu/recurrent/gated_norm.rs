//! `GatedRmsNorm`.
//!
//! ```text
//! output = output_scale × norm(input) × silu(gate), or output_scale × norm(input × silu(gate))
//! ```
//!
//! Shapes: `input` and `output` are `[tokens, width]`. All but the weight are f32.
//!
//! Tiling: a task takes some rows. The compiler vectorises the loops over a row.

use crate::GatedRmsNorm;
use crate::cpu::format::Half;
use crate::cpu::kernels::{Kernels, views};
use crate::cpu::math::sigmoid;
use crate::cpu::norm::rms_norm;
use crate::cpu::simd::{Isa, widened};

#[inline(always)]
fn apply_gates<I: Isa>(values: &mut [f32], gates: &[f32]) {
    values.iter_mut().zip(gates).for_each(|(value, gate)| *value *= gate * sigmoid::<I>(*gate));
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn gated_rms_norm(self, op: GatedRmsNorm) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena;
            input: f32 = op.input, gates: f32 = op.gates, weight: u16 = op.norm.weight, output: f32 = op.output);
        let (width, weight) = (op.output.columns, widened::<F>(isa, weight));
        pool.for_each_row(output, width, &|row, output| {
            let gates = &gates[row * op.gates.columns + op.gate_column..][..width];
            output.copy_from_slice(&input[row * width..][..width]);
            isa.enable(
                #[inline(always)]
                || {
                    if op.gates_first {
                        apply_gates::<I>(output, gates);
                    }
                    for (values, weight) in output.chunks_mut(op.norm_width).zip(weight.chunks(op.norm_width).cycle()) {
                        rms_norm(values, weight, op.norm, op.output_scale);
                    }
                    if !op.gates_first {
                        apply_gates::<I>(output, gates);
                    }
                },
            );
        });
    }
}
