//! `PagedAttention`.
//!
//! ```text
//! output[t][h] = output_scale × softmax(scale × q[t][h] · Kᵀ + bias) · V, over the keys that token t sees
//! ```
//!
//! Shapes: `output` is `[tokens, heads × value_dim]`, and each row of `qkv` starts with its queries. Both are f32.
//! `kv_cache.rs` has the layout of the cache.
//!
//! Tiling: a task takes up to 6 queries that share their keys: those of one KV head, and of one sequence or of the beams
//! that attend to one encoder input. It computes all their scores, up to 4 cache blocks at a time, then the softmax, and
//! then the output, up to 64 dimensions at a time.

use std::array::from_fn;
use std::ops::Range;

use super::disjoint::DisjointSlices;
use super::format::{Format, Half};
use super::kernels::{Kernels, views};
use super::kv_cache::keys_start;
use super::math::{exp, max_of, sigmoid, sum_of, tanh};
use super::simd::{Isa, LANES, widened};
use super::tile::{MAX_ROWS, Panels, Tile, with_rows};
use crate::{BLOCK, KvCache, PagedAttention};

const _: () = assert!(BLOCK == LANES);
/// How many blocks ahead keys are prefetched. The hardware prefetcher cannot follow a block table.
const PREFETCH_BLOCKS: usize = 4;
const CACHE_LINE_BYTES: usize = 64;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn paged_attention<C: Format>(self, op: PagedAttention) {
        let Self { isa, pool, arena, .. } = self;
        let absent = op.qkv.emptied();
        views!(arena;
            qkv: f32 = op.qkv, output: f32 = op.output, blocks: C::Bits = op.cache.blocks,
            positions: u32 = op.cache.positions, table_starts: u32 = op.cache.table_starts,
            tables: u32 = op.cache.tables, key_counts: u32 = op.key_counts.unwrap_or(absent),
            buckets: u32 = op.position_bias.map_or(absent, |bias| bias.buckets),
            bias_weights: u16 = op.position_bias.map_or(absent, |bias| bias.weights),
            sinks: u16 = op.sinks.unwrap_or(absent));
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
        let [bias_weights, sinks] = &[bias_weights, sinks].map(|bits| widened::<F>(isa, bits));
        let output = DisjointSlices::new(output);
        let attention = Attention::<I, C> {
            isa,
            op,
            group,
            qkv,
            blocks,
            positions,
            key_counts,
            buckets,
            bias_weights,
            sinks,
            output,
        };
        pool.run_in_ranges(op.cache.kv_heads * tiles.len(), &|tasks| {
            let mut buffers = Buffers { pages: Vec::new(), scores: Vec::new() };
            for task in tasks {
                let (query, count, table_start) = tiles[task % tiles.len()];
                with_rows!(count, attention.tile(query, task / tiles.len(), &tables[table_start..], &mut buffers));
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
    /// Empty if there are none.
    sinks: &'a [f32],
    output: DisjointSlices<'a, f32>,
}

/// What a thread keeps from one tile to the next.
struct Buffers<'a, T> {
    /// Where the tile's keys start in each block.
    pages: Vec<&'a [T]>,
    /// `[rows][keys]`
    scores: Vec<f32>,
}

impl<'a, I: Isa, F: Format> Attention<'a, I, F> {
    /// Attention for `ROWS` queries, which are numbered by token and then by head within the group.
    fn tile<const ROWS: usize>(
        &self,
        first_query: usize,
        kv_head: usize,
        table: &[u32],
        buffers: &mut Buffers<'a, F::Bits>,
    ) {
        let (&Self { isa, op, group, .. }, Buffers { pages, scores }) = (self, buffers);
        let (head_dim, value_dim, is_latent) = (op.cache.head_dim, op.cache.value_dim(), op.cache.latent_dim.is_some());
        let tokens: [_; ROWS] = from_fn(|row| (first_query + row) / group);
        let heads: [_; ROWS] = from_fn(|row| kv_head * group + (first_query + row) % group);
        let qkv_row = |row: usize| &self.qkv[tokens[row] * op.qkv.columns..];
        // From here on, positions count from the first block that any of these queries sees. Earlier blocks may be
        // freed.
        let visible = tokens.map(|token| op.mask().visible(token, self.positions, self.key_counts));
        let skipped = visible[0].start / BLOCK * BLOCK;
        let visible = visible.map(|keys| keys.start - skipped..keys.end - skipped);
        let context = visible[ROWS - 1].end;
        let table = &table[skipped / BLOCK..][..context.div_ceil(BLOCK)];
        let last_page = pages.first().map(|page| page.as_ptr());
        pages.clear();
        pages.extend(table.iter().map(|block| &self.blocks[keys_start(&op.cache, *block, kv_head)..]));
        // The tiles of one prompt follow each other, and find its keys in the CPU's cache.
        let (is_cached, pages) = (last_page == pages.first().map(|page| page.as_ptr()), &pages[..]);

        let padded = context.next_multiple_of(BLOCK);
        scores.resize(ROWS * padded, 0.0);
        let scores = &mut scores[..];
        isa.enable(
            #[inline(always)]
            || {
                let queries: [_; ROWS] = from_fn(|row| &qkv_row(row)[heads[row] * head_dim..]);
                // Several panels at a time give enough independent sums to hide the FMA's latency.
                let is_wide = I::HAS_MANY_REGISTERS || ROWS == 1;
                let mut block = 0;
                while block < pages.len() {
                    let count = if is_wide && block + 4 <= pages.len() && !is_latent { 4 } else { 1 };
                    if !is_cached {
                        let first = if block == 0 { 0 } else { block + PREFETCH_BLOCKS };
                        for page in pages.iter().take(block + PREFETCH_BLOCKS + count).skip(first) {
                            self.prefetch_keys(page);
                        }
                    }
                    let (pages, scores) = (&pages[block..], &mut scores[block * BLOCK..]);
                    if is_latent {
                        for (row, of_block) in self.latent_scores(queries, pages[0]).iter().enumerate() {
                            scores[row * padded..][..BLOCK].copy_from_slice(of_block);
                        }
                    } else if count == 4 {
                        self.scores::<ROWS, 4>(queries, pages, scores, padded);
                    } else {
                        self.scores::<ROWS, 1>(queries, pages, scores, padded);
                    }
                    block += count;
                }
                for (row, (scores, visible)) in scores.chunks_exact_mut(padded).zip(visible).enumerate() {
                    if !self.buckets.is_empty() {
                        self.add_position_bias(scores, self.positions[tokens[row]] as usize - skipped, heads[row]);
                    }
                    if let Some(cap) = op.soft_cap {
                        soft_cap::<I>(scores, cap / op.scale);
                    }
                    scores[..visible.start].fill(f32::NEG_INFINITY);
                    scores[visible.end..].fill(f32::NEG_INFINITY);
                    let sink = self.sinks.get(heads[row]).copied().unwrap_or(f32::NEG_INFINITY);
                    softmax::<I>(scores, op.scale, sink, op.output_scale);
                }

                // SAFETY: a task writes only the heads of its own queries, and uses one part at a time.
                let output = |row: usize| unsafe {
                    self.output.slice(tokens[row] * op.output.columns + heads[row] * value_dim, value_dim)
                };
                let weights: [_; ROWS] = from_fn(|row| &scores[row * padded..][..context]);
                let wide_lanes = if is_wide { value_dim / (4 * LANES) * (4 * LANES) } else { 0 };
                for dim in (0..wide_lanes).step_by(4 * LANES) {
                    self.weighted_values::<ROWS, 4>(weights, pages, dim, output);
                }
                // The last 16 dimensions may overlap those before them.
                let whole_lanes = if value_dim < LANES { 0 } else { value_dim };
                for dim in (wide_lanes..whole_lanes).step_by(LANES) {
                    self.weighted_values::<ROWS, 1>(weights, pages, dim.min(value_dim - LANES), output);
                }
                for dim in whole_lanes..value_dim {
                    for (row, weights) in weights.iter().enumerate() {
                        let first = self.values_start() + dim;
                        let values =
                            pages.iter().flat_map(|page| (0..BLOCK).map(move |slot| page[first + slot * head_dim]));
                        output(row)[dim] =
                            weights.iter().zip(values).map(|(weight, bits)| weight * F::widen(bits)).sum();
                    }
                }
                if let Some(column) = op.gates_column() {
                    for (row, head) in heads.iter().enumerate() {
                        let gates = &qkv_row(row)[column + head * value_dim..];
                        output(row).iter_mut().zip(gates).for_each(|(value, gate)| *value *= sigmoid::<I>(*gate));
                    }
                }
            },
        );
    }

    /// Where a page's values start. A latent is both key and value.
    #[inline(always)]
    fn values_start(&self) -> usize {
        if self.op.cache.latent_dim.is_some() { 0 } else { BLOCK * self.op.cache.head_dim }
    }

    #[inline(always)]
    fn prefetch_keys(&self, page: &[F::Bits]) {
        for offset in (0..BLOCK * self.op.cache.head_dim * size_of::<F::Bits>()).step_by(CACHE_LINE_BYTES) {
            self.isa.prefetch(page.as_ptr().wrapping_byte_add(offset).cast());
        }
    }

    /// Writes the scores of the first `PANELS` pages, in rows `pitch` apart, and prefetches their values.
    #[inline(always)]
    fn scores<const ROWS: usize, const PANELS: usize>(
        &self,
        queries: [&[f32]; ROWS],
        pages: &[&[F::Bits]],
        scores: &mut [f32],
        pitch: usize,
    ) {
        let mut tile = Tile::<I, ROWS, PANELS>::new(self.isa);
        let keys = Panels { starts: from_fn(|index| pages[index]), stride: BLOCK, ahead: (self.values_start(), BLOCK) };
        tile.accumulate::<F>(queries, keys, self.op.cache.head_dim);
        for row in 0..ROWS {
            for (panel, lanes) in scores[row * pitch..][..PANELS * BLOCK].as_chunks_mut().0.iter_mut().enumerate() {
                *lanes = tile.get::<F>(row, panel);
            }
        }
    }

    /// Writes `PANELS × 16` dimensions, from `dim`, of each row's `output`.
    #[inline(always)]
    fn weighted_values<'b, const ROWS: usize, const PANELS: usize>(
        &self,
        weights: [&[f32]; ROWS],
        pages: &[&[F::Bits]],
        dim: usize,
        output: impl Fn(usize) -> &'b mut [f32],
    ) {
        let (mut tile, first) = (Tile::<I, ROWS, PANELS>::new(self.isa), self.values_start() + dim);
        for (page, key) in pages.iter().zip((0..).step_by(BLOCK)) {
            let starts = from_fn(|panel| &page[first + panel * LANES..]);
            let values = Panels { starts, stride: self.op.cache.head_dim, ahead: (0, 0) };
            tile.accumulate::<F>(from_fn(|row| &weights[row][key..]), values, BLOCK.min(weights[0].len() - key));
        }
        for row in 0..ROWS {
            for (panel, lanes) in output(row)[dim..][..PANELS * LANES].as_chunks_mut().0.iter_mut().enumerate() {
                *lanes = tile.get::<F>(row, panel);
            }
        }
    }

    /// The scores of one block of a latent cache. Its keys are laid out as values, so each score is a dot product.
    #[inline(always)]
    fn latent_scores<const ROWS: usize>(&self, queries: [&[f32]; ROWS], page: &[F::Bits]) -> [[f32; BLOCK]; ROWS] {
        let (isa, head_dim, mut scores) = (self.isa, self.op.cache.head_dim, [[0.0; BLOCK]; ROWS]);
        let queries = queries.map(|query| query[..head_dim].as_chunks::<LANES>());
        for (slot, key) in page.chunks_exact(head_dim).take(BLOCK).enumerate() {
            let ((chunks, rest), mut sums) = (key.as_chunks(), [[0.0; LANES]; ROWS]);
            for (index, chunk) in chunks.iter().enumerate() {
                let lanes = isa.store::<F>(isa.load::<F>(chunk));
                for (sums, (query, _)) in sums.iter_mut().zip(queries) {
                    for lane in 0..LANES {
                        sums[lane] = I::mul_add(query[index][lane], lanes[lane], sums[lane]);
                    }
                }
            }
            for (row, (_, query_rest)) in queries.into_iter().enumerate() {
                let of_rest: f32 = query_rest.iter().zip(rest).map(|(query, bits)| query * F::widen(*bits)).sum();
                scores[row][slot] = sum_of(&sums[row], |sum| sum) + of_rest;
            }
        }
        scores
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

/// `cap × tanh(score / cap)`
#[inline(always)]
fn soft_cap<I: Isa>(scores: &mut [f32], cap: f32) {
    let inverse = cap.recip();
    scores.iter_mut().for_each(|score| *score = cap * tanh::<I>(*score * inverse));
}

/// `sink` is one more score, which is already scaled and whose weight is dropped.
#[inline(always)]
fn softmax<I: Isa>(scores: &mut [f32], scale: f32, sink: f32, total: f32) {
    let max = max_of(scores, |score| score);
    scores.iter_mut().for_each(|score| *score = exp::<I>((*score - max) * scale));
    let normaliser = total / (sum_of(scores, |weight| weight) + exp::<I>(sink - max * scale));
    scores.iter_mut().for_each(|weight| *weight *= normaliser);
}
