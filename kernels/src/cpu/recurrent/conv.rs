//! `CausalConv`.
//!
//! ```text
//! output[t][c] = silu(bias[c] + Σᵢ weights[c][i] × input[t - width + 1 + i][c])
//! ```
//!
//! Shapes: a state is `[width - 1, channels]`, oldest token first. All but the weights and the bias are f32.
//!
//! Tiling: a task takes some channels of all tokens. A narrower convolution is padded to the widest with zero weights.
//! The compiler vectorises the loops over the channels.

use std::array::from_fn;
use std::iter::repeat_n;

use super::sequences::sequences;
use crate::cpu::disjoint::DisjointSlices;
use crate::cpu::format::Half;
use crate::cpu::kernels::{Kernels, views};
use crate::cpu::math::sigmoid;
use crate::cpu::simd::{Isa, widened};
use crate::{CausalConv, MAX_CONV_WIDTH};

const CHANNELS_PER_TASK: usize = 512;
const HISTORY: usize = MAX_CONV_WIDTH - 1;

type Row = [f32; CHANNELS_PER_TASK];

/// Transposes `[channels, width]` weights, with the present token's last.
fn taps(weights: &[f32], width: usize) -> [Row; MAX_CONV_WIDTH] {
    let mut taps = [[0.0; CHANNELS_PER_TASK]; MAX_CONV_WIDTH];
    for (index, tap) in taps[MAX_CONV_WIDTH - width..].iter_mut().enumerate() {
        tap.iter_mut().zip(weights.chunks_exact(width)).for_each(|(tap, weights)| *tap = weights[index]);
    }
    taps
}

#[inline(always)]
fn convolve<I: Isa>(taps: &[Row; MAX_CONV_WIDTH], bias: &[f32], inputs: [&[f32]; MAX_CONV_WIDTH], output: &mut [f32]) {
    let count = output.len().min(CHANNELS_PER_TASK);
    let (bias, inputs) = (&bias[..count], from_fn::<_, MAX_CONV_WIDTH, _>(|tap| &inputs[tap][..count]));
    for channel in 0..count {
        let mut sum = bias[channel];
        for tap in 0..MAX_CONV_WIDTH {
            sum = I::mul_add(taps[tap][channel], inputs[tap][channel], sum);
        }
        output[channel] = sum * sigmoid::<I>(sum);
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn causal_conv(self, op: CausalConv) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena;
            input: f32 = op.input, weights: u16 = op.weights, bias: u16 = op.bias.unwrap_or(op.weights.emptied()),
            states: f32 = op.states, positions: u32 = op.batch.positions, starts: u32 = op.batch.sequence_starts,
            slots: u32 = op.batch.slots, output: f32 = op.output);
        let (channels, width, mut bias) = (op.output.columns, op.width(), widened::<F>(isa, bias));
        bias.resize(channels, 0.0);
        let sequences = sequences(positions, starts, slots);
        let (states, output) = (DisjointSlices::new(states), DisjointSlices::new(output));
        pool.run(channels.div_ceil(CHANNELS_PER_TASK), &|task| {
            let first = task * CHANNELS_PER_TASK;
            let count = CHANNELS_PER_TASK.min(channels - first);
            let taps = taps(&widened::<F>(isa, &weights[first * width..][..count * width]), width);
            // SAFETY: only this task has these channels, and it uses one row of them at a time.
            let kept = |slot: usize, row| unsafe { states.slice((slot * (width - 1) + row) * channels + first, count) };
            for sequence in &sequences {
                let mut history = [[0.0; CHANNELS_PER_TASK]; HISTORY];
                if let Some(slot) = sequence.slot.filter(|_| !sequence.is_new) {
                    for (row, history) in history[MAX_CONV_WIDTH - width..].iter_mut().enumerate() {
                        history[..count].copy_from_slice(kept(slot, row));
                    }
                }
                let mut window: [&[f32]; MAX_CONV_WIDTH] = from_fn(|tap| &history[tap.saturating_sub(1)][..count]);
                // The last of its own tokens leaves a state, and so does each draft token.
                let keeps = repeat_n(None, sequence.tokens.len() - 1).chain([sequence.slot]);
                let keeps = keeps.chain(sequence.drafts.iter().copied().map(Some));
                for (token, slot) in (sequence.tokens.start..).zip(keeps) {
                    let present = &input[token * op.input.columns + first..][..count];
                    window = from_fn(|tap| window.get(tap + 1).copied().unwrap_or(present));
                    // SAFETY: only this task has these channels.
                    let output = unsafe { output.slice(token * channels + first, count) };
                    isa.enable(
                        #[inline(always)]
                        || convolve::<I>(&taps, &bias[first..], window, output),
                    );
                    if let Some(slot) = slot {
                        for (row, latest) in window[MAX_CONV_WIDTH + 1 - width..].iter().enumerate() {
                            kept(slot, row).copy_from_slice(latest);
                        }
                    }
                }
            }
        });
    }
}
