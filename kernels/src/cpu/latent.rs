//! The ops around latent attention: `LatentRopeAndCache` and `BatchedMatMul`.
//!
//! ```text
//! LatentRopeAndCache: cached key = [RMSNorm(latent), RoPE(rest)];  query = [unrotated, RoPE(rest)]
//! BatchedMatMul:      output[t][h] = input[t][h] · weights[h]ᵀ
//! ```
//!
//! Shapes: see the ops. A page of a latent cache is `[16 tokens][latent_dim + rope_dim]`, as values are in other
//! caches. Each head's weights are in the panels of `matmul.rs`.
//!
//! Tiling: a task of RoPE takes some tokens, and the calling thread writes the cache. A task of the product takes up to
//! 4 panels of one head, and passes over them with up to 6 tokens at a time.

use std::array::from_fn;
use std::marker::PhantomData;

use super::disjoint::DisjointSlices;
use super::format::{Format, Fp8, Half};
use super::kernels::{Kernels, views};
use super::kv_cache::{keys_start, rotate, sin_cos};
use super::norm::rms_norm;
use super::simd::{Isa, LANES, narrow_into, widened};
use super::tile::{Panels, Tile, passes, with_rows};
use crate::{BLOCK, BatchedMatMul, Element, LatentRopeAndCache};

const TASK_PANELS: usize = 4;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn latent_rope_and_cache(self, op: LatentRopeAndCache) {
        if op.cache.blocks.element == Element::Fp8 {
            self.cache_latents::<Fp8>(op)
        } else {
            self.cache_latents::<F>(op)
        }
    }

    fn cache_latents<C: Format>(self, op: LatentRopeAndCache) {
        let (Self { isa, pool, arena, .. }, cache) = (self, op.cache);
        views!(arena;
            queries: f32 = op.queries, keys: f32 = op.keys, norm: u16 = op.norm.weight,
            frequencies: f32 = op.frequencies, unrotated: f32 = op.unrotated, absorbed: f32 = op.absorbed,
            blocks: C::Bits = cache.blocks, positions: u32 = cache.positions, table_starts: u32 = cache.table_starts,
            tables: u32 = cache.tables);
        let (nope_dim, rope_dim, latent_dim) = (op.nope_dim(), op.rope_dim(), cache.value_dim());
        let rope = |dims: &mut [f32], sin_cos: &[(f32, f32)]| {
            if op.is_interleaved {
                rotate(dims.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b)), sin_cos);
            } else {
                let (first, second) = dims.split_at_mut(rope_dim / 2);
                rotate(first.iter_mut().zip(second), sin_cos);
            }
        };

        let (norm, mut keys) = (widened::<F>(isa, norm), keys.to_vec());
        let (unrotated, new_keys) = (DisjointSlices::new(unrotated), DisjointSlices::new(&mut keys));
        pool.for_each_row(absorbed, op.absorbed.columns, &|token, absorbed| {
            let (sin_cos, width) = (sin_cos(frequencies, positions[token], op.magnitude), op.unrotated.columns);
            // SAFETY: each token is taken once, and these are its own rows.
            let (unrotated, key) = unsafe {
                (unrotated.slice(token * width, width), new_keys.slice(token * cache.head_dim, cache.head_dim))
            };
            let queries = queries[token * op.queries.columns..].chunks_exact(nope_dim + rope_dim);
            let outputs = unrotated.chunks_exact_mut(nope_dim).zip(absorbed.chunks_exact_mut(cache.head_dim));
            for (query, (unrotated, absorbed)) in queries.zip(outputs) {
                unrotated.copy_from_slice(&query[..nope_dim]);
                absorbed[latent_dim..].copy_from_slice(&query[nope_dim..]);
                rope(&mut absorbed[latent_dim..], &sin_cos);
            }
            rms_norm(&mut key[..latent_dim], &norm, op.norm, 1.0);
            rope(&mut key[latent_dim..], &sin_cos);
        });

        isa.enable(
            #[inline(always)]
            || {
                for (token, key) in keys.chunks_exact(cache.head_dim).enumerate() {
                    let position = positions[token] as usize;
                    let page = keys_start(&cache, tables[table_starts[token] as usize + position / BLOCK], 0);
                    narrow_into::<C>(isa, key, &mut blocks[page + position % BLOCK * cache.head_dim..]);
                }
            },
        );
    }

    pub fn batched_matmul(self, op: BatchedMatMul) {
        let Self { isa, pool, arena, format } = self;
        views!(arena; input: f32 = op.input, weights: u16 = op.weights, output: f32 = op.output);
        let product = Product { isa, op, input, weights, output: DisjointSlices::new(output), format };
        let (width, passes) = (op.out_features(), passes(op.input.rows));
        let tasks_each = width.div_ceil(TASK_PANELS * LANES);
        pool.run_in_ranges(op.heads * tasks_each, &|tasks| {
            for (head, start) in tasks.map(|task| (task / tasks_each, task % tasks_each * TASK_PANELS * LANES)) {
                let end = width.min(start + TASK_PANELS * LANES);
                let panels_end = end / LANES * LANES;
                for &(first, after) in &passes {
                    if end - start == TASK_PANELS * LANES && (I::HAS_MANY_REGISTERS || after - first == 1) {
                        with_rows!(after - first, product.tile::<TASK_PANELS>(first, head, start));
                    } else {
                        for column in (start..panels_end).step_by(LANES) {
                            with_rows!(after - first, product.tile::<1>(first, head, column));
                        }
                    }
                }
                (panels_end..end).for_each(|column| product.leftover_column(head, column));
            }
        });
    }
}

struct Product<'a, I, F> {
    isa: I,
    op: BatchedMatMul,
    input: &'a [f32],
    weights: &'a [u16],
    output: DisjointSlices<'a, f32>,
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Product<'_, I, F> {
    fn input(&self, token: usize, head: usize) -> &[f32] {
        &self.input[(token * self.op.heads + head) * self.op.weights.columns..][..self.op.weights.columns]
    }

    fn weights(&self, head: usize, column: usize) -> &[u16] {
        &self.weights[(head * self.op.out_features() + column) * self.op.weights.columns..]
    }

    fn output_start(&self, token: usize, head: usize) -> usize {
        (token * self.op.heads + head) * (self.op.output.columns / self.op.heads)
    }

    fn tile<const ROWS: usize, const PANELS: usize>(&self, token: usize, head: usize, column: usize) {
        let (isa, depth) = (self.isa, self.op.weights.columns);
        let rows = from_fn(|row| self.input(token + row, head));
        let starts = from_fn(|panel| self.weights(head, column + panel * LANES));
        let panels = Panels { starts, stride: LANES, ahead: (PANELS * LANES * depth, LANES) };
        isa.enable(
            #[inline(always)]
            || {
                let mut tile = Tile::<I, ROWS, PANELS>::new(isa);
                tile.accumulate::<F>(rows, panels, depth);
                for row in 0..ROWS {
                    // SAFETY: these are the columns of this task's own panels.
                    let output =
                        unsafe { self.output.slice(self.output_start(token + row, head) + column, PANELS * LANES) };
                    for (panel, lanes) in output.as_chunks_mut().0.iter_mut().enumerate() {
                        *lanes = tile.get::<F>(row, panel);
                    }
                }
            },
        );
    }

    /// One of a head's last columns, whose weights are not in a panel.
    fn leftover_column(&self, head: usize, column: usize) {
        for token in 0..self.op.input.rows {
            // SAFETY: the column is this task's own.
            let output = unsafe { self.output.slice(self.output_start(token, head) + column, 1) };
            let terms = self.input(token, head).iter().zip(self.weights(head, column));
            output[0] = terms.map(|(value, bits)| value * F::widen(*bits)).sum();
        }
    }
}
