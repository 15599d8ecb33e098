//! Launches the kernels around latent attention.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{CacheArgument, F32OrHalfArgument, THREADS, launch};
use super::module::Grid;
use super::norm::RmsArgument;
use super::state::Cuda;
use super::variant::WARP;
use crate::{BatchedMatMul, LatentRopeAndCache, Result};

/// The rows of weights in a block of `batched_matmul.cu`, and its threads.
const PRODUCT_ROWS: usize = 32;
const PRODUCT_THREADS: usize = 128;
/// The tokens that share one read of those weights.
const PRODUCT_TOKENS: usize = 256;

/// `latent_rotate.cu` has the same layout.
#[repr(C)]
struct LatentRopeArgument {
    cache: CacheArgument,
    queries: CUdeviceptr,
    keys: CUdeviceptr,
    frequencies: CUdeviceptr,
    unrotated: CUdeviceptr,
    absorbed: CUdeviceptr,
    norm: RmsArgument,
    magnitude: f32,
    heads: u32,
    nope_dim: u32,
    latent_dim: u32,
    is_interleaved: u32,
}

/// `batched_matmul.cu` has the same layout.
#[repr(C)]
struct BatchedArgument {
    input: CUdeviceptr,
    weights: CUdeviceptr,
    output: F32OrHalfArgument,
    tokens: u32,
    heads: u32,
    depth: u32,
    width: u32,
    output_pitch: u32,
    block_tokens: u32,
}

impl Cuda {
    pub(super) fn latent_rope_and_cache(&self, op: LatentRopeAndCache) -> Result<()> {
        let argument = LatentRopeArgument {
            cache: self.cache_argument(op.cache),
            queries: self.arena.address(op.queries),
            keys: self.arena.address(op.keys),
            frequencies: self.arena.address(op.frequencies),
            unrotated: self.arena.address(op.unrotated),
            absorbed: self.arena.address(op.absorbed),
            norm: self.rms_argument(Some(op.norm)),
            magnitude: op.magnitude,
            heads: op.heads() as u32,
            nope_dim: op.nope_dim() as u32,
            latent_dim: op.cache.value_dim() as u32,
            is_interleaved: op.is_interleaved.into(),
        };
        let grid = Grid::new(op.keys.rows, 1 + (op.heads() * WARP).div_ceil(THREADS), THREADS);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"latent_rotate", grid; argument) }
    }

    pub(super) fn batched_matmul(&self, op: BatchedMatMul) -> Result<()> {
        let argument = BatchedArgument {
            input: self.arena.address(op.input),
            weights: self.arena.address(op.weights),
            output: self.f32_or_half_argument(op.output),
            tokens: op.input.rows as u32,
            heads: op.heads as u32,
            depth: op.weights.columns as u32,
            width: op.out_features() as u32,
            output_pitch: (op.output.columns / op.heads) as u32,
            block_tokens: PRODUCT_TOKENS as u32,
        };
        let blocks = [op.out_features().div_ceil(PRODUCT_ROWS), op.heads, op.input.rows.div_ceil(PRODUCT_TOKENS)];
        // SAFETY: the list follows the kernel's signature.
        unsafe {
            launch!(self, c"batched_matmul", Grid { blocks, threads: PRODUCT_THREADS, shared_bytes: 0 }; argument)
        }
    }
}
