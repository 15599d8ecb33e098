//! The ops that read 16-bit weights: `Pack`, `Embedding` and `MatMul`.
//!
//! ```text
//! Embedding: output[t] = scale × table[tokens[t] - first_token], or zeros for another rank's token
//! MatMul:    output = input · weightsᵀ
//! ```
//!
//! Shapes: `input` is `[rows, depth]` and `output` is `[rows, width]`, both f32. `weights` is `[width, depth]`. `Pack`
//! transposes every 16 of its rows into a panel, `[depth][16]`, so that one load gives the weights of 16 outputs for
//! one input. The last `width % 16` rows stay as they are.
//!
//! Tiling: a task takes a range of panels. It multiplies up to 6 rows of the input by up to 4 panels at a time, over
//! the whole depth, with the sums in registers (`tile.rs`). A task of the embedding takes some tokens.

use std::array::from_fn;
use std::marker::PhantomData;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::pool::Pool;
use super::simd::{Isa, LANES, widened};
use super::tile::{Panels, Tile, passes, with_rows};
use super::{int16, packed};
use crate::packed::unpack_row;
use crate::{Embedding, MatMul, Tensor};

/// How many weights ahead `few_rows` prefetches.
const PREFETCH_DISTANCE: usize = 512;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn pack(self, weights: Tensor) {
        if weights.packing.is_some() {
            return;
        }
        let depth = weights.columns;
        let Self { pool, arena, .. } = self;
        views!(arena; values: u16 = weights);
        let panels = DisjointSlices::new(values);
        pool.run(weights.rows / LANES, &|index| {
            // SAFETY: each task takes its own panel.
            let panel = unsafe { panels.slice(index * LANES * depth, LANES * depth) };
            let rows = panel.to_vec();
            for (step, lanes) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                *lanes = from_fn(|lane| rows[lane * depth + step]);
            }
        });
    }

    pub fn embedding(self, op: Embedding) {
        let (rows, depth) = (op.table.rows, op.table.columns);
        views!(self.arena; tokens: u32 = op.tokens, table: u16 = op.table, output: f32 = op.output);
        let isa = self.isa;
        self.pool.for_each_row(output, depth, &|token, output| {
            let row = tokens[token].wrapping_sub(op.first_token) as usize;
            let values = match op.table.packing {
                _ if row >= rows => vec![0.0; depth],
                Some(packing) => {
                    let mut values = vec![0.0; depth];
                    unpack_row(packing, bytemuck::cast_slice(table), row, &mut values);
                    values
                }
                None if row / LANES < rows / LANES => {
                    let panel = table[row / LANES * LANES * depth..][..LANES * depth].as_chunks::<LANES>().0;
                    widened::<F>(isa, &Vec::from_iter(panel.iter().map(|lanes| lanes[row % LANES])))
                }
                None => widened::<F>(isa, &table[row * depth..][..depth]),
            };
            if !op.accumulates {
                output.fill(0.0);
            }
            output.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * op.scale);
        });
    }

    pub fn matmul(self, op: MatMul) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; input: f32 = op.input, weights: u16 = op.weights, output: f32 = op.output);
        if int16::suits::<I>(&op) {
            return int16::multiply::<I, F>(isa, pool, op, weights, input, output);
        }
        multiply::<I, F>(isa, pool, (op.weights, weights), op.allows_int16, input, output);
    }
}

/// `output = input · weightsᵀ`, where `matrix` gives the shape and the packing of the weights.
pub(super) fn multiply<I: Isa, F: Half>(
    isa: I,
    pool: &mut Pool,
    (matrix, weights): (Tensor, &[u16]),
    allows_int16: bool,
    input: &[f32],
    output: &mut [f32],
) {
    let (width, depth) = (matrix.rows, matrix.columns);
    if let Some(packing) = matrix.packing {
        let weights = (packing, bytemuck::cast_slice(weights), width);
        return packed::multiply(isa, pool, weights, allows_int16, input, output);
    }
    let (output, format) = (DisjointSlices::new(output), PhantomData::<F>);
    let product = Product { isa, input, weights, output, depth, width, format };
    // With few rows, several panels are taken at once, so that there are enough independent sums to hide the FMA's
    // latency.
    match input.len() / depth {
        1 => product.few_rows::<1, 4>(pool),
        2 => product.few_rows::<2, 2>(pool),
        3 => product.few_rows::<3, 2>(pool),
        rows if I::HAS_MANY_REGISTERS => product.many_rows::<3>(pool, rows),
        rows => product.many_rows::<1>(pool, rows),
    }
    product.leftover_columns();
}

struct Product<'a, I, F> {
    isa: I,
    input: &'a [f32],
    weights: &'a [u16],
    output: DisjointSlices<'a, f32>,
    depth: usize,
    width: usize,
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Product<'_, I, F> {
    /// For decoding, which is bound by memory bandwidth: one pass over the weights.
    fn few_rows<const ROWS: usize, const PANELS: usize>(&self, pool: &mut Pool) {
        let (panels, ahead) = (self.width / LANES, (PREFETCH_DISTANCE, LANES));
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            for first in groups.map(|group| group * PANELS) {
                if first + PANELS <= panels {
                    self.tile::<ROWS, PANELS>(0, first, ahead);
                } else {
                    (first..panels).for_each(|panel| self.tile::<ROWS, 1>(0, panel, ahead));
                }
            }
        });
    }

    /// For prefill: every tile of rows passes over the same panels while those are in the CPU's cache. Each pass also
    /// prefetches a part of the next panels.
    fn many_rows<const PANELS: usize>(&self, pool: &mut Pool, rows: usize) {
        let (panels, passes) = (self.width / LANES, passes(rows));
        let prefetch_step = LANES.div_ceil(passes.len());
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            for (panel, pass) in groups.flat_map(|group| (0..passes.len()).map(move |pass| (group * PANELS, pass))) {
                let (first, end) = passes[pass];
                let ahead = ((LANES * PANELS + LANES * pass / passes.len()) * self.depth, prefetch_step);
                if panel + PANELS <= panels {
                    with_rows!(end - first, self.tile::<PANELS>(first, panel, ahead));
                } else {
                    (panel..panels).for_each(|panel| with_rows!(end - first, self.tile::<1>(first, panel, ahead)));
                }
            }
        });
    }

    fn tile<const ROWS: usize, const PANELS: usize>(&self, row: usize, panel: usize, ahead: (usize, usize)) {
        let Self { isa, input, weights, depth, width, .. } = *self;
        let rows = from_fn(|index| &input[(row + index) * depth..]);
        let panels =
            Panels { starts: from_fn(|index| &weights[(panel + index) * LANES * depth..]), stride: LANES, ahead };
        isa.enable(
            #[inline(always)]
            || {
                let mut tile = Tile::<I, ROWS, PANELS>::new(isa);
                tile.accumulate::<F>(rows, panels, depth);
                for index in 0..ROWS {
                    // SAFETY: these are the columns of this task's own panels.
                    let output = unsafe { self.output.slice((row + index) * width + panel * LANES, PANELS * LANES) };
                    for (part, lanes) in output.as_chunks_mut().0.iter_mut().enumerate() {
                        *lanes = tile.get::<F>(index, part);
                    }
                }
            },
        );
    }

    /// The last `width % 16` columns of the output, whose weights are not in a panel.
    fn leftover_columns(self) {
        for column in self.width / LANES * LANES..self.width {
            let weights = &self.weights[column * self.depth..][..self.depth];
            for (row, input) in self.input.chunks_exact(self.depth).enumerate() {
                // SAFETY: this takes `self` by value, so no task is running.
                let output = unsafe { self.output.slice(row * self.width + column, 1) };
                output[0] = input.iter().zip(weights).map(|(value, bits)| value * F::widen(*bits)).sum();
            }
        }
    }
}
