//! Chooses how to run a dense matrix product: by our kernel, cuBLAS or cuBLASLt in FP8, whichever is faster on this
//! GPU.

mod fp8;
mod fp8_trial;

use std::time::{Duration, Instant};

use super::matmul_choices::{SmallProducts, shape};
use super::state::Cuda;
use super::variant::TILES;
use crate::{Device, MatMul, Op, Result};

pub use self::fp8::{FP8_BLOCK, LEAST_FP8_TOKENS};
pub use self::fp8_trial::Fp8Timing;

/// With more tokens, dequantising the weights for cuBLAS costs little compared with the product.
const MAX_PACKED_TOKENS: usize = 256;
const TIMINGS: usize = 3;

/// The time of one product, by our kernel and by cuBLAS.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub own: Duration,
    pub cublas: Duration,
}

/// Our kernel loads 16 bytes at a time.
fn suits_own_kernel(op: MatMul) -> bool {
    op.input.rows <= if op.weights.packing.is_some() { MAX_PACKED_TOKENS } else { TILES.few_tile }
        && op.input.columns.is_multiple_of(8)
        && op.input.is_aligned()
        && op.weights.is_aligned()
}

impl Cuda {
    pub fn choose_small_products(&mut self, choice: SmallProducts) {
        self.products.small = choice;
    }

    /// Makes the libraries load all the code that `op` may need. Its output is left undefined.
    pub fn preload(&mut self, op: MatMul) -> Result<()> {
        Op::MatMul(op).validate(self, self.arena.bytes())?;
        self.context.enter()?;
        // This runs even where FP8 is chosen, because a failed FP8 product falls back to it.
        self.multiply_in_16_bits(op)?;
        let may_be_chosen = self.products.fp8.chosen.get(&shape(op)) != Some(&false) && self.fp8_plan(op).is_ok();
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

    /// The best of a few runs, per product. Decoding runs them in a graph, so they are timed in one: cuBLAS's time on
    /// the host must not count.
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

    /// Whether `op` goes to our kernel and not to cuBLAS, if it does not run in FP8.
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
            _ if self.prefers_own(op) => self.multiply_by_own_kernel(op),
            _ if op.weights.packing.is_none() => self.blas.multiply(&self.arena, op.input, op.weights, op.output),
            Some(room) => self.dequantize_and_multiply(op, room),
            None => self.multiply_by_own_kernel(op),
        }
    }
}
