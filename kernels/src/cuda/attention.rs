//! Chooses and launches the attention kernels.

use cudarc::driver::sys::CUdeviceptr;

use super::attention_variant::FlashTile;
use super::launch::{CacheArgument, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::WARP;
use crate::{Error, PagedAttention, Result, WorkLists};

const PLAIN_THREADS: usize = 128;

/// `attention.cuh` has the same layout.
#[repr(C)]
struct AttentionArgument {
    cache: CacheArgument,
    qkv: CUdeviceptr,
    gates: CUdeviceptr,
    output: CUdeviceptr,
    partials: CUdeviceptr,
    key_counts: CUdeviceptr,
    buckets: CUdeviceptr,
    bias_weights: CUdeviceptr,
    sinks: CUdeviceptr,
    max_distance: u32,
    qkv_width: u32,
    heads: u32,
    value_dim: u32,
    group: u32,
    tile_heads: u32,
    window: u32,
    scale: f32,
    output_scale: f32,
    soft_cap: f32,
}

impl Cuda {
    pub(super) fn paged_attention(&self, op: PagedAttention) -> Result<()> {
        let (heads, shape) = (op.heads(), op.shape());
        let Some((split, flash)) = op.split.zip(self.module.attention.flash(shape)) else {
            if op.split.is_some() || shape.head_dim > self.module.attention.plain_dim {
                return Err(Error::InvalidOp(format!("no attention kernel is compiled for {shape:?}")));
            }
            let grid = Grid::new(op.qkv.rows, heads, PLAIN_THREADS);
            // SAFETY: the list follows the kernel's signature.
            return unsafe { launch!(self, c"attend", grid; self.attention_argument(op, 1)) };
        };
        let tile_heads = flash.tile_heads(shape.group);
        let argument = self.attention_argument(op, tile_heads);
        let run = |tile: FlashTile, WorkLists { items, merges, merged_tokens }| {
            // SAFETY: each list follows its kernel's signature.
            unsafe {
                if items.rows > 0 {
                    let blocks = [items.rows * heads / tile_heads, 1, 1];
                    let grid = Grid { blocks, threads: tile.warps() * WARP, shared_bytes: tile.shared_bytes };
                    launch!(self, tile.kernel, grid; argument, self.arena.address(items))?;
                }
                if merges.rows > 0 {
                    let blocks = [merges.rows, heads, merged_tokens];
                    let grid = Grid { blocks, threads: shape.value_dim(), shared_bytes: 0 };
                    launch!(self, flash.merge, grid; argument, self.arena.address(merges))?;
                }
            }
            Ok(())
        };
        run(flash.for_decoding(shape.group), split.decode)?;
        run(flash.prefill, split.prefill)
    }

    fn attention_argument(&self, op: PagedAttention, tile_heads: usize) -> AttentionArgument {
        let (PagedAttention { qkv, cache, position_bias, .. }, at) = (op, |tensor| self.arena.address(tensor));
        AttentionArgument {
            cache: self.cache_argument(cache),
            qkv: at(qkv),
            gates: op.gates_column().map_or(0, |column| at(qkv) + (column * qkv.element.bytes()) as u64),
            output: at(op.output),
            partials: op.split.map_or(0, |split| at(split.partials)),
            key_counts: op.key_counts.map_or(0, at),
            buckets: position_bias.map_or(0, |bias| at(bias.buckets)),
            bias_weights: position_bias.map_or(0, |bias| at(bias.weights)),
            sinks: op.sinks.map_or(0, at),
            max_distance: position_bias.map_or(0, |bias| bias.buckets.columns as u32 / 2),
            qkv_width: qkv.columns as u32,
            heads: op.heads() as u32,
            value_dim: cache.value_dim() as u32,
            group: op.shape().group as u32,
            tile_heads: tile_heads as u32,
            window: op.window.map_or(u32::MAX, u32::from),
            scale: op.scale,
            output_scale: op.output_scale,
            soft_cap: op.soft_cap.unwrap_or(0.0),
        }
    }
}
