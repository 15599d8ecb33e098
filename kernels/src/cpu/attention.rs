//! `PagedAttention`.
//!
//! ```text
//! output[t][h] = output_scale × softmax(scale × q[t][h] · Kᵀ + bias) · V, over the keys that token t sees
//! ```
//!
//! Shapes: `output` is `[tokens, heads × head_dim]`, and each row of `qkv` starts with as much. Both are f32.
//! `kv_cache.rs` has the layout of the cache.
//!
//! Tiling: a task takes up to 6 queries that share their keys: those of one KV head, and of one sequence or of the beams
//! that attend to one encoder input. It computes all their scores, a cache block at a time, then the softmax, and then
//! the output, 16 dimensions at a time.

use std::array::from_fn;
use std::ops::Range;

use super::disjoint::DisjointSlices;
use super::format::{Format, Half};
use super::kernels::{Kernels, views};
use super::kv_cache::keys_start;
use super::math::{exp, max_of, sum_of};
use super::simd::{Isa, LANES, widened};
use super::tile::{MAX_ROWS, Panels, Tile, with_rows};
use crate::{BLOCK, KvCache, PagedAttention};

const _: () = assert!(BLOCK == LANES);
const PREFETCH_BLOCKS: usize = 2;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn paged_attention<C: Format>(self, op: PagedAttention) {
        let Self { isa, pool, arena, .. } = self;
        let absent = op.qkv.emptied();
        views!(arena;
            qkv: f32 = op.qkv, output: f32 = op.output, blocks: C::Bits = op.cache.blocks,
            positions: u32 = op.cache.positions, table_starts: u32 = op.cache.table_starts,
            tables: u32 = op.cache.tables, key_counts: u32 = op.key_counts.unwrap_or(absent),
            buckets: u32 = op.position_bias.map_or(absent, |bias| bias.buckets),
            bias_weights: u16 = op.position_bias.map_or(absent, |bias| bias.weights));
        let group = op.heads() / op.cache.kv_heads;

        let mut sharers: Vec<Range<usize>> = KvCache::sequences(positions, table_starts).collect();
        if op.key_counts.is_some() && op.window.is_none() {
            sharers.dedup_by(|next, last| {
                let shares = table_starts[next.start] == table_starts[last.start];
                last.end = if shares { next.end } else { last.end };
                shares
            });
        }
        let mut tiles = Vec::new();
        for tokens in sharers {
            let (first, end, table_start) =
                (tokens.start * group, tokens.end * group, table_starts[tokens.start] as usize);
            tiles.extend((first..end).step_by(MAX_ROWS).map(|query| (query, end - query, table_start)));
        }
        let (bias_weights, output) = (&widened::<F>(isa, bias_weights), DisjointSlices::new(output));
        let attention =
            Attention::<I, C> { isa, op, group, qkv, blocks, positions, key_counts, buckets, bias_weights, output };
        pool.run_in_ranges(op.cache.kv_heads * tiles.len(), &|tasks| {
            let mut scores = Vec::new();
            for task in tasks {
                let (query, count, table_start) = tiles[task % tiles.len()];
                with_rows!(count, attention.tile(query, task / tiles.len(), &tables[table_start..], &mut scores));
            }
        });
    }
}

struct Attention<'a, I, F: Format> {
    isa: I,
    op: PagedAttention,
    group: usize,
    qkv: &'a [f32],
    blocks: &'a [F::Bits],
    positions: &'a [u32],
    key_counts: &'a [u32],
    /// Empty if there is no position bias.
    buckets: &'a [u32],
    bias_weights: &'a [f32],
    output: DisjointSlices<'a, f32>,
}

impl<I: Isa, F: Format> Attention<'_, I, F> {
    /// Attention for `ROWS` queries, which are numbered by token and then by head within the group.
    fn tile<const ROWS: usize>(&self, first_query: usize, kv_head: usize, table: &[u32], scores: &mut Vec<f32>) {
        let Self { isa, op, group, .. } = *self;
        let head_dim = op.cache.head_dim;
        let tokens: [_; ROWS] = from_fn(|row| (first_query + row) / group);
        let heads: [_; ROWS] = from_fn(|row| kv_head * group + (first_query + row) % group);
        let (token, column) = (|row: usize| tokens[row], |row: usize| heads[row] * head_dim);
        // From here on, positions count from the first block that any of these queries sees. Earlier blocks may be
        // freed.
        let visible = tokens.map(|token| op.mask().visible(token, self.positions, self.key_counts));
        let skipped = visible[0].start / BLOCK * BLOCK;
        let visible = visible.map(|keys| keys.start - skipped..keys.end - skipped);
        let context = visible[ROWS - 1].end;
        let table = &table[skipped / BLOCK..][..context.div_ceil(BLOCK)];
        let pages = || table.iter().map(|block| &self.blocks[keys_start(&op.cache, *block, kv_head)..]);

        let padded = context.next_multiple_of(BLOCK);
        scores.resize(ROWS * padded, 0.0);
        let scores = &mut scores[..];
        isa.enable(
            #[inline(always)]
            || {
                let queries = from_fn(|row| &self.qkv[token(row) * op.qkv.columns + column(row)..]);
                for (index, page) in pages().enumerate() {
                    let mut tile = Tile::<I, ROWS, 1>::new(isa);
                    // The hardware prefetcher cannot follow a block table, so a later block is prefetched here.
                    let later = table.get(index + PREFETCH_BLOCKS).unwrap_or(&table[index]);
                    let [here, there] = [table[index], *later].map(|block| keys_start(&op.cache, block, kv_head));
                    let keys = Panels { starts: [page], stride: BLOCK, ahead: (there.wrapping_sub(here), 2 * BLOCK) };
                    tile.accumulate::<F>(queries, keys, head_dim);
                    for row in 0..ROWS {
                        scores[row * padded + index * BLOCK..][..BLOCK].copy_from_slice(&tile.get::<F>(row, 0));
                    }
                }
                for (row, (scores, visible)) in scores.chunks_exact_mut(padded).zip(visible).enumerate() {
                    if !self.buckets.is_empty() {
                        self.add_position_bias(scores, self.positions[token(row)] as usize - skipped, heads[row]);
                    }
                    scores[..visible.start].fill(f32::NEG_INFINITY);
                    scores[visible.end..].fill(f32::NEG_INFINITY);
                    softmax::<I>(scores, op.scale, op.output_scale);
                }

                // SAFETY: a task writes only the heads of its own queries, and uses one part at a time.
                let output =
                    |row: usize| unsafe { self.output.slice(token(row) * op.output.columns + column(row), head_dim) };
                // The last 16 dimensions may overlap those before them.
                let whole_lanes = if head_dim < LANES { 0 } else { head_dim };
                for dim in (0..whole_lanes).step_by(LANES).map(|dim| dim.min(head_dim - LANES)) {
                    let mut tile = Tile::<I, ROWS, 1>::new(isa);
                    for (index, page) in pages().enumerate() {
                        let weights = from_fn(|row| &scores[row * padded + index * BLOCK..]);
                        let values =
                            Panels { starts: [&page[BLOCK * head_dim + dim..]], stride: head_dim, ahead: (0, 0) };
                        tile.accumulate::<F>(weights, values, BLOCK.min(context - index * BLOCK));
                    }
                    for row in 0..ROWS {
                        output(row)[dim..][..LANES].copy_from_slice(&tile.get::<F>(row, 0));
                    }
                }
                for dim in whole_lanes..head_dim {
                    for row in 0..ROWS {
                        let values =
                            pages().flat_map(|page| (0..BLOCK).map(move |slot| page[(BLOCK + slot) * head_dim + dim]));
                        let weights = &scores[row * padded..][..context];
                        output(row)[dim] =
                            weights.iter().zip(values).map(|(weight, bits)| weight * F::widen(bits)).sum();
                    }
                }
            },
        );
    }

    /// The scores are not scaled yet, so the bias is divided by the scale.
    #[inline(always)]
    fn add_position_bias(&self, scores: &mut [f32], position: usize, head: usize) {
        let (max_distance, heads, unscale) = (self.buckets.len() / 2, self.op.heads(), self.op.scale.recip());
        for (key, score) in scores.iter_mut().enumerate() {
            let bucket = self.buckets[(key + max_distance).saturating_sub(position).min(2 * max_distance)];
            *score += self.bias_weights[bucket as usize * heads + head] * unscale;
        }
    }
}

#[inline(always)]
fn softmax<I: Isa>(scores: &mut [f32], scale: f32, total: f32) {
    let max = max_of(scores, |score| score);
    scores.iter_mut().for_each(|score| *score = exp::<I>((*score - max) * scale));
    let normaliser = total / sum_of(scores, |weight| weight);
    scores.iter_mut().for_each(|weight| *weight *= normaliser);
}
