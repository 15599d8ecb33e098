//! Dense matrix products: our kernel or cuBLAS, whichever is faster on this GPU.

mod fp8;
mod fp8_trial;

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUdeviceptr;
use serde::{Deserialize, Serialize};

use self::fp8::Fp8Products;
pub(super) use self::fp8::KERNELS as FP8_KERNELS;
pub use self::fp8::{FP8_BLOCK, Fp8Scales, InputScale, LEAST_FP8_TOKENS, WeightScales};
pub use self::fp8_trial::Fp8Timing;
use super::Cuda;
use super::launch::{FloatsArgument, THREADS, WARP, launch};
use super::module::Grid;
use super::product::{MATMUL_8, MATMUL_FEW, MATMUL_MANY, STRIP, TILES, WIDEN, parts_and_threads};
use crate::PANEL;
use crate::{Device, MatMul, Op, Result, Tensor};

/// With more tokens, widening quantised weights costs little beside the product.
const MAX_PACKED_TOKENS: usize = 256;
/// Fewer blocks than this leave a large GPU idle, and small tiles make more.
const ENOUGH_BLOCKS: usize = 128;
const TIMINGS: usize = 3;

/// `matmul.cu` has the same layout.
#[repr(C)]
struct ProductArgument {
    input: CUdeviceptr,
    output: FloatsArgument,
    tokens: u32,
}

/// What multiplies batches of up to 16 tokens, or up to 256 by quantised weights. Larger ones go to cuBLAS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SmallProducts {
    /// What [`Cuda::tune`] found faster for the shape, and cuBLAS until then.
    #[default]
    Fastest,
    Own,
    Cublas,
}

/// The time of one product by each.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub own: Duration,
    pub cublas: Duration,
}

/// Tokens, rounded up to a power of two; outputs; inputs.
type Shape = (usize, usize, usize);

/// How this GPU multiplies each shape.
#[derive(Default)]
pub(super) struct Products {
    small: SmallProducts,
    own_is_faster: HashMap<Shape, bool>,
    fp8: Fp8Products,
}

fn shape(op: MatMul) -> Shape {
    (op.input.rows.next_power_of_two(), op.weights.rows, op.weights.columns)
}

/// Our kernel loads 16 bytes at a time.
fn suits_own_kernel(op: MatMul) -> bool {
    op.input.rows <= if op.weights.packing.is_some() { MAX_PACKED_TOKENS } else { TILES.few_tile }
        && op.input.columns.is_multiple_of(8)
        && op.input.is_aligned()
        && op.weights.is_aligned()
}

/// The same rows, each starting at `column`. The width stays, as the distance from one row to the next.
fn from_column(output: Tensor, column: usize) -> Tensor {
    Tensor { offset: output.offset + (column * output.element.bytes()) as u64, ..output }
}

/// Cuts `0..count` into as few parts of at most `most` as can start at multiples of `run`, which must not exceed that.
fn equal_parts(count: usize, most: usize, run: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = if count <= most { 1 } else { count.div_ceil(most / run * run) };
    let size = count.div_ceil(parts).next_multiple_of(run);
    (0..count).step_by(size).map(move |start| start..count.min(start + size))
}

impl Cuda {
    pub fn choose_small_products(&mut self, choice: SmallProducts) {
        self.products.small = choice;
    }

    /// Makes the libraries load all the code that `op` may need. Its output is left undefined.
    pub fn preload(&mut self, op: MatMul) -> Result<()> {
        Op::MatMul(op).validate(self, self.arena.bytes())?;
        self.context.enter()?;
        // Even where FP8 is chosen, as this is what it falls back to.
        self.multiply_in_16_bits(op)?;
        let may_be_chosen = self.products.fp8.chosen.get(&shape(op)) != Some(&false) && self.fp8_route(op).is_ok();
        if may_be_chosen && let Err(error) = self.multiply_in_fp8(op) {
            self.give_up_fp8(&error);
        }
        Ok(())
    }

    /// Times `products` both ways, and keeps the faster for their shape. None if there is no choice to make.
    ///
    /// They share a shape, and should have different weights, so that the L2 cache helps no more than in a step.
    pub fn tune(&mut self, products: &[MatMul]) -> Result<Option<Timing>> {
        let Some(&first) =
            products.first().filter(|op| self.products.small == SmallProducts::Fastest && suits_own_kernel(**op))
        else {
            return Ok(None);
        };
        let mut time_with = |own: bool| {
            self.products.own_is_faster.insert(shape(first), own);
            self.time(products)
        };
        let timing = Timing { own: time_with(true)?, cublas: time_with(false)? };
        self.products.own_is_faster.insert(shape(first), timing.own < timing.cublas);
        Ok(Some(timing))
    }

    /// As a graph, since that is how decoding runs them: cuBLAS's time on the host must not count.
    fn time(&mut self, products: &[MatMul]) -> Result<Duration> {
        let run = |device: &mut dyn Device| products.iter().try_for_each(|op| device.run(Op::MatMul(*op)));
        let recording = self.uses_graphs.then(|| self.record(run)).transpose()?;
        let mut best = Duration::MAX;
        for _ in 0..TIMINGS {
            self.context.synchronize()?;
            let start = Instant::now();
            match &recording {
                Some(recording) => self.play(recording)?,
                None => run(self)?,
            }
            self.context.synchronize()?;
            best = best.min(start.elapsed());
        }
        Ok(best / products.len() as u32)
    }

    /// Whether our kernel, and not cuBLAS, takes `op` where FP8 does not.
    pub fn prefers_own(&self, op: MatMul) -> bool {
        suits_own_kernel(op)
            && match self.products.small {
                SmallProducts::Fastest => self.products.own_is_faster.get(&shape(op)) == Some(&true),
                pinned => pinned == SmallProducts::Own,
            }
    }

    pub(super) fn multiply(&self, op: MatMul) -> Result<()> {
        if self.why_not_fp8(op).is_none() {
            match self.multiply_in_fp8(op) {
                Ok(()) => return Ok(()),
                Err(error) => self.give_up_fp8(&error),
            }
        }
        self.multiply_in_16_bits(op)
    }

    fn multiply_in_16_bits(&self, op: MatMul) -> Result<()> {
        match op.dequantized {
            _ if self.prefers_own(op) => self.multiply_in_registers(op),
            _ if op.weights.packing.is_none() => self.blas.multiply(&self.arena, op.input, op.weights, op.output),
            Some(room) => self.widen_and_multiply(op, room),
            None => self.multiply_in_registers(op),
        }
    }

    fn multiply_in_registers(&self, MatMul { input, weights, output, .. }: MatMul) -> Result<()> {
        let grid = |tile: usize| {
            let (parts, threads) = parts_and_threads(tile, weights.rows, weights.columns);
            Grid::new(input.rows.div_ceil(tile) * parts, 1, threads)
        };
        let (few, many) = (TILES.few_tile, TILES.many_tile);
        let (kernel, grid) = match input.rows {
            ..=8 => (MATMUL_8, grid(8)),
            rows if rows <= 2 * few || rows <= many && grid(many).blocks[0] < ENOUGH_BLOCKS => (MATMUL_FEW, grid(few)),
            _ => (MATMUL_MANY, grid(many)),
        };
        let (from, to) = (self.arena.address(input), self.floats_argument(output));
        let argument = ProductArgument { input: from, output: to, tokens: input.rows as u32 };
        // SAFETY: the list follows the signature of all these kernels.
        unsafe { launch!(self, kernel.reading(weights), grid; argument, self.weights_argument(weights)) }
    }

    /// In equal parts, each as large as `room` allows.
    fn widen_and_multiply(&self, MatMul { input, weights, output, .. }: MatMul, room: Tensor) -> Result<()> {
        for rows in equal_parts(weights.rows, room.rows, PANEL) {
            let (first, part) = (rows.start, weights.part(rows));
            let grid = Grid::new(part.rows.div_ceil(STRIP), part.columns.div_ceil(THREADS / WARP * STRIP), THREADS);
            // SAFETY: the list follows the signature of all these kernels.
            unsafe { launch!(self, WIDEN.reading(part), grid; self.weights_argument(part), self.arena.address(room)) }?;
            self.blas.multiply(&self.arena, input, room.part(0..part.rows), from_column(output, first))?;
        }
        Ok(())
    }
}
