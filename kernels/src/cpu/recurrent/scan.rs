//! `RecurrentScan`.
//!
//! ```text
//! Gated delta-net: u = sigmoid(b) × (v - decay × Sᵀ k);  S = decay × S + k ⊗ u;  output = Sᵀ q
//! Mamba-2:         u = dt × v;                           S = decay × S + k ⊗ u;  output = Sᵀ q + skip × v
//! ```
//!
//! Shapes: a head's state is `[value_dim / 16, key_dim, 16]`: panels of 16 columns, which do not affect each other.
//!
//! Tiling: a task takes one value head of one sequence. It takes a few tokens at a time through each panel, so that the
//! panel and their keys stay in L1. A token makes one pass over the panel, which also finds the next token's `Sᵀ k`.

use bytemuck::{cast_ref, cast_slice_mut};

use super::sequences::sequences;
use crate::cpu::disjoint::DisjointSlices;
use crate::cpu::format::Half;
use crate::cpu::kernels::{Kernels, views};
use crate::cpu::math::{exp, sigmoid, sum_of};
use crate::cpu::scratch;
use crate::cpu::simd::{Isa, LANES};
use crate::{Recurrence, RecurrentHeads, RecurrentScan};

const TOKENS_PER_TILE: usize = 16;
/// What transformers adds to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

/// Two rows of a panel. Each has its own sums, as one chain of additions would leave the processor waiting.
type RowPair = [[f32; LANES]; 2];

/// Some tokens of one value head.
struct Tile<'a> {
    tokens: usize,
    /// `[TOKENS_PER_TILE, key_dim]`, as are the keys.
    queries: &'a mut [f32],
    keys: &'a mut [f32],
    /// `[TOKENS_PER_TILE, value_dim]`. The outputs replace them.
    values: &'a mut [f32],
    decays: [f32; TOKENS_PER_TILE],
    /// `sigmoid(b)`, or Mamba-2's `dt`.
    rates: [f32; TOKENS_PER_TILE],
}

#[inline(always)]
fn load<I: Isa>(isa: I, values: &[f32; LANES]) -> I::Vector {
    isa.vector(cast_ref(values))
}

#[inline(always)]
fn splat<I: Isa>(isa: I, value: f32) -> I::Vector {
    isa.splat(value.to_bits())
}

#[inline(always)]
fn total<I: Isa>(isa: I, [even, odd]: [I::Vector; 2]) -> I::Vector {
    isa.multiply_add(even, splat(isa, 1.0), odd)
}

/// `Sᵀ key`
#[inline(always)]
fn recall<I: Isa>(isa: I, panel: &[RowPair], key: &[f32]) -> I::Vector {
    let mut sums = [splat(isa, 0.0); 2];
    for (rows, key) in panel.iter().zip(key.as_chunks::<2>().0) {
        for row in 0..2 {
            sums[row] = isa.multiply_add(sums[row], splat(isa, key[row]), load(isa, &rows[row]));
        }
    }
    total(isa, sums)
}

/// `S = decay × S + key ⊗ update`. Returns `Sᵀ x` for each `x` of `readers`.
#[inline(always)]
fn advance<I: Isa, const N: usize>(
    isa: I,
    panel: &mut [RowPair],
    decay: f32,
    key: &[f32],
    update: I::Vector,
    readers: [&[f32]; N],
) -> [I::Vector; N] {
    let (pairs, decay, mut sums) = (panel.len(), splat(isa, decay), [[splat(isa, 0.0); 2]; N]);
    let (key, readers) = (&key.as_chunks::<2>().0[..pairs], readers.map(|reader| &reader.as_chunks::<2>().0[..pairs]));
    for pair in 0..pairs {
        for row in 0..2 {
            let added = isa.multiply(splat(isa, key[pair][row]), update);
            let state = isa.multiply_add(added, decay, load(isa, &panel[pair][row]));
            panel[pair][row] = isa.floats(state);
            for reader in 0..N {
                sums[reader][row] = isa.multiply_add(sums[reader][row], splat(isa, readers[reader][pair][row]), state);
            }
        }
    }
    let mut totals = [update; N];
    for reader in 0..N {
        totals[reader] = total(isa, sums[reader]);
    }
    totals
}

impl Tile<'_> {
    #[inline(always)]
    fn scan<I: Isa>(&mut self, isa: I, heads: RecurrentHeads, skip: f32, state: &mut [f32]) {
        let RecurrentHeads { recurrence, key_dim, value_dim, .. } = heads;
        let is_delta = recurrence == Recurrence::GatedDeltaNet;
        let values = self.values.as_chunks_mut::<LANES>().0;
        for (index, panel) in cast_slice_mut::<_, RowPair>(state).chunks_exact_mut(key_dim / 2).enumerate() {
            let mut recalled = if is_delta { recall(isa, panel, self.keys) } else { splat(isa, 0.0) };
            for token in 0..self.tokens {
                let (query, key) = (&self.queries[token * key_dim..], &self.keys[token * key_dim..]);
                let (decay, value) = (self.decays[token], &mut values[token * (value_dim / LANES) + index]);
                let error = isa.multiply_subtract(load(isa, value), splat(isa, decay), recalled);
                let update = isa.multiply(splat(isa, self.rates[token]), error);
                let output;
                if is_delta && token + 1 < self.tokens {
                    [output, recalled] = advance(isa, panel, decay, key, update, [query, &key[key_dim..]]);
                } else {
                    [output] = advance(isa, panel, decay, key, update, [query]);
                }
                *value = isa.floats(isa.multiply_add(output, splat(isa, skip), load(isa, value)));
            }
        }
    }
}

#[inline(always)]
fn scale_to_length(values: &mut [f32], length: f32) {
    let scale = length / (sum_of(values, |value| value * value) + LENGTH_EPSILON).sqrt();
    values.iter_mut().for_each(|value| *value *= scale);
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// What the tokens bring to one value head.
struct Head<'a> {
    op: &'a RecurrentScan,
    index: usize,
    qkv: &'a [f32],
    rates: &'a [f32],
    /// `exp(a_log)`
    decay_rate: f32,
    dt_bias: f32,
}

impl Head<'_> {
    /// Fills `tile` with the tokens from `first` on.
    #[inline(always)]
    fn gather<I: Isa>(&self, first: usize, tile: &mut Tile) {
        let RecurrentScan { heads, dt_limits: [least, most], rates, .. } = *self.op;
        let RecurrentHeads { key_dim, value_dim, .. } = heads;
        let (key_column, key_width) = (self.index / heads.group * key_dim, heads.key_heads * key_dim);
        for at in 0..tile.tokens {
            let row = &self.qkv[(first + at) * heads.channels()..];
            let query = &mut tile.queries[at * key_dim..][..key_dim];
            let key = &mut tile.keys[at * key_dim..][..key_dim];
            query.copy_from_slice(&row[key_column..][..key_dim]);
            key.copy_from_slice(&row[key_width + key_column..][..key_dim]);
            let value = &row[2 * key_width + self.index * value_dim..][..value_dim];
            tile.values[at * value_dim..][..value_dim].copy_from_slice(value);

            let a_at = (first + at + 1) * rates.columns - heads.value_heads() + self.index;
            let dt = softplus(self.rates[a_at] + self.dt_bias).clamp(least, most);
            tile.decays[at] = exp::<I>(-self.decay_rate * dt);
            tile.rates[at] = match heads.recurrence {
                Recurrence::Mamba2 => dt,
                Recurrence::GatedDeltaNet => {
                    scale_to_length(query, (key_dim as f32).sqrt().recip());
                    scale_to_length(key, 1.0);
                    sigmoid::<I>(self.rates[a_at - heads.value_heads()])
                }
            };
        }
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn recurrent_scan(self, op: RecurrentScan) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena;
            qkv: f32 = op.qkv, rates: f32 = op.rates, a_log: f32 = op.a_log, dt_bias: f32 = op.dt_bias,
            skip: f32 = op.skip.unwrap_or(op.a_log.emptied()), states: f32 = op.states,
            positions: u32 = op.batch.positions, starts: u32 = op.batch.sequence_starts, slots: u32 = op.batch.slots,
            output: f32 = op.output);
        let (RecurrentHeads { key_dim, value_dim, .. }, value_heads) = (op.heads, op.heads.value_heads());
        let (state_size, tile_size) = (key_dim * value_dim, TOKENS_PER_TILE * (2 * key_dim + value_dim));
        let sequences = sequences(positions, starts, slots);
        let (states, output) = (DisjointSlices::new(states), DisjointSlices::new(output));
        // Prompts are listed last, and go first, so that the threads finish together.
        pool.run(sequences.len() * value_heads, &|task| {
            let (sequence, index) = (&sequences[sequences.len() - 1 - task / value_heads], task % value_heads);
            let head = Head { op: &op, index, qkv, rates, decay_rate: a_log[index].exp(), dt_bias: dt_bias[index] };
            scratch::with(&scratch::WEIGHTS, state_size + tile_size, |buffer: &mut [f32]| {
                let (spare, buffer) = buffer.split_at_mut(state_size);
                // SAFETY: no other sequence has this slot, and no other task this head of it. Two that are in use at
                // once differ.
                let kept = |slot| unsafe { states.slice((slot * value_heads + index) * state_size, state_size) };
                let state = sequence.slot.map_or(spare, kept);
                if sequence.is_new {
                    state.fill(0.0);
                }
                let (queries, buffer) = buffer.split_at_mut(TOKENS_PER_TILE * key_dim);
                let (keys, values) = buffer.split_at_mut(TOKENS_PER_TILE * key_dim);
                let zeros = [0.0; TOKENS_PER_TILE];
                let mut tile = Tile { tokens: 0, queries, keys, values, decays: zeros, rates: zeros };
                let mut scan = |first: usize, end: usize, state: &mut [f32]| {
                    tile.tokens = TOKENS_PER_TILE.min(end - first);
                    isa.enable(
                        #[inline(always)]
                        || {
                            head.gather::<I>(first, &mut tile);
                            tile.scan(isa, op.heads, skip.get(index).copied().unwrap_or(0.0), state);
                        },
                    );
                    for (token, values) in (first..).zip(tile.values.chunks_exact(value_dim).take(tile.tokens)) {
                        // SAFETY: no other sequence has this token, and no other task this head of it.
                        unsafe { output.slice((token * value_heads + index) * value_dim, value_dim) }
                            .copy_from_slice(values);
                    }
                };
                for first in sequence.tokens.clone().step_by(TOKENS_PER_TILE) {
                    scan(first, sequence.tokens.end, state);
                }
                for (token, [before, own]) in sequence.draft_tokens() {
                    if before != own {
                        kept(own).copy_from_slice(kept(before));
                    }
                    scan(token, token + 1, kept(own));
                }
            });
        });
    }
}
