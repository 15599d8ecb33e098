//! What dense and expert products share: the shapes of `product.cuh`, and a kernel for each format of weights.

use std::ffi::CStr;
use std::sync::LazyLock;

use cudarc::driver::sys::CUdeviceptr;
use shardwright_ops::Code;

use super::Cuda;
use super::launch::WARP;
use super::matmul::FP8_KERNELS;
use super::overrides::tile_size;
use crate::Tensor;

/// The rows of weights that a warp multiplies.
pub(super) const STRIP: usize = 32;

/// The tiling of `product.cuh`, which refuses what cannot work.
pub(super) struct Tiles {
    /// `few_rows`: the rows of the input in a tile, at most how many warps divide the depth, and how much of it each
    /// takes at a time.
    pub few_tile: usize,
    few_warps: usize,
    few_depth: usize,
    /// `many_rows`: the rows of the input in a tile, and the warps that share them.
    pub many_tile: usize,
    many_warps: usize,
    /// The length of its ring in shared memory, for quantised weights and for 16-bit ones.
    many_stages: usize,
    many_half_stages: usize,
}

pub(super) static TILES: LazyLock<Tiles> = LazyLock::new(|| Tiles {
    few_tile: tile_size("FEW_TILE", 16),
    few_warps: tile_size("FEW_WARPS", 8),
    few_depth: tile_size("FEW_DEPTH", 128),
    many_tile: tile_size("MANY_TILE", 64),
    many_warps: tile_size("MANY_WARPS", 4),
    many_stages: tile_size("MANY_STAGES", 4),
    many_half_stages: tile_size("MANY_HALF_STAGES", 4),
});

/// By their names in `product.cuh`.
pub(super) fn tile_sizes() -> Vec<(&'static str, usize)> {
    vec![
        ("FEW_TILE", TILES.few_tile),
        ("FEW_WARPS", TILES.few_warps),
        ("FEW_DEPTH", TILES.few_depth),
        ("MANY_TILE", TILES.many_tile),
        ("MANY_WARPS", TILES.many_warps),
        ("MANY_STAGES", TILES.many_stages),
        ("MANY_HALF_STAGES", TILES.many_half_stages),
    ]
}

/// For tiles of this size, the blocks that cover `width` rows of weights, and the threads of each.
pub(super) fn parts_and_threads(tile: usize, width: usize, depth: usize) -> (usize, usize) {
    if tile == TILES.many_tile {
        (width.div_ceil(STRIP * TILES.many_warps), WARP * TILES.many_warps)
    } else {
        (width.div_ceil(STRIP), WARP * depth.div_ceil(TILES.few_depth).min(TILES.few_warps))
    }
}

/// A kernel in each of its versions: for 16-bit weights if it has one, and for Int4, Int8 and Fp8.
#[derive(Clone, Copy)]
pub(super) struct Versions(Option<&'static CStr>, [&'static CStr; 3]);

pub(super) const MATMUL_8: Versions =
    Versions(Some(c"matmul_8_half"), [c"matmul_8_int4", c"matmul_8_int8", c"matmul_8_fp8"]);
pub(super) const MATMUL_FEW: Versions =
    Versions(Some(c"matmul_few_half"), [c"matmul_few_int4", c"matmul_few_int8", c"matmul_few_fp8"]);
pub(super) const MATMUL_MANY: Versions = Versions(None, [c"matmul_many_int4", c"matmul_many_int8", c"matmul_many_fp8"]);
pub(super) const WIDEN: Versions = Versions(None, [c"widen_int4", c"widen_int8", c"widen_fp8"]);
pub(super) const EXPERTS_FEW: Versions =
    Versions(Some(c"experts_few_half"), [c"experts_few_int4", c"experts_few_int8", c"experts_few_fp8"]);
pub(super) const EXPERTS_MANY: Versions =
    Versions(Some(c"experts_many_half"), [c"experts_many_int4", c"experts_many_int8", c"experts_many_fp8"]);

impl Versions {
    pub fn reading(self, weights: Tensor) -> &'static CStr {
        match weights.packing.map(|packing| packing.code) {
            None => self.0.expect("cuBLAS takes the large products of 16-bit weights"),
            Some(Code::Int4) => self.1[0],
            Some(Code::Int8) => self.1[1],
            Some(Code::Fp8) => self.1[2],
        }
    }
}

/// All that are compiled.
pub(super) fn kernels(packed_weights: bool) -> impl Iterator<Item = &'static CStr> {
    let all = [MATMUL_8, MATMUL_FEW, MATMUL_MANY, WIDEN, EXPERTS_FEW, EXPERTS_MANY].into_iter();
    let packed = all.clone().flat_map(|Versions(_, packed)| packed).chain(FP8_KERNELS);
    all.filter_map(|Versions(half, _)| half).chain(packed.filter(move |_| packed_weights))
}

/// `weights.cuh` has the same layout.
#[repr(C)]
pub(super) struct WeightsArgument {
    start: CUdeviceptr,
    rows: u32,
    depth: u32,
    group_shift: u32,
}

impl Cuda {
    pub(super) fn weights_argument(&self, weights: Tensor) -> WeightsArgument {
        WeightsArgument {
            start: self.arena.address(weights),
            rows: weights.rows as u32,
            depth: weights.columns as u32,
            group_shift: weights.packing.map_or(0, |packing| packing.group.ilog2()),
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwright_ops::{Dtype, KvCacheDtype};

    use crate::Precision;
    use crate::cuda::{Program, Variant};

    /// A wait that leaves two groups of copies in flight is followed by the start of a third.
    #[test]
    fn large_tiles_load_their_weights_three_stages_ahead() {
        let precision = Precision { dtype: Dtype::Bf16, packed_weights: true, kv_cache: KvCacheDtype::Fp8 };
        let program = Program::cached(Variant { compute: 86, precision, head_dim: 64 }).unwrap();
        let ptx = String::from_utf8_lossy(&program.ptx);
        let is_large = |entry: &&str| entry.starts_with("matmul_many_") || entry.starts_with("experts_many_");
        let kernels: Vec<&str> = ptx.split(".entry ").filter(is_large).collect();
        assert_eq!(kernels.len(), 7);
        for kernel in kernels {
            let waits = kernel.matches("cp.async.wait_group").count();
            assert!(waits > 0 && waits == kernel.matches("cp.async.wait_group 2;").count());
            assert!(!kernel.contains("ld.global.nc.L1::no_allocate"), "weights are loaded into registers");
        }
    }
}
