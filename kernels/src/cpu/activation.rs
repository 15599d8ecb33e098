//! `Activate`, `AddBias` and `SoftCap`.
//!
//! ```text
//! Activate: output = output_scale × activation(input + bias), or output_scale × activation(gate) × up
//! AddBias:  values += bias
//! SoftCap:  values = cap × tanh(values / cap)
//! ```
//!
//! Shapes: all but the bias are f32. `input` is `[tokens, width]`, or `[tokens, 2 × width]` with a gate.
//!
//! Tiling: a task takes some rows. The compiler vectorises the loops over a row.

use super::format::Half;
use super::kernels::{Kernels, views};
use super::math::{add, exp, tanh};
use super::pool::VALUES_PER_TASK;
use super::routing::RoutingLists;
use super::simd::{Isa, widened};
use crate::{Activate, Activation, AddBias, ClampedSwiglu, SoftCap};

/// `x × sigmoid(x × factor)`
#[inline(always)]
fn swish<I: Isa>(x: f32, factor: f32) -> f32 {
    x / (1.0 + exp::<I>(-x * factor))
}

#[inline(always)]
fn silu<I: Isa>(x: f32) -> f32 {
    swish::<I>(x, 1.0)
}

#[inline(always)]
fn gelu_tanh<I: Isa>(x: f32) -> f32 {
    swish::<I>(x, 1.595_769 + 0.071_354_82 * x * x)
}

/// `x × Φ(x)`, within 2e-5. A polynomial takes a third of the time that the error function does.
#[inline(always)]
fn gelu<I: Isa>(x: f32) -> f32 {
    /// Beyond this, `Φ` counts as 0 or 1.
    const LIMIT: f32 = 4.5;
    /// A minimax fit of `(Φ(x) - ½) / x` in `2 (x / LIMIT)² - 1`, highest power first.
    const COEFFICIENTS: [f32; 10] = [
        -9.964_05e-4,
        4.273_743e-3,
        -7.704_918e-3,
        1.074_950_4e-2,
        -1.756_325_6e-2,
        2.832_978e-2,
        -4.042_049_4e-2,
        5.471_54e-2,
        -7.717_659e-2,
        0.156_904_35,
    ];
    let bounded = x.clamp(-LIMIT, LIMIT);
    let t = I::mul_add(bounded * bounded, 2.0 / (LIMIT * LIMIT), -1.0);
    let mut slope = COEFFICIENTS[0];
    for coefficient in &COEFFICIENTS[1..] {
        slope = I::mul_add(slope, t, *coefficient);
    }
    if x < -LIMIT { 0.0 } else { x * I::mul_add(bounded, slope, 0.5) }
}

/// Unlike `max`, this keeps NaN.
#[inline(always)]
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn activate(self, op: Activate) {
        if let Some(ClampedSwiglu { alpha, limit }) = op.clamped {
            return self.activate_by(op, |gate, up| {
                let (gate, up) = (if gate > limit { limit } else { gate }, if up > limit { limit } else { up });
                swish::<I>(gate, alpha) * (if up < -limit { -limit } else { up } + 1.0)
            });
        }
        match op.activation {
            Activation::Silu => self.activate_by(op, |x, up| silu::<I>(x) * up),
            Activation::GeluTanh => self.activate_by(op, |x, up| gelu_tanh::<I>(x) * up),
            Activation::Gelu => self.activate_by(op, |x, up| gelu::<I>(x) * up),
            Activation::Relu => self.activate_by(op, |x, up| relu(x) * up),
            Activation::ReluSquared => self.activate_by(op, |x, up| relu(x) * relu(x) * up),
            Activation::Tanh => self.activate_by(op, |x, up| tanh::<I>(x) * up),
        }
    }

    /// `activation` takes the gate and the up projection, which is 1 if there is none.
    fn activate_by(self, op: Activate, activation: impl Fn(f32, f32) -> f32 + Sync + Copy) {
        let (Self { isa, pool, arena, .. }, absent) = (self, op.input.emptied());
        views!(arena;
            input: f32 = op.input, bias: u16 = op.bias.unwrap_or(absent), up: f32 = op.up.map_or(absent, |up| up.0),
            lists: u32 = op.routing.map_or(absent, |routing| routing.lists), output: f32 = op.output);
        let rows = op.routing.map_or(op.output.rows, |it| RoutingLists::new(lists, it).local_rows(it.local_experts));
        let (width, scale, mut bias) = (op.output.columns, op.output_scale, widened::<F>(isa, bias));
        bias.resize(if op.is_gated() { 0 } else { width }, 0.0);
        let up = if op.up.is_some() { &*up } else { &*input };
        pool.for_each_row(&mut output[..rows * width], width, &|row, output| {
            let input = &input[row * op.input.columns..];
            let up = op.up_projection().map_or(&[][..], |(tensor, column)| &up[row * tensor.columns + column..]);
            isa.enable(
                #[inline(always)]
                || {
                    // One of these two is empty.
                    for ((output, gate), up) in output.iter_mut().zip(input).zip(up) {
                        *output = activation(*gate, *up) * scale;
                    }
                    for ((output, input), bias) in output.iter_mut().zip(input).zip(&bias) {
                        *output = activation(input + bias, 1.0) * scale;
                    }
                },
            );
        });
    }

    pub fn add_bias(self, op: AddBias) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; values: f32 = op.values, bias: u16 = op.bias);
        let bias = widened::<F>(isa, bias);
        pool.for_each_row(values, bias.len(), &|_, row| {
            isa.enable(
                #[inline(always)]
                || add(row, &bias),
            )
        });
    }

    pub fn soft_cap(self, SoftCap { values, cap }: SoftCap) {
        let (Self { isa, pool, arena, .. }, inverse) = (self, cap.recip());
        views!(arena; values: f32 = values);
        // One row of logits is enough for several tasks.
        pool.for_each_row(values, VALUES_PER_TASK, &|_, part| {
            isa.enable(
                #[inline(always)]
                || {
                    for value in part {
                        *value = cap * tanh::<I>(*value * inverse);
                    }
                },
            )
        });
    }
}

#[cfg(test)]
mod tests {
    use crate::cpu::portable::Portable;

    #[test]
    fn gelu_follows_the_normal_distribution() {
        let gelu = super::gelu::<Portable>;
        let (step, mut below) = (1e-3, 0.0);
        for x in (-12_000..12_000).map(|at| f64::from(at) * step) {
            assert!((f64::from(gelu(x as f32)) - x * below).abs() < 2e-5, "{x}");
            below += step * (-(x + step / 2.0).powi(2) / 2.0).exp() / std::f64::consts::TAU.sqrt();
        }
        assert_eq!([gelu(-6e4), gelu(6e4)].map(f32::round), [0.0, 6e4]);
    }
}
