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
//! Tiling: a task takes groups of 1, 2 or 4 panels, and cuts their depth into blocks. Tiles of up to 6 rows
//! pass over a block, with the sums in registers (`tile.rs`), and each prefetches a part of the next block. So memory
//! is read at an even pace while the arithmetic runs. Every sum adds its terms in order, so a row's result does not
//! depend on the other rows. A task of the embedding takes some tokens.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::pool::Pool;
use super::simd::{Isa, LANES, widened};
use super::tile::{MAX_ROWS, Panels, Tile, passes, with_rows};
use super::{int16, packed, scratch};
use crate::packed::unpack_row;
use crate::{Embedding, MatMul, Tensor};

/// The weights are read once for this many rows, whose input stays in the CPU's caches meanwhile.
const CHUNK_ROWS: usize = 256;
/// The steps of a block, summed over its panels. That is 32 KiB.
const BLOCK_STEPS: usize = 1024;
/// How many weights ahead a single pass prefetches.
const PREFETCH_DISTANCE: usize = 2048;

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
    for (input, output) in input.chunks(CHUNK_ROWS * depth).zip(output.chunks_mut(CHUNK_ROWS * width)) {
        let (output, format) = (DisjointSlices::new(output), PhantomData::<F>);
        let product = Product { isa, input, weights, output, depth, width, format };
        match (input.len() / depth, I::HAS_MANY_REGISTERS) {
            // One tile of rows waits for memory, which a thread reads faster in two streams than in one.
            (..=MAX_ROWS, true) | (..=2, false) => product.run::<2>(pool),
            // The panels share each input load.
            (_, true) => product.run::<4>(pool),
            (_, false) => product.run::<1>(pool),
        }
        product.leftover_columns();
    }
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
    fn run<const PANELS: usize>(&self, pool: &mut Pool) {
        let (panels, rows) = (self.width / LANES, self.input.len() / self.depth);
        let passes = passes(rows);
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            scratch::with(&scratch::SUMS, rows * PANELS, |sums| {
                for group in groups {
                    if group < panels / PANELS {
                        self.group::<PANELS>(group, &passes, sums);
                    } else {
                        (group * PANELS..panels).for_each(|panel| self.group::<1>(panel, &passes, sums));
                    }
                }
            });
        });
    }

    /// Multiplies every row by a group's panels, a block of the depth at a time.
    fn group<const PANELS: usize>(&self, group: usize, passes: &[(usize, usize)], sums: &mut [I::Lanes]) {
        let (depth, sums) = (self.depth, sums.as_chunks_mut::<PANELS>().0);
        let block = depth.div_ceil(depth.div_ceil(BLOCK_STEPS / PANELS)).next_multiple_of(2);
        let (part, prefetch_step) = (LANES * block / passes.len(), LANES.div_ceil(passes.len()));
        for steps in (0..depth).step_by(block).map(|start| start..depth.min(start + block)) {
            // After a panel's last block comes the first of the same panel of the next group.
            let next_block = LANES * (steps.len() + if steps.end == depth { (PANELS - 1) * depth } else { 0 });
            let first_ahead = if passes.len() == 1 { PREFETCH_DISTANCE } else { next_block };
            for (pass, &(row, end)) in passes.iter().enumerate() {
                let ahead = (first_ahead + pass * part, prefetch_step);
                with_rows!(end - row, self.tile::<PANELS>(row, group, steps.clone(), ahead, &mut sums[row..]));
            }
        }
    }

    /// `sums` holds the rows' sums between blocks.
    fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        group: usize,
        steps: Range<usize>,
        ahead: (usize, usize),
        sums: &mut [[I::Lanes; PANELS]],
    ) {
        let Self { isa, input, weights, depth, width, .. } = *self;
        // A pair is half the matrix apart, so that each continues its own sequential stream of reads.
        let column = move |index: usize| match PANELS {
            2 => (group + index * (width / LANES / 2)) * LANES,
            _ => (group * PANELS + index) * LANES,
        };
        let rows = from_fn(|index| &input[(row + index) * depth + steps.start..]);
        let starts = from_fn(|index| &weights[column(index) * depth + steps.start * LANES..]);
        let sums = sums.first_chunk_mut().expect("there are sums for every row");
        isa.enable(
            #[inline(always)]
            || {
                let mut tile = Tile::<I, ROWS, PANELS>::new(isa);
                if steps.start > 0 {
                    tile.sums = *sums;
                }
                if steps.end == depth {
                    for part in 0..PANELS {
                        self.output.prefetch(isa, row * width + column(part), ROWS, width);
                    }
                }
                tile.accumulate::<F>(rows, Panels { starts, stride: LANES, ahead }, steps.len());
                if steps.end < depth {
                    *sums = tile.sums;
                    return;
                }
                for index in 0..ROWS {
                    for part in 0..PANELS {
                        // SAFETY: these are the columns of this task's own panel.
                        let output = unsafe { self.output.slice((row + index) * width + column(part), LANES) };
                        output.copy_from_slice(&tile.get::<F>(index, part));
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
