//! Turns each op into a launch of its kernel.

use cudarc::driver::sys::CUdeviceptr;

use super::Cuda;
use super::module::Grid;
use crate::{Activate, Attend, Embed, KvCache, Norm, Op, Result, Rotate, Sample, Sum, Tensor};

const THREADS: usize = 256;
/// `ATTEND_WARPS` warps.
const ATTEND_THREADS: usize = 128;
/// A row of logits has only one block, so it is a large one.
const SAMPLE_THREADS: usize = 1024;

/// `kv_cache.cuh` has the same layout.
#[repr(C)]
struct CacheArgument {
    blocks: CUdeviceptr,
    positions: CUdeviceptr,
    table_starts: CUdeviceptr,
    tables: CUdeviceptr,
    kv_heads: u32,
    head_dim: u32,
}

/// Reads as a CUDA launch does. The arguments must have the types of the kernel's parameters.
macro_rules! launch {
    ($cuda:expr, $kernel:literal, $blocks:expr, $threads:expr; $($argument:expr),+) => {
        $cuda.module.launch(
            &$cuda.context,
            $kernel,
            Grid { blocks: $blocks, threads: $threads },
            &mut [$(std::ptr::from_ref(&($argument)).cast_mut().cast()),+],
        )
    };
}

impl Cuda {
    /// `op` must have been validated.
    pub(super) fn launch(&self, op: Op) -> Result<()> {
        let at = |tensor: Tensor| self.arena.address(tensor);
        let width = |tensor: Tensor| tensor.columns as u32;
        let paged = |cache: KvCache| CacheArgument {
            blocks: at(cache.blocks),
            positions: at(cache.positions),
            table_starts: at(cache.table_starts),
            tables: at(cache.tables),
            kv_heads: cache.kv_heads as u32,
            head_dim: cache.head_dim as u32,
        };
        // SAFETY: each list follows its kernel's signature, and the values live to the end of their statement.
        unsafe {
            match op {
                Op::Pack(_) => Ok(()),
                Op::MatMul(op) => self.blas.multiply(&self.arena, op),
                Op::Embed(Embed { tokens, table, first_token, output }) => {
                    launch!(self, c"embed", (output.rows, 1), THREADS;
                        at(tokens), at(table), first_token, table.rows as u32, width(table), at(output))
                }
                Op::Norm(Norm { residual, update, rows, weight, epsilon, output }) => {
                    launch!(self, c"rms_norm", (output.rows, 1), THREADS;
                        at(residual), update.map_or(0, at), rows.map_or(0, at), at(weight), width(weight), epsilon, at(output))
                }
                Op::Rotate(Rotate { qkv, frequencies, cache }) => {
                    launch!(self, c"rotate", (qkv.rows, 1), THREADS;
                        at(qkv), at(frequencies), paged(cache), cache.heads(qkv) as u32)
                }
                Op::Attend(Attend { qkv, cache, scale, output }) => {
                    launch!(self, c"attend", (qkv.rows, cache.heads(qkv)), ATTEND_THREADS;
                        at(qkv), paged(cache), cache.heads(qkv) as u32, scale, at(output))
                }
                Op::Activate(Activate { gate_up, output }) => {
                    launch!(self, c"activate", (output.rows, output.columns.div_ceil(THREADS)), THREADS;
                        at(gate_up), width(output), at(output))
                }
                Op::Sum(Sum { parts, output }) => {
                    launch!(self, c"sum", (parts.columns.div_ceil(THREADS), 1), THREADS;
                        at(parts), parts.rows as u32, width(parts), at(output))
                }
                Op::Sample(Sample { logits, first_token, requests, results }) => {
                    launch!(self, c"sample", (logits.rows, 1), SAMPLE_THREADS;
                        at(logits), width(logits), first_token, at(requests), at(results))
                }
            }
        }
    }
}
