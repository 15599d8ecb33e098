//! Chooses and launches the attention kernels.

use cudarc::driver::sys::CUdeviceptr;

use super::Cuda;
use super::launch::{CacheArgument, WARP, launch};
use super::module::Grid;
use crate::op::BLOCK;
use crate::{Attend, Result};

pub(super) const PREFILL_WARPS: usize = 4;
/// The rows of a tensor-core product, which one warp takes. A query group must fit them.
const WARP_ROWS: usize = 16;
const PLAIN_THREADS: usize = 128;
const MAX_SPLITS: usize = 64;

/// `attention.cuh` has the same layout.
#[repr(C)]
struct AttentionArgument {
    cache: CacheArgument,
    qkv: CUdeviceptr,
    output: CUdeviceptr,
    partials: CUdeviceptr,
    heads: u32,
    window: u32,
    scale: f32,
    splits: u32,
}

/// The size of `FlashTile::Shared`: the queries, and two stages of two blocks of keys and of values.
/// For prefill at head size 256 this is exactly what sm_86 and sm_89 allow.
pub(super) fn flash_shared_bytes(warps: usize, head_dim: usize) -> usize {
    (warps * WARP_ROWS + 2 * 2 * 2 * BLOCK) * (head_dim + 8) * size_of::<u16>()
}

impl Cuda {
    pub(super) fn attend(&self, op: Attend) -> Result<()> {
        let Attend { qkv, cache, decoding, .. } = op;
        let (heads, head_dim) = (cache.heads(qkv), cache.head_dim);
        let group = heads / cache.kv_heads;
        // As many splits as the scratch space holds: many for a small batch, and none for a large one.
        let splits = (op.scratch.count() / (decoding.max(1) * heads * (head_dim + 8))).clamp(1, MAX_SPLITS);
        let argument = AttentionArgument {
            cache: self.cache_argument(cache),
            qkv: self.arena.address(qkv),
            output: self.arena.address(op.output),
            partials: self.arena.address(op.scratch),
            heads: heads as u32,
            window: op.window.map_or(u32::MAX, u32::from),
            scale: op.scale,
            splits: splits as u32,
        };
        let flash =
            |blocks, warps| Grid { blocks, threads: warps * WARP, shared_bytes: flash_shared_bytes(warps, head_dim) };

        // SAFETY: each list follows its kernel's signature.
        unsafe {
            if head_dim != self.module.flash_dim || group > WARP_ROWS {
                return launch!(self, c"attend", Grid::new(qkv.rows, heads, PLAIN_THREADS); argument);
            }
            if decoding > 0 {
                launch!(self, c"flash_decode", flash([decoding, cache.kv_heads, splits], 1); argument)?;
            }
            if decoding > 0 && splits > 1 {
                launch!(self, c"flash_merge", Grid::new(decoding, heads, head_dim); argument)?;
            }
            if decoding < qkv.rows {
                let tiles = (qkv.rows - decoding).div_ceil(PREFILL_WARPS * WARP_ROWS / group);
                let grid = flash([tiles, cache.kv_heads, 1], PREFILL_WARPS);
                launch!(self, c"flash_prefill", grid; argument, decoding as u32, qkv.rows as u32)?;
            }
        }
        Ok(())
    }
}
