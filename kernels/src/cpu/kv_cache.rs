//! The ops that write to the KV cache: `RopeAndCache` and `CopyBlocks`.
//!
//! ```text
//! RoPE: (x[i], x[i + pairs]) is rotated by position × frequencies[i], and multiplied by magnitude
//! ```
//!
//! Shapes: `qkv` is `[tokens, (heads + 2 × kv_heads) × head_dim]`, f32. In a cache block, each KV head has its keys as
//! `[head_dim][16 tokens]`, and then its values as `[16 tokens][head_dim]`. So both products of attention read 16
//! adjacent values at a time, and share the inner loop of the matrix product.
//!
//! Tiling: a task of RoPE takes some tokens. A task of the writes takes some KV heads, since the keys of adjacent tokens
//! are interleaved. The copies run on the calling thread.

use bytemuck::Zeroable;

use super::disjoint::DisjointSlices;
use super::format::{Format, Half};
use super::kernels::{Kernels, views};
use super::math::add;
use super::norm::rms_norm;
use super::pool::VALUES_PER_TASK;
use super::simd::{Isa, narrow_into, widened};
use crate::{BLOCK, CopyBlocks, KvCache, MAX_HEAD_DIM, RopeAndCache};

/// Where the keys of one head start in a block. Its values follow them.
pub(super) fn keys_start(cache: &KvCache, block: u32, kv_head: usize) -> usize {
    (block as usize * cache.kv_heads + kv_head) * 2 * BLOCK * cache.head_dim
}

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn rope_and_cache<C: Format>(self, op: RopeAndCache) {
        let (Self { isa, pool, arena, .. }, cache @ KvCache { kv_heads, head_dim, .. }) = (self, op.cache);
        let (absent, width) = (op.qkv.emptied(), op.qkv.columns);
        views!(arena;
            bias: u16 = op.bias.unwrap_or(absent), norms: u16 = op.qk_norm.map_or(absent, |rms| rms.weight),
            qkv: f32 = op.qkv, frequencies: f32 = op.frequencies.unwrap_or(absent), blocks: C::Bits = cache.blocks,
            positions: u32 = cache.positions, table_starts: u32 = cache.table_starts, tables: u32 = cache.tables);
        let [bias, norms] = [bias, norms].map(|bits| widened::<F>(isa, bits));
        let [keys_column, values_column] = [2, 1].map(|from_end| width - from_end * kv_heads * head_dim);

        pool.for_each_row(qkv, width, &|token, row| {
            let turn = |frequency: &f32| (positions[token] as f32 * frequency).sin_cos();
            let sin_cos =
                Vec::from_iter(frequencies.iter().map(turn).map(|(sin, cos)| (sin * op.magnitude, cos * op.magnitude)));
            add(row, &bias);
            for (index, head) in row[..values_column].chunks_exact_mut(head_dim).enumerate() {
                if let Some(rms) = op.qk_norm {
                    rms_norm(head, &norms[if index * head_dim < keys_column { 0 } else { head_dim }..], rms, 1.0);
                }
                let (first, second) = head.split_at_mut(frequencies.len());
                for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(&sin_cos) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        });

        let blocks = DisjointSlices::new(blocks);
        pool.run_in_chunks(kv_heads, VALUES_PER_TASK.div_ceil(2 * op.qkv.rows * head_dim), &|kv_head| {
            isa.enable(
                #[inline(always)]
                || {
                    let mut key = [C::Bits::zeroed(); MAX_HEAD_DIM];
                    for (token, row) in qkv.chunks_exact(width).enumerate() {
                        let (position, own) = (positions[token] as usize, &row[kv_head * head_dim..]);
                        let (block, slot) = (tables[table_starts[token] as usize + position / BLOCK], position % BLOCK);
                        // SAFETY: a task writes only the pages of its own heads, and uses one at a time.
                        let page = unsafe { blocks.slice(keys_start(&cache, block, kv_head), 2 * BLOCK * head_dim) };
                        let (keys, values) = page.split_at_mut(BLOCK * head_dim);
                        narrow_into::<C>(isa, &own[keys_column..][..head_dim], &mut key);
                        keys.as_chunks_mut::<BLOCK>()
                            .0
                            .iter_mut()
                            .zip(&key)
                            .for_each(|(lanes, bits)| lanes[slot] = *bits);
                        narrow_into::<C>(isa, &own[values_column..][..head_dim], &mut values[slot * head_dim..]);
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
