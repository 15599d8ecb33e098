//! Launches the kernels of `rotate.cu`.

use cudarc::driver::sys::CUdeviceptr;

use super::launch::{CacheArgument, THREADS, VEC, launch};
use super::module::Grid;
use super::norm::RmsArgument;
use super::state::Cuda;
use super::variant::WARP;
use crate::{NewKv, QkSquares, Result, RopeAndCache, Tensor};

/// `rotate.cu` has the same layout.
#[repr(C)]
struct RopeArgument {
    cache: CacheArgument,
    qkv: CUdeviceptr,
    bias: CUdeviceptr,
    frequencies: CUdeviceptr,
    mean_squares: CUdeviceptr,
    qk_norm: RmsArgument,
    magnitude: f32,
    beta: f32,
    period: u32,
    parts: u32,
    width: u32,
    pairs: u32,
    queries_end: u32,
    keys_end: u32,
    values_end: u32,
    all_heads: u32,
    reused_heads: u32,
    normalizes_values: u32,
    head_lanes: u32,
}

impl Cuda {
    pub(super) fn rope_and_cache(&self, op: RopeAndCache) -> Result<()> {
        let (RopeAndCache { qkv, cache, .. }, at) = (op, |tensor: Tensor| self.arena.address(tensor));
        let reused_heads = if op.new_kv == NewKv::KeysAsValues { cache.kv_heads } else { 0 };
        // The columns after the values need a thread only to gain their bias.
        let all_heads = reused_heads + if op.bias.is_some() { qkv.columns / cache.head_dim } else { op.all_heads() };
        let head_lanes = cache.head_dim.div_ceil(2 * VEC).next_power_of_two().min(WARP);
        let argument = RopeArgument {
            cache: self.cache_argument(cache),
            qkv: at(qkv),
            bias: op.bias.map_or(0, at),
            frequencies: op.frequencies.map_or(0, at),
            mean_squares: op.mean_squares.map_or(0, at),
            qk_norm: self.rms_argument(op.qk_norm),
            magnitude: op.magnitude,
            beta: op.query_scaling.map_or(0.0, |scaling| scaling.beta),
            period: op.query_scaling.map_or(0, |scaling| scaling.period),
            parts: op.mean_squares.map_or(0, |squares| (squares.rows / qkv.rows) as u32),
            width: qkv.columns as u32,
            pairs: op.frequencies.map_or(0, |frequencies| frequencies.columns as u32),
            queries_end: op.heads as u32,
            keys_end: (op.heads + op.key_heads()) as u32,
            values_end: (op.heads + 2 * op.key_heads()) as u32,
            all_heads: all_heads as u32,
            reused_heads: reused_heads as u32,
            normalizes_values: op.normalizes_values.into(),
            head_lanes: head_lanes as u32,
        };
        let grid = Grid::new(qkv.rows, (all_heads * head_lanes).div_ceil(THREADS), THREADS);
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"rotate", grid; argument) }
    }

    pub(super) fn qk_squares(&self, QkSquares { qkv, widths, scales, output }: QkSquares) -> Result<()> {
        let ([queries, keys], grid) = (widths.map(|width| width as u32), Grid::new(qkv.rows, 2, THREADS));
        let (width, [qkv, output]) = (qkv.columns as u32, [qkv, output].map(|tensor| self.arena.address(tensor)));
        // SAFETY: the list follows the kernel's signature.
        unsafe { launch!(self, c"qk_squares", grid; qkv, width, queries, keys, scales[0], scales[1], output) }
    }
}
