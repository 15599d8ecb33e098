//! Chooses and launches the attention kernels.

use std::ffi::CStr;

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{CacheArgument, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::FlashTile;
use crate::{PagedAttention, Result, WorkLists};

const PLAIN_THREADS: usize = 128;

/// `attention.cuh` has the same layout.
#[repr(C)]
struct AttentionArgument {
    cache: CacheArgument,
    qkv: CUdeviceptr,
    output: CUdeviceptr,
    partials: CUdeviceptr,
    key_counts: CUdeviceptr,
    buckets: CUdeviceptr,
    bias_weights: CUdeviceptr,
    max_distance: u32,
    qkv_width: u32,
    heads: u32,
    window: u32,
    scale: f32,
    output_scale: f32,
}

impl Cuda {
    pub(super) fn paged_attention(&self, op: PagedAttention) -> Result<()> {
        let PagedAttention { qkv, cache, position_bias, split, .. } = op;
        let (heads, variant) = (op.heads(), self.module.variant);
        let argument = AttentionArgument {
            cache: self.cache_argument(cache),
            qkv: self.arena.address(qkv),
            output: self.arena.address(op.output),
            partials: split.map_or(0, |split| self.arena.address(split.partials)),
            key_counts: op.key_counts.map_or(0, |counts| self.arena.address(counts)),
            buckets: position_bias.map_or(0, |bias| self.arena.address(bias.buckets)),
            bias_weights: position_bias.map_or(0, |bias| self.arena.address(bias.weights)),
            max_distance: position_bias.map_or(0, |bias| bias.buckets.columns as u32 / 2),
            qkv_width: qkv.columns as u32,
            heads: heads as u32,
            window: op.window.map_or(u32::MAX, u32::from),
            scale: op.scale,
            output_scale: op.output_scale,
        };
        let Some(split) = split else {
            // SAFETY: the list follows the kernel's signature.
            return unsafe { launch!(self, c"attend", Grid::new(qkv.rows, heads, PLAIN_THREADS); argument) };
        };
        let flash = |kernel: &CStr, tile: FlashTile, WorkLists { items, merges, merged_tokens }| {
            // SAFETY: each list follows its kernel's signature.
            unsafe {
                if items.rows > 0 {
                    let blocks = [items.rows * cache.kv_heads, 1, 1];
                    let grid = Grid { blocks, threads: tile.threads(), shared_bytes: tile.shared_bytes() };
                    launch!(self, kernel, grid; argument, self.arena.address(items))?;
                }
                if merges.rows > 0 {
                    let grid =
                        Grid { blocks: [merges.rows, heads, merged_tokens], threads: cache.head_dim, shared_bytes: 0 };
                    launch!(self, c"flash_merge", grid; argument, self.arena.address(merges))?;
                }
            }
            Ok(())
        };
        flash(c"flash_decode", FlashTile::decode(variant), split.decode)?;
        flash(c"flash_prefill", FlashTile::prefill(variant), split.prefill)
    }
}
