//! Chooses and launches the attention kernels.

use std::ffi::CStr;

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{CacheArgument, WARP, launch};
use super::module::Grid;
use super::overrides::tile_size;
use super::{Cuda, Variant};
use crate::WorkLists;
use crate::{Heads, PagedAttention, Result};

/// The rows of a tensor-core product, which one warp takes. A query group must fit them.
const WARP_ROWS: usize = 16;
const PLAIN_THREADS: usize = 128;

const PARAMETERS: [&str; 4] = ["WARPS", "STRIPS", "STAGES", "KEYS"];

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
    output_scale: f32,
}

/// The parameters of `FlashTile`.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    name: &'static str,
    warps: usize,
    strips: usize,
    stages: usize,
    keys: usize,
    variant: Variant,
}

impl Tile {
    pub fn prefill(variant: Variant) -> Self {
        // Two strips of a wider head would not fit the registers.
        let strips = if variant.flash_dim() <= 128 { 2 } else { 1 };
        Self::new("PREFILL", [4, strips, 2, 32], variant)
    }

    pub fn decode(variant: Variant) -> Self {
        Self::new("DECODE", [1, 1, 3, 16], variant)
    }

    fn new(name: &'static str, defaults: [usize; 4], variant: Variant) -> Self {
        let [warps, strips, stages, keys] =
            std::array::from_fn(|at| tile_size(&format!("{name}_{}", PARAMETERS[at]), defaults[at]));
        Self { name, warps, strips, stages, keys, variant }
    }

    /// By their names in `flash.cu`.
    pub fn sizes(self) -> impl Iterator<Item = (String, usize)> {
        let names = PARAMETERS.into_iter().map(move |parameter| format!("{}_{parameter}", self.name));
        names.zip([self.warps, self.strips, self.stages, self.keys])
    }

    /// The size of `FlashTile::Shared`. For prefill at head size 256 this is exactly what sm_86 and sm_89 allow.
    pub fn shared_bytes(self) -> usize {
        let row = |element_bytes: usize| self.variant.flash_dim() * element_bytes + 16;
        self.rows() * row(size_of::<u16>())
            + 2 * self.stages * self.keys * row(self.variant.precision.kv_cache_element().bytes())
    }

    fn rows(self) -> usize {
        self.warps * self.strips * WARP_ROWS
    }

    fn grid(self, blocks: [usize; 3]) -> Grid {
        Grid { blocks, threads: self.warps * WARP, shared_bytes: self.shared_bytes() }
    }
}

/// The tokens in a prefill tile, unless the flash kernels do not take these heads.
pub(super) fn tile_tokens(variant: Variant, Heads { group, head_dim, .. }: Heads) -> Option<usize> {
    (head_dim == variant.flash_dim() && group <= WARP_ROWS).then(|| Tile::prefill(variant).rows() / group)
}

impl Cuda {
    pub(super) fn attend(&self, op: PagedAttention) -> Result<()> {
        let PagedAttention { qkv, cache, split, .. } = op;
        let (heads, variant) = (cache.heads(qkv), self.module.variant);
        let argument = AttentionArgument {
            cache: self.cache_argument(cache),
            qkv: self.arena.address(qkv),
            output: self.arena.address(op.output),
            partials: split.map_or(0, |split| self.arena.address(split.partials)),
            heads: heads as u32,
            window: op.window.map_or(u32::MAX, u32::from),
            scale: op.scale,
            output_scale: op.output_scale,
        };
        let Some(split) = split else {
            // SAFETY: the list follows the kernel's signature.
            return unsafe { launch!(self, c"attend", Grid::new(qkv.rows, heads, PLAIN_THREADS); argument) };
        };
        let flash = |kernel: &CStr, tile: Tile, WorkLists { items, merges, merged_tokens }| {
            // SAFETY: each list follows its kernel's signature.
            unsafe {
                if items.rows > 0 {
                    let grid = tile.grid([items.rows * cache.kv_heads, 1, 1]);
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
        flash(c"flash_decode", Tile::decode(variant), split.decode)?;
        flash(c"flash_prefill", Tile::prefill(variant), split.prefill)
    }
}
