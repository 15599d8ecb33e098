//! What the kernels of attention are compiled with. It depends on the sizes of the heads and not on their number, so
//! all ranks share one program.

use std::ffi::CStr;

use super::overrides::tile_size;
use crate::{Heads, Mixers, Precision};

/// The rows of one `mma`, and the dimensions that it takes at a time.
const MMA: usize = 16;
/// The most dimensions for which one warp's registers hold the sums of a strip.
const WARP_DIMS: usize = 256;
/// The shared memory that a block may have on sm_86, sm_89 and sm_120.
const SHARED_BYTES: usize = 99 << 10;
const PARAMETERS: [&str; 5] = ["WARPS", "STRIPS", "SLICES", "STAGES", "KEYS"];
/// For each size of heads: what its macros start with, and its kernels for prefill, decoding and merging.
const NAMES: [(&str, [&CStr; 3]); 2] = [
    ("", [c"flash_prefill", c"flash_decode", c"flash_merge"]),
    ("SECOND_", [c"second_flash_prefill", c"second_flash_decode", c"second_flash_merge"]),
];

/// The attention kernels of one program.
#[derive(Clone, Debug)]
pub(super) struct AttentionVariant {
    flash: Vec<Flash>,
    /// The largest head that the plain kernel takes.
    pub plain_dim: usize,
    is_latent: bool,
}

/// The flash kernels for one size of heads.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flash {
    prefix: &'static str,
    /// Those of a key and of a value.
    dims: [usize; 2],
    pub prefill: FlashTile,
    pub decode: FlashTile,
    pub merge: &'static CStr,
}

/// A kernel, with the template parameters of its `FlashTile` in `flash_tile.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct FlashTile {
    pub kernel: &'static CStr,
    /// In the order of [`PARAMETERS`].
    sizes: [usize; 5],
    pub shared_bytes: usize,
}

fn dims(heads: Heads) -> [usize; 2] {
    [heads.head_dim, heads.value_dim()]
}

impl AttentionVariant {
    pub fn new(mixers: Mixers, precision: Precision) -> Self {
        let suits_mma = |dims: &[usize; 2]| dims.iter().all(|dim| dim.is_multiple_of(MMA));
        let (mut sizes, odd_sizes): (Vec<_>, Vec<_>) = mixers.attention().map(dims).partition(suits_mma);
        sizes.dedup();
        if sizes.is_empty() {
            sizes.push([MMA; 2]);
        }
        // Any head takes the plain kernel in a step whose work lists do not fit.
        let largest = sizes.iter().chain(&odd_sizes).map(|[dim, _]| *dim).fold(WARP_DIMS, usize::max);
        Self {
            flash: NAMES.into_iter().zip(sizes).map(|(names, dims)| Flash::new(names, dims, precision)).collect(),
            plain_dim: largest.next_multiple_of(32),
            is_latent: mixers.attention().any(|heads| heads.latent_dim.is_some()),
        }
    }

    /// None if these heads take the plain kernel.
    pub fn flash(&self, heads: Heads) -> Option<Flash> {
        self.flash.iter().copied().find(|flash| flash.dims == dims(heads))
    }

    /// The sizes that `SHARDWRIGHT_TILE_SIZES` can change, by the names of their macros.
    pub fn tile_sizes(&self) -> Vec<(String, usize)> {
        let mut sizes = Vec::new();
        for &Flash { prefix, prefill, decode, .. } in &self.flash {
            for (phase, tile) in [("PREFILL", prefill), ("DECODE", decode)] {
                sizes.extend(PARAMETERS.map(|name| format!("{prefix}{phase}_{name}")).into_iter().zip(tile.sizes));
            }
        }
        sizes
    }

    /// The other macros that the sources need, with their values.
    pub fn defines(&self) -> Vec<(String, usize)> {
        let dims = self.flash.iter().flat_map(|flash| {
            ["DIM", "VALUE_DIM"].map(|name| format!("{}FLASH_{name}", flash.prefix)).into_iter().zip(flash.dims)
        });
        let others = [("PLAIN_DIM", self.plain_dim), ("LATENT_ATTENTION", self.is_latent.into())];
        dims.chain(others.map(|(name, value)| (name.to_owned(), value))).collect()
    }

    /// The entry points, each with its dynamic shared memory.
    pub fn kernels(&self) -> Vec<(&'static CStr, usize)> {
        let flash = self.flash.iter().flat_map(|flash| [flash.prefill, flash.decode]);
        let latent = [c"latent_rotate", c"batched_matmul"].into_iter().filter(|_| self.is_latent);
        let others =
            self.flash.iter().map(|flash| flash.merge).chain(latent).chain([c"qk_squares"]).map(|kernel| (kernel, 0));
        flash.map(|tile| (tile.kernel, tile.shared_bytes)).chain(others).collect()
    }
}

impl Flash {
    fn new((prefix, kernels): (&'static str, [&'static CStr; 3]), dims: [usize; 2], precision: Precision) -> Self {
        let [dim, value_dim] = dims;
        // The size of `FlashTile::Shared`. For prefill at head size 256 it is exactly `SHARED_BYTES`.
        let shared_bytes = |[warps, strips, slices, stages, keys]: [usize; 5]| {
            let (rows, row) = (warps * strips * MMA, |element_bytes: usize| dim * element_bytes + 16);
            let queries_or_scores = if slices == 1 { rows * row(2) } else { (slices * rows * keys * 4).max(row(2)) };
            let parts = if value_dim < dim { 1 } else { 2 };
            queries_or_scores + stages * parts * keys * row(precision.kv_cache_element().bytes())
        };
        let sliced = |warps, slices| {
            let stages = if shared_bytes([warps, 1, slices, 3, 16]) <= SHARED_BYTES { 3 } else { 2 };
            [warps, 1, slices, stages, 16]
        };
        let [prefill, decode] = match dim {
            ..=128 => [[4, 2, 1, 2, 32], [1, 1, 1, 3, 16]],
            // Two strips would not fit in registers.
            129..=WARP_DIMS => [[4, 1, 1, 2, 32], [1, 1, 1, 3, 16]],
            _ => [sliced(4, 2), sliced(1, 4)],
        };
        let tile = |kernel, phase: &str, defaults: [usize; 5]| {
            let sizes =
                std::array::from_fn(|at| tile_size(&format!("{prefix}{phase}_{}", PARAMETERS[at]), defaults[at]));
            FlashTile { kernel, sizes, shared_bytes: shared_bytes(sizes) }
        };
        Self {
            prefix,
            dims,
            prefill: tile(kernels[0], "PREFILL", prefill),
            decode: tile(kernels[1], "DECODE", decode),
            merge: kernels[2],
        }
    }

    /// The query heads of one block: the whole group, or an equal share that fits the rows of a prefill tile.
    pub fn tile_heads(self, group: usize) -> usize {
        (1..=group.min(self.prefill.rows())).rev().find(|heads| group.is_multiple_of(*heads)).unwrap_or(1)
    }

    /// The kernel that decodes: its own, unless a group has too many heads for that.
    pub fn for_decoding(self, group: usize) -> FlashTile {
        if self.tile_heads(group) <= self.decode.rows() { self.decode } else { self.prefill }
    }

    /// In decoding, and in prefill.
    pub fn tile_tokens(self, group: usize) -> [usize; 2] {
        [self.for_decoding(group), self.prefill].map(|tile| tile.rows() / self.tile_heads(group))
    }
}

impl FlashTile {
    pub fn rows(self) -> usize {
        let [warps, strips, ..] = self.sizes;
        warps * strips * MMA
    }

    pub fn warps(self) -> usize {
        let [warps, _, slices, ..] = self.sizes;
        warps * slices
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, KvCacheDtype, MAX_HEAD_DIM, MAX_LATENT_KEY};

    #[test]
    fn every_size_of_heads_has_flash_kernels_that_fit_the_smallest_shared_memory() {
        let plain = (MMA..=MAX_HEAD_DIM).step_by(MMA).map(|dim| Heads::new(1, 1, dim));
        let latent = |dim| Heads { latent_dim: Some(dim - 64), ..Heads::new(1, 1, dim) };
        for heads in plain.chain((80..=MAX_LATENT_KEY).step_by(MMA).map(latent)) {
            for kv_cache in [KvCacheDtype::Auto, KvCacheDtype::Fp8] {
                let variant = AttentionVariant::new(heads.into(), Precision { kv_cache, ..Dtype::Bf16.into() });
                let Flash { prefill, decode, .. } = variant.flash(heads).unwrap();
                assert!(prefill.shared_bytes.max(decode.shared_bytes) <= SHARED_BYTES, "{variant:?}");
            }
        }
    }
}
