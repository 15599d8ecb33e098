//! `RopeAndCache`, `CopyBlocks` and `PagedAttention`.
//!
//! ```text
//! RoPE:      (x[i], x[i + pairs]) is rotated by position × frequencies[i], and multiplied by magnitude
//! attention: output[t][h] = output_scale × softmax(scale × q[t][h] · Kᵀ) · V, over the keys that token t sees
//! ```
//!
//! Shapes: `qkv` is `[tokens, (heads + 2 × kv_heads) × head_dim]` and `output` is `[tokens, heads × head_dim]`, both
//! f32. In a cache block, each KV head has its keys as `[head_dim][16 tokens]`, and then its values as
//! `[16 tokens][head_dim]`. So both products of attention read 16 adjacent values at a time, and share the inner loop
//! of the matrix product.
//!
//! Tiling: RoPE and the copies run on the calling thread. In attention, a task takes up to 6 queries of one sequence
//! that share a KV head. It computes all their scores, a cache block at a time, then the softmax, and then the output,
//! 16 dimensions at a time.

use std::array::from_fn;

use super::disjoint::DisjointSlices;
use super::format::{Format, Half};
use super::kernels::{Kernels, views};
use super::math::{exp, max_of, sum_of};
use super::rowwise::normalise;
use super::simd::{Isa, LANES};
use super::tile::{MAX_ROWS, Panels, Tile, with_rows};
use crate::{BLOCK, MAX_HEAD_DIM};
use crate::{CopyBlocks, KvCache, PagedAttention, RopeAndCache};

const _: () = assert!(BLOCK == LANES);
const PREFETCH_BLOCKS: usize = 2;

/// Where the keys of one head start in a block. Its values follow them.
fn keys_start(cache: &KvCache, block: u32, kv_head: usize) -> usize {
    (block as usize * cache.kv_heads + kv_head) * 2 * BLOCK * cache.head_dim
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn rope_and_cache<C: Format>(self, op: RopeAndCache) {
        let cache @ KvCache { kv_heads, head_dim, .. } = op.cache;
        let absent = op.qkv.emptied();
        views!(self.arena;
            bias: u16 = op.bias.unwrap_or(absent), norms: u16 = op.qk_norm.map_or(absent, |rms| rms.weight),
            qkv: f32 = op.qkv, frequencies: f32 = op.frequencies, blocks: C::Bits = cache.blocks,
            positions: u32 = cache.positions, table_starts: u32 = cache.table_starts, tables: u32 = cache.tables);
        let mut sin_cos = [(0.0, 0.0); MAX_HEAD_DIM / 2];
        for (token, row) in qkv.chunks_exact_mut(op.qkv.columns).enumerate() {
            let position = positions[token] as usize;
            for (pair, frequency) in sin_cos.iter_mut().zip(&*frequencies) {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                *pair = (sin * op.magnitude, cos * op.magnitude);
            }
            row.iter_mut().zip(&*bias).for_each(|(value, bias)| *value += F::widen(*bias));
            let (rotated, values) = row.split_at_mut(op.qkv.columns - kv_heads * head_dim);
            for (index, head) in rotated.chunks_exact_mut(head_dim).enumerate() {
                if let Some(rms) = op.qk_norm {
                    normalise::<F>(head, &norms[if index < cache.heads(op.qkv) { 0 } else { head_dim }..], rms);
                }
                let (first, second) = head.split_at_mut(frequencies.len());
                for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(&sin_cos) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
            let keys = &rotated[rotated.len() - values.len()..];
            let (block, slot) = (tables[table_starts[token] as usize + position / BLOCK], position % BLOCK);
            for (kv_head, (key, value)) in keys.chunks_exact(head_dim).zip(values.chunks_exact(head_dim)).enumerate() {
                let (keys, values) = blocks[keys_start(&cache, block, kv_head)..].split_at_mut(BLOCK * head_dim);
                for dim in 0..head_dim {
                    keys[dim * BLOCK + slot] = C::narrow(key[dim]);
                    values[slot * head_dim + dim] = C::narrow(value[dim]);
                }
            }
        }
    }

    pub fn copy_blocks(self, op: CopyBlocks) {
        views!(self.arena; blocks: u8 = op.blocks, pairs: [u32; 2] = op.pairs);
        let size = op.blocks.columns * op.blocks.element.bytes();
        for [from, to] in pairs.iter().map(|pair| pair.map(|block| block as usize * size)) {
            blocks.copy_within(from..from + size, to);
        }
    }

    pub fn paged_attention<C: Format>(self, op: PagedAttention) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena;
            qkv: f32 = op.qkv, output: f32 = op.output, blocks: C::Bits = op.cache.blocks,
            positions: u32 = op.cache.positions, table_starts: u32 = op.cache.table_starts,
            tables: u32 = op.cache.tables);
        let group = op.cache.heads(op.qkv) / op.cache.kv_heads;

        // The queries of one sequence and KV head read the same keys, so they are taken a tile at a time.
        let mut tiles = Vec::new();
        for tokens in KvCache::sequences(positions, table_starts) {
            let (first, end, table_start) =
                (tokens.start * group, tokens.end * group, table_starts[tokens.start] as usize);
            tiles.extend((first..end).step_by(MAX_ROWS).map(|query| (query, end - query, table_start)));
        }
        let attention =
            Attention::<I, C> { isa, op, group, qkv, blocks, positions, output: DisjointSlices::new(output) };
        pool.run(op.cache.kv_heads * tiles.len(), &|task| {
            let (query, count, table_start) = tiles[task % tiles.len()];
            with_rows!(count, attention.tile(query, task / tiles.len(), &tables[table_start..]));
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
    output: DisjointSlices<'a, f32>,
}

impl<I: Isa, F: Format> Attention<'_, I, F> {
    /// Attention for `ROWS` queries, which are numbered by token and then by head within the group.
    fn tile<const ROWS: usize>(&self, first_query: usize, kv_head: usize, table: &[u32]) {
        let Self { isa, op, group, .. } = *self;
        let head_dim = op.cache.head_dim;
        let token = |row: usize| (first_query + row) / group;
        let column = |row: usize| (kv_head * group + (first_query + row) % group) * head_dim;
        // From here on, positions count from the first block that any of these queries sees. Earlier blocks may be
        // freed.
        let end = |row: usize| self.positions[token(row)] as usize + 1;
        let begin = |row: usize| op.window.map_or(0, |window| end(row).saturating_sub(window.get() as usize));
        let skipped = begin(0) / BLOCK * BLOCK;
        let visible: [_; ROWS] = from_fn(|row| begin(row) - skipped..end(row) - skipped);
        let context = visible[ROWS - 1].end;
        let table = &table[skipped / BLOCK..][..context.div_ceil(BLOCK)];
        let pages = || table.iter().map(|block| &self.blocks[keys_start(&op.cache, *block, kv_head)..]);

        let padded = context.next_multiple_of(BLOCK);
        let mut scores = vec![0.0; ROWS * padded];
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
                for (scores, visible) in scores.chunks_exact_mut(padded).zip(visible) {
                    scores[..visible.start].fill(0.0);
                    scores[visible.end..].fill(0.0);
                    softmax(&mut scores[visible], op.scale, op.output_scale);
                }

                // SAFETY: a task writes only the heads of its own queries, and uses one part at a time.
                let output =
                    |row: usize| unsafe { self.output.slice(token(row) * op.output.columns + column(row), head_dim) };
                let whole_lanes = head_dim / LANES * LANES;
                for dim in (0..whole_lanes).step_by(LANES) {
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
}

#[inline(always)]
fn softmax(scores: &mut [f32], scale: f32, total: f32) {
    let max = max_of(scores, |score| score);
    scores.iter_mut().for_each(|score| *score = exp((*score - max) * scale));
    let normaliser = total / sum_of(scores, |weight| weight);
    scores.iter_mut().for_each(|weight| *weight *= normaliser);
}
