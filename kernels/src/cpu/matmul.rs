//! Weights, and the ops that read them.
//!
//! Packing transposes each run of 16 rows into a panel, so that one load gives 16 outputs' weights
//! for one input. Rows left over at the end stay as they are.

use std::array::from_fn;
use std::ops::Range;

use super::pool::Parts;
use super::simd::{Format, Isa, LANES};
use super::tile::{MAX_ROWS, Panels, Tile, with_rows};
use super::{Kernels, views};
use crate::{Embed, MatMul, Tensor};

/// A task's panels stay in the L2 cache while all the input rows pass over them.
const PANELS_PER_TASK: usize = 4;

impl<I: Isa, F: Format> Kernels<'_, I, F> {
    pub fn pack(self, weights: Tensor) {
        let depth = weights.columns;
        let Self { pool, arena, .. } = self;
        views!(arena; values: u16 = weights);
        let panels = Parts::new(values);
        pool.run(weights.rows / LANES, &|index| {
            // SAFETY: each task takes its own panel.
            let panel = unsafe { panels.part(index * LANES * depth, LANES * depth) };
            let rows = panel.to_vec();
            for (step, lanes) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                *lanes = from_fn(|lane| rows[lane * depth + step]);
            }
        });
    }

    pub fn embed(self, op: Embed) {
        let (rows, depth) = (op.table.rows, op.table.columns);
        views!(self.arena; tokens: u32 = op.tokens, table: u16 = op.table, output: f32 = op.output);
        for (token, output) in tokens.iter().zip(output.chunks_exact_mut(depth)) {
            let row = token.wrapping_sub(op.first_token) as usize;
            if row >= rows {
                output.fill(0.0);
                continue;
            }
            let is_packed = row / LANES < rows / LANES;
            let (start, stride) =
                if is_packed { (row / LANES * LANES * depth + row % LANES, LANES) } else { (row * depth, 1) };
            output.iter_mut().zip(table[start..].iter().step_by(stride)).for_each(|(out, bits)| *out = F::widen(*bits));
        }
    }

    pub fn matmul(self, op: MatMul) {
        let Self { isa, pool, arena, format } = self;
        views!(arena; input: f32 = op.input, weights: u16 = op.weights, output: f32 = op.output);
        let (depth, width) = (op.input.columns, op.output.columns);
        let product = Product { isa, input, weights, output: Parts::new(output), depth, width, format };
        let panels = width / LANES;
        pool.run(panels.div_ceil(PANELS_PER_TASK), &|task| {
            let own = task * PANELS_PER_TASK..panels.min((task + 1) * PANELS_PER_TASK);
            for row in (0..op.input.rows).step_by(MAX_ROWS) {
                with_rows!(op.input.rows - row, product.rows(row, own.clone()));
            }
        });
        product.leftover_columns();
    }
}

struct Product<'a, I, F> {
    isa: I,
    input: &'a [f32],
    weights: &'a [u16],
    output: Parts<'a, f32>,
    depth: usize,
    width: usize,
    format: std::marker::PhantomData<F>,
}

impl<I: Isa, F: Format> Product<'_, I, F> {
    fn rows<const ROWS: usize>(&self, row: usize, panels: Range<usize>) {
        // Few rows take more panels at once, to have enough sums in flight to hide the FMA's latency.
        match (ROWS, panels.len()) {
            (1, 4) => self.tile::<1, 4>(row, panels.start),
            (2, 4) => panels.step_by(2).for_each(|panel| self.tile::<2, 2>(row, panel)),
            _ => panels.for_each(|panel| self.tile::<ROWS, 1>(row, panel)),
        }
    }

    fn tile<const ROWS: usize, const PANELS: usize>(&self, row: usize, panel: usize) {
        let Self { isa, input, weights, depth, width, .. } = *self;
        let rows = from_fn(|index| &input[(row + index) * depth..]);
        let panels = Panels { starts: from_fn(|index| &weights[(panel + index) * LANES * depth..]), stride: LANES };
        isa.enable(
            #[inline(always)]
            || {
                let mut tile = Tile::<I, ROWS, PANELS>::new(isa);
                tile.accumulate::<F>(rows, panels, depth);
                for index in 0..ROWS {
                    // SAFETY: these are the columns of this task's own panels.
                    let output = unsafe { self.output.part((row + index) * width + panel * LANES, PANELS * LANES) };
                    for (part, lanes) in output.as_chunks_mut().0.iter_mut().enumerate() {
                        *lanes = tile.get::<F>(index, part);
                    }
                }
            },
        );
    }

    fn leftover_columns(self) {
        for column in self.width / LANES * LANES..self.width {
            let weights = &self.weights[column * self.depth..][..self.depth];
            for (row, input) in self.input.chunks_exact(self.depth).enumerate() {
                // SAFETY: this takes `self` by value, so no task is running.
                let output = unsafe { self.output.part(row * self.width + column, 1) };
                output[0] = input.iter().zip(weights).map(|(value, bits)| value * F::widen(*bits)).sum();
            }
        }
    }
}
