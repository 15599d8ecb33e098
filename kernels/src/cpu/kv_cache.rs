//! The ops that write to the KV cache: `RopeAndCache`, with `QkSquares` before it, and `CopyBlocks`.
//!
//! ```text
//! RoPE: (x[i], x[i + pairs]) is rotated by position × frequencies[i], and multiplied by magnitude
//! ```
//!
//! Shapes: `qkv` is `[tokens, (heads + 2 × kv_heads) × head_dim]`, f32. In a cache block, each KV head has its keys as
//! `[head_dim][16 tokens]`, and then its values as `[16 tokens][head_dim]`. So both products of attention read 16
//! adjacent values at a time, and share the inner loop of the matrix product. `latent.rs` has the layout
//! of a latent cache.
//!
//! Tiling: a task of RoPE takes some tokens. A task of the writes takes some KV heads, since the keys of adjacent tokens
//! are interleaved. The copies run on the calling thread.

use bytemuck::Zeroable;

use super::disjoint::DisjointSlices;
use super::format::{Format, Half};
use super::kernels::{Kernels, views};
use super::math::{add, sum_of};
use super::norm::{inverse_rms, mean_square};
use super::pool::VALUES_PER_TASK;
use super::simd::{Isa, narrow_into, widened};
use crate::{BLOCK, CopyBlocks, KvCache, MAX_HEAD_DIM, NewKv, QkSquares, QueryScaling, RopeAndCache};

/// Where the keys of one head start in a block. Its values follow them.
pub(super) fn keys_start(cache: &KvCache, block: u32, kv_head: usize) -> usize {
    block as usize * cache.blocks.columns + cache.page_start + kv_head * cache.head_elements()
}

/// The sine and the cosine of each pair's angle, times `magnitude`.
pub(super) fn sin_cos(frequencies: &[f32], position: u32, magnitude: f32) -> Vec<(f32, f32)> {
    let turns = frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
    turns.map(|(sin, cos)| (sin * magnitude, cos * magnitude)).collect()
}

pub(super) fn rotate<'a>(pairs: impl Iterator<Item = (&'a mut f32, &'a mut f32)>, sin_cos: &[(f32, f32)]) {
    for ((a, b), (sin, cos)) in pairs.zip(sin_cos) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn qk_squares(self, op: QkSquares) {
        views!(self.arena; qkv: f32 = op.qkv, output: [f32; 2] = op.output);
        for (row, output) in qkv.chunks_exact(op.qkv.columns).zip(output) {
            let (queries, rest) = row.split_at(op.widths[0]);
            let [queries, keys] = [queries, &rest[..op.widths[1]]].map(|part| sum_of(part, |value| value * value));
            *output = [queries * op.scales[0], keys * op.scales[1]];
        }
    }

    pub fn rope_and_cache<C: Format>(self, op: RopeAndCache) {
        let (Self { isa, pool, arena, .. }, cache @ KvCache { kv_heads, head_dim, .. }) = (self, op.cache);
        let (absent, width) = (op.qkv.emptied(), op.qkv.columns);
        views!(arena;
            bias: u16 = op.bias.unwrap_or(absent), norms: u16 = op.qk_norm.map_or(absent, |rms| rms.weight),
            mean_squares: f32 = op.mean_squares.unwrap_or(absent),
            qkv: f32 = op.qkv, frequencies: f32 = op.frequencies.unwrap_or(absent), blocks: C::Bits = cache.blocks,
            positions: u32 = cache.positions, table_starts: u32 = cache.table_starts, tables: u32 = cache.tables);
        let [bias, norms] = [bias, norms].map(|bits| widened::<F>(isa, bits));
        let [keys_column, values_column] = [op.heads, op.heads + op.key_heads()].map(|heads| heads * head_dim);

        // Keys that are also values are copied before they change.
        let mut plain_keys = Vec::new();
        for row in qkv.chunks_exact(width).filter(|_| op.new_kv == NewKv::KeysAsValues) {
            let start = plain_keys.len();
            plain_keys.extend(&row[keys_column..values_column]);
            add(&mut plain_keys[start..], bias.get(keys_column..).unwrap_or_default());
        }

        pool.for_each_row(qkv, width, &|token, row| {
            let sin_cos = sin_cos(frequencies, positions[token], op.magnitude);
            add(row, &bias);
            for (index, head) in row[..values_column].chunks_exact_mut(head_dim).enumerate() {
                if let Some(rms) = op.qk_norm {
                    let side = usize::from(index >= op.heads);
                    let (mean_square, weights) = match op.mean_squares {
                        Some(_) => (mean_squares[2 * token + side..].iter().step_by(2 * op.qkv.rows).sum(), index),
                        None => (mean_square(head), side),
                    };
                    let (scale, weights) = (inverse_rms(mean_square, rms.epsilon), &norms[weights * head_dim..]);
                    head.iter_mut().zip(weights).for_each(|(x, weight)| *x = *x * scale * (rms.offset + weight));
                }
                let (first, second) = head.split_at_mut(frequencies.len());
                rotate(first.iter_mut().zip(second), &sin_cos);
            }
            if let Some(QueryScaling { beta, period }) = op.query_scaling {
                let factor = 1.0 + beta * ((positions[token] / period) as f32).ln_1p();
                row[..keys_column].iter_mut().for_each(|query| *query *= factor);
            }
        });

        let (value_rows, value_pitch) = match op.new_kv {
            NewKv::KeysAndValues => (&qkv[values_column..], width),
            NewKv::KeysAsValues => (&plain_keys[..], kv_heads * head_dim),
            NewKv::None => return,
        };
        let blocks = DisjointSlices::new(blocks);
        let place = |token: usize| {
            let position = positions[token] as usize;
            (tables[table_starts[token] as usize + position / BLOCK], position % BLOCK)
        };
        pool.run_in_chunks(kv_heads, VALUES_PER_TASK.div_ceil(2 * op.qkv.rows * head_dim), &|kv_head| {
            isa.enable(
                #[inline(always)]
                || {
                    let (mut key, mut normalized) = ([C::Bits::zeroed(); MAX_HEAD_DIM], Vec::new());
                    for (token, row) in qkv.chunks_exact(width).enumerate() {
                        let (block, slot) = place(token);
                        // A key touches every cache line of its block's keys, and each would stall the stores.
                        if let Some((next, _)) = (token + 1 < op.qkv.rows).then(|| place(token + 1))
                            && next != block
                        {
                            blocks.prefetch(isa, keys_start(&cache, next, kv_head), head_dim / 2, 2 * BLOCK);
                        }
                        // SAFETY: a task writes only the pages of its own heads, and uses one at a time.
                        let page = unsafe { blocks.slice(keys_start(&cache, block, kv_head), 2 * BLOCK * head_dim) };
                        let (keys, values) = page.split_at_mut(BLOCK * head_dim);
                        narrow_into::<C>(isa, &row[keys_column + kv_head * head_dim..][..head_dim], &mut key);
                        keys.as_chunks_mut::<BLOCK>()
                            .0
                            .iter_mut()
                            .zip(&key)
                            .for_each(|(lanes, bits)| lanes[slot] = *bits);

                        let mut value = &value_rows[token * value_pitch + kv_head * head_dim..][..head_dim];
                        if let Some(rms) = op.qk_norm.filter(|_| op.normalizes_values) {
                            let scale = inverse_rms(mean_square(value), rms.epsilon);
                            normalized.clear();
                            normalized.extend(value.iter().map(|value| value * scale));
                            value = &normalized;
                        }
                        narrow_into::<C>(isa, value, &mut values[slot * head_dim..]);
                    }
                },
            );
        });
    }

    pub fn copy_blocks(self, op: CopyBlocks) {
        views!(self.arena; blocks: u8 = op.blocks, pairs: [u32; 2] = op.pairs);
        let size = op.blocks.columns * op.blocks.element.bytes();
        for [from, to] in pairs.iter().map(|pair| pair.map(|block| block as usize * size)) {
            blocks.copy_within(from..from + size, to);
        }
    }
}
