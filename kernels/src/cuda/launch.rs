//! The `launch!` macro, and the argument structs that several kernels share.

use cudarc::driver::sys::CUdeviceptr;

use super::state::Cuda;
use crate::{Element, KvCache, Tensor};

pub(super) const THREADS: usize = 256;
pub(super) const MAX_THREADS: usize = 1024;
/// How many values a thread moves in one vector access, where alignment allows.
pub(super) const VEC: usize = 4;

/// `kv_cache.cuh` has the same layout.
#[repr(C)]
pub(super) struct CacheArgument {
    blocks: CUdeviceptr,
    positions: CUdeviceptr,
    table_starts: CUdeviceptr,
    tables: CUdeviceptr,
    kv_heads: u32,
    head_dim: u32,
    block_pitch: u32,
    head_pitch: u32,
}

/// `vector.cuh` has the same layout.
#[repr(C)]
#[derive(Default)]
pub(super) struct F32OrHalfArgument {
    start: CUdeviceptr,
    is_half: u32,
}

/// `weights.cuh` has the same layout.
#[repr(C)]
pub(super) struct WeightsArgument {
    start: CUdeviceptr,
    rows: u32,
    depth: u32,
    group_shift: u32,
}

/// `launch!(cuda, kernel, grid; arguments)` is CUDA's `kernel<<<grid>>>(arguments)`. The arguments must have the types
/// of the kernel's parameters.
macro_rules! launch {
    ($cuda:expr, $kernel:expr, $grid:expr; $($argument:expr),+) => {
        $cuda.module.launch(
            &$cuda.context, $kernel, $grid, &mut [$(std::ptr::from_ref(&($argument)).cast_mut().cast()),+]
        )
    };
}
pub(super) use launch;

impl Cuda {
    pub(super) fn cache_argument(&self, cache: KvCache) -> CacheArgument {
        let [blocks, positions, table_starts, tables] = cache.tensors().map(|tensor| self.arena.address(tensor));
        let (kv_heads, head_dim) = (cache.kv_heads as u32, cache.head_dim as u32);
        let (block_pitch, head_pitch) = (cache.blocks.columns as u32, cache.head_elements() as u32);
        let blocks = blocks + (cache.page_start * cache.blocks.element.bytes()) as u64;
        CacheArgument { blocks, positions, table_starts, tables, kv_heads, head_dim, block_pitch, head_pitch }
    }

    pub(super) fn f32_or_half_argument(&self, tensor: Tensor) -> F32OrHalfArgument {
        F32OrHalfArgument { start: self.arena.address(tensor), is_half: (tensor.element != Element::F32).into() }
    }

    pub(super) fn weights_argument(&self, weights: Tensor) -> WeightsArgument {
        WeightsArgument {
            start: self.arena.address(weights),
            rows: weights.rows as u32,
            depth: weights.columns as u32,
            group_shift: weights.packing.map_or(0, |packing| packing.group.ilog2()),
        }
    }
}
