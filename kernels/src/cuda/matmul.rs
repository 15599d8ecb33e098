//! Small matrix products: our kernel or cuBLAS, whichever is faster on this GPU.

use std::time::{Duration, Instant};

use super::Cuda;
use super::launch::{WARP, launch};
use super::module::Grid;
use crate::{MatMul, Op, Result};

pub(super) const MATMUL_ROWS: usize = 32;
pub(super) const MATMUL_WARPS: usize = 8;
const MAX_TOKENS: usize = 16;
const TIMINGS: usize = 3;

/// What multiplies batches of up to 16 tokens. Larger ones always go to cuBLAS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
pub(super) type Shape = (usize, usize, usize);

fn shape(op: MatMul) -> Shape {
    (op.input.rows.next_power_of_two(), op.weights.rows, op.weights.columns)
}

/// Our kernel loads 16 bytes at a time.
fn suits_own_kernel(op: MatMul) -> bool {
    op.input.rows <= MAX_TOKENS
        && op.input.columns.is_multiple_of(8)
        && op.input.is_aligned()
        && op.weights.is_aligned()
}

impl Cuda {
    pub fn choose_small_products(&mut self, choice: SmallProducts) {
        self.small_products = choice;
    }

    /// Times `products` both ways, and keeps the faster for their shape. None if there is no choice to make.
    ///
    /// They share a shape, and should have different weights, so that the L2 cache helps no more than in a step.
    pub fn tune(&mut self, products: &[MatMul]) -> Result<Option<Timing>> {
        let Some(&first) =
            products.first().filter(|op| self.small_products == SmallProducts::Fastest && suits_own_kernel(**op))
        else {
            return Ok(None);
        };
        let timing = Timing {
            own: self.time(products, SmallProducts::Own)?,
            cublas: self.time(products, SmallProducts::Cublas)?,
        };
        self.own_is_faster.insert(shape(first), timing.own < timing.cublas);
        Ok(Some(timing))
    }

    /// As a graph, since that is how decoding runs them: cuBLAS's time on the host must not count.
    fn time(&mut self, products: &[MatMul], by: SmallProducts) -> Result<Duration> {
        self.small_products = by;
        let recording = self.record(|device| products.iter().try_for_each(|op| device.run(Op::MatMul(*op))));
        self.small_products = SmallProducts::Fastest;
        let (recording, mut best) = (recording?, Duration::MAX);
        for _ in 0..TIMINGS {
            self.context.synchronize()?;
            let start = Instant::now();
            self.play(&recording)?;
            self.context.synchronize()?;
            best = best.min(start.elapsed());
        }
        Ok(best / products.len() as u32)
    }

    pub(super) fn multiply(&self, op: MatMul) -> Result<()> {
        let prefers_own = match self.small_products {
            SmallProducts::Fastest => self.own_is_faster.get(&shape(op)) == Some(&true),
            pinned => pinned == SmallProducts::Own,
        };
        if !(prefers_own && suits_own_kernel(op)) {
            return self.blas.multiply(&self.arena, op);
        }
        let MatMul { input, weights, output } = op;
        let kernel = if input.rows <= 8 { c"matmul_8" } else { c"matmul_16" };
        let grid = Grid::new(weights.rows.div_ceil(MATMUL_ROWS), 1, MATMUL_WARPS * WARP);
        let [from, by, to] = [input, weights, output].map(|tensor| self.arena.address(tensor));
        // SAFETY: the list follows the signature of both kernels.
        unsafe {
            launch!(self, kernel, grid; from, by, input.rows as u32, weights.rows as u32, weights.columns as u32, to)
        }
    }
}
