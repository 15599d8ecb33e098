//! `MatMul` in 16-bit integers, of which x86 multiplies 1.5 to 2 times as many in a cycle as it does floats.
//!
//! ```text
//! output[t][n] = input_scale[t] × weight_scale[n] × Σ input_code × weight_code
//! ```
//!
//! Each row of the input and of the weights is scaled to a Euclidean length of 32,000, and rounded. Every code then fits
//! 16 bits, and by the Cauchy-Schwarz inequality every sum fits 32, at any depth. The error is about 10⁻⁵ of the product
//! of the two lengths, which at the usual depths is what rounding both to f16 would give.
//!
//! Shapes: as in `matmul.rs`. A word holds the codes of two adjacent columns.
//!
//! Tiling: up to 512 rows of the input are converted at a time. A task converts one panel of the weights, or three with
//! AVX-512, and multiplies up to 6 rows at a time by that, with the sums in registers.

use std::array::from_fn;
use std::marker::PhantomData;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::math::sum_of;
use super::pool::Pool;
use super::simd::{Isa, LANES};
use super::tile::{MAX_ROWS, with_rows};
use crate::packed::ROUNDER;

/// With fewer rows, converting the weights costs more than it saves.
pub(super) const LEAST_ROWS: usize = 32;
/// Bounds the memory for the converted input.
const CHUNK_ROWS: usize = 512;
/// Leaves room for what rounding adds.
const LENGTH: f32 = 32_000.0;

/// The same word of each of the 16 rows of a panel.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line([u32; LANES]);

#[inline(always)]
fn scale_for(squares: f32) -> f32 {
    // Unlike `max`, this keeps NaN, which must reach the output.
    (squares.sqrt() + 1e-18) / LENGTH
}

#[inline(always)]
fn code(value: f32, inverse_scale: f32) -> u16 {
    (value * inverse_scale + ROUNDER).to_bits() as u16
}

/// Fills the columns of `output` whose weights are in whole panels.
pub(super) fn multiply<I: Isa, F: Half>(
    isa: I,
    pool: &mut Pool,
    weights: &[u16],
    depth: usize,
    input: &[f32],
    output: &mut [f32],
) {
    let (width, pairs) = (weights.len() / depth, depth.div_ceil(2));
    for (input, output) in input.chunks(CHUNK_ROWS * depth).zip(output.chunks_mut(CHUNK_ROWS * width)) {
        let mut converted = vec![0; input.len() / depth * (1 + pairs)];
        pool.for_each_row(&mut converted, 1 + pairs, &|row, words| {
            isa.enable(
                #[inline(always)]
                || {
                    let values = &input[row * depth..][..depth];
                    let scale = scale_for(sum_of(values, |value| value * value));
                    words[0] = scale.to_bits();
                    let (codes, inverse) = (bytemuck::cast_slice_mut::<u32, u16>(&mut words[1..]), scale.recip());
                    codes.iter_mut().zip(values).for_each(|(own, value)| *own = code(*value, inverse));
                },
            );
        });
        let output = DisjointSlices::new(output);
        let product = Product::<I, F> { isa, input: &converted, weights, output, depth, width, format: PhantomData };
        if I::HAS_MANY_REGISTERS { product.run::<3>(pool) } else { product.run::<1>(pool) }
    }
}

struct Product<'a, I, F> {
    isa: I,
    /// Each row has its scale, and then its codes.
    input: &'a [u32],
    weights: &'a [u16],
    output: DisjointSlices<'a, f32>,
    depth: usize,
    width: usize,
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Product<'_, I, F> {
    fn run<const PANELS: usize>(&self, pool: &mut Pool) {
        let (panels, words) = (self.width / LANES, 1 + self.depth.div_ceil(2));
        let rows = self.input.len() / words;
        let passes = rows.div_ceil(MAX_ROWS);
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            let mut converted = vec![Line([0; LANES]); PANELS * words];
            for first in groups.map(|group| group * PANELS) {
                (first..panels)
                    .zip(converted.chunks_exact_mut(words))
                    .for_each(|(panel, lines)| self.convert(panel, lines));
                for (row, end) in (0..passes).map(|pass| (rows * pass / passes, rows * (pass + 1) / passes)) {
                    with_rows!(end - row, self.tile::<PANELS>(row, first, &converted));
                }
            }
        });
    }

    /// The first line gets the scales.
    fn convert(&self, panel: usize, lines: &mut [Line]) {
        let (isa, steps) =
            (self.isa, self.weights[panel * LANES * self.depth..][..LANES * self.depth].as_chunks::<LANES>().0);
        isa.enable(
            #[inline(always)]
            || {
                let (pairs, last) = steps.as_chunks::<2>();
                let last = last.first().map(|last| [*last, [0; LANES]]);
                let mut squares = [[0.0; LANES]; 2];
                for pair in pairs.iter().chain(&last) {
                    for (squares, bits) in squares.iter_mut().zip(pair) {
                        let values = isa.store::<F>(isa.load::<F>(bits));
                        *squares = from_fn(|lane| squares[lane] + values[lane] * values[lane]);
                    }
                }
                let scales: [f32; LANES] = from_fn(|lane| scale_for(squares[0][lane] + squares[1][lane]));
                let inverses = scales.map(f32::recip);
                lines[0] = Line(scales.map(f32::to_bits));
                for (line, [low, high]) in lines[1..].iter_mut().zip(pairs.iter().chain(&last)) {
                    let (low, high) = (isa.store::<F>(isa.load::<F>(low)), isa.store::<F>(isa.load::<F>(high)));
                    line.0 = from_fn(|lane| {
                        u32::from(code(low[lane], inverses[lane])) | u32::from(code(high[lane], inverses[lane])) << 16
                    });
                }
            },
        );
    }

    /// Panels past the last are multiplied too, and dropped.
    fn tile<const ROWS: usize, const PANELS: usize>(&self, first_row: usize, first_panel: usize, converted: &[Line]) {
        let (isa, words) = (self.isa, converted.len() / PANELS);
        let rows: [&[u32]; ROWS] = from_fn(|row| &self.input[(first_row + row) * words..][..words]);
        let panels: [&[Line]; PANELS] = from_fn(|panel| &converted[panel * words..][..words]);
        isa.enable(
            #[inline(always)]
            || {
                let mut sums = [[isa.splat(0); ROWS]; PANELS];
                for step in 1..words {
                    for (sums, panel) in sums.iter_mut().zip(panels) {
                        // SAFETY: each panel has `words` lines.
                        let line = isa.vector(unsafe { &panel.get_unchecked(step).0 });
                        for (sum, row) in sums.iter_mut().zip(rows) {
                            // SAFETY: each row has `words` words.
                            *sum = isa.add_pair_products(*sum, line, isa.splat(unsafe { *row.get_unchecked(step) }));
                        }
                    }
                }
                for (panel, (sums, lines)) in (first_panel..self.width / LANES).zip(sums.iter().zip(panels)) {
                    for (row, (sum, words)) in (first_row..).zip(sums.iter().zip(rows)) {
                        let scales = isa.multiply(isa.vector(&lines[0].0), isa.splat(words[0]));
                        // SAFETY: these are the columns of this task's own panels.
                        let output = unsafe { self.output.slice(row * self.width + panel * LANES, LANES) };
                        output.copy_from_slice(&isa.floats(isa.multiply(isa.to_floats(*sum), scales)));
                    }
                }
            },
        );
    }
}
