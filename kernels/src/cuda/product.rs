//! Launches the kernels of `matmul.cu`: our own dense product, and the dequantisation for cuBLAS.

use std::ops::Range;

use cudarc::driver::sys::CUdeviceptr;

use super::kernel_names::{MATMUL_8, MATMUL_FEW, MATMUL_MANY, MATMUL_WIDE, WIDEN};
use super::launch::{F32OrHalfArgument, THREADS, launch};
use super::module::Grid;
use super::state::Cuda;
use super::variant::{STRIP, TILES, WARP, blocks_and_threads};
use crate::{MatMul, PANEL, Result, Tensor};

/// With fewer blocks than this a large GPU is partly idle, so smaller tiles are used, which make more blocks.
const ENOUGH_BLOCKS: usize = 128;

/// `matmul.cu` has the same layout.
#[repr(C)]
struct ProductArgument {
    input: CUdeviceptr,
    output: F32OrHalfArgument,
    tokens: u32,
}

/// A view of the same rows from `column` on. `columns` stays as it is, and serves as the row stride.
pub(super) fn from_column(output: Tensor, column: usize) -> Tensor {
    Tensor { offset: output.offset + (column * output.element.bytes()) as u64, ..output }
}

/// Cuts `0..count` into as few ranges of about equal length as it can. Each is at most `most` long, and starts at a
/// multiple of `run`, which must not exceed `most`.
pub(super) fn equal_parts(count: usize, most: usize, run: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = if count <= most { 1 } else { count.div_ceil(most / run * run) };
    let size = count.div_ceil(parts).next_multiple_of(run);
    (0..count).step_by(size).map(move |start| start..count.min(start + size))
}

/// Beside 4-bit weights the input is a large part of what a block reads, so two strips share it. Scales of a whole word
/// would take too many registers for that. None if `tiles` of up to 8 rows would then make too few blocks.
pub(super) fn wide_blocks_and_threads(tiles: usize, width: usize, depth: usize) -> Option<(usize, usize)> {
    let (parts, threads) = blocks_and_threads(8, width.div_ceil(2), depth);
    (tiles * parts >= ENOUGH_BLOCKS).then_some((parts, threads))
}

impl Cuda {
    pub(super) fn multiply_by_own_kernel(&self, MatMul { input, weights, output, .. }: MatMul) -> Result<()> {
        let grid = |tile: usize| {
            let (parts, threads) = blocks_and_threads(tile, weights.rows, weights.columns);
            Grid::new(input.rows.div_ceil(tile) * parts, 1, threads)
        };
        let (few, many) = (TILES.few_tile, TILES.many_tile);
        let (kernel, grid) = match input.rows {
            ..=8 => match wide_blocks_and_threads(1, weights.rows, weights.columns) {
                Some((parts, threads)) if MATMUL_WIDE.takes(weights) => (MATMUL_WIDE, Grid::new(parts, 1, threads)),
                _ => (MATMUL_8, grid(8)),
            },
            rows if rows <= 2 * few || rows <= many && grid(many).blocks[0] < ENOUGH_BLOCKS => (MATMUL_FEW, grid(few)),
            _ => (MATMUL_MANY, grid(many)),
        };
        let (from, to) = (self.arena.address(input), self.f32_or_half_argument(output));
        let argument = ProductArgument { input: from, output: to, tokens: input.rows as u32 };
        // SAFETY: the list follows the signature of all these kernels.
        unsafe { launch!(self, kernel.for_weights(weights), grid; argument, self.weights_argument(weights)) }
    }

    /// Dequantises as many rows of the weights as fit `room`, multiplies by them with cuBLAS, and repeats.
    pub(super) fn dequantize_and_multiply(
        &self,
        MatMul { input, weights, output, .. }: MatMul,
        room: Tensor,
    ) -> Result<()> {
        for rows in equal_parts(weights.rows, room.rows, PANEL) {
            let (first, part) = (rows.start, weights.part(rows));
            let grid = Grid::new(part.rows.div_ceil(STRIP), part.columns.div_ceil(THREADS / WARP * STRIP), THREADS);
            // SAFETY: the list follows the signature of all these kernels.
            unsafe {
                launch!(self, WIDEN.for_weights(part), grid; self.weights_argument(part), self.arena.address(room))
            }?;
            self.blas.multiply(&self.arena, input, room.part(0..part.rows), from_column(output, first))?;
        }
        Ok(())
    }
}
