//! `MatMul` in 16-bit integers, of which x86 multiplies 1.5 to 2 times as many in a cycle as it does floats.
//!
//! ```text
//! output[t][n] = input_scale[t] × weight_scale[n] × Σ input_code × weight_code
//! ```
//!
//! Each row of the input and of the weights is scaled to a Euclidean length of 32,000, and rounded. Every code then fits
//! 16 bits, and by the Cauchy-Schwarz inequality every sum fits 32, at any depth. The error is about 10⁻⁵ of the product
//! of the two lengths. At a depth of 1,000 that is what rounding both to f16 would give, and at 16,000 still less than bf16.
//!
//! Shapes: as in `matmul.rs`. A word holds the codes of two adjacent columns.
//!
//! Tiling: up to 1024 rows of the input are converted at a time. A task converts some panels of the weights, and passes
//! over the input. It multiplies up to 6 rows at a time by one panel, or by three with AVX-512, with the sums in registers.

use std::array::from_fn;
use std::borrow::Cow;
use std::hint::black_box;
use std::marker::PhantomData;

use bytemuck::cast;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::math::sum_of;
use super::pool::Pool;
use super::scratch;
use super::simd::{Isa, LANES, store_start};
use super::tile::{passes, with_rows};
use crate::MatMul;
use crate::packed::ROUNDER;

/// With fewer rows, converting the weights costs more than it saves.
const LEAST_ROWS: usize = 32;
/// Bounds the memory for the converted input.
const CHUNK_ROWS: usize = 1024;
/// A task converts this much of the weights at a time, which stays in the L2 cache.
const CONVERTED_BYTES: usize = 192 << 10;
/// Beyond this depth, three converted panels would overflow that cache, and each thread would keep megabytes.
const MOST_DEPTH_OF_THREE: usize = 8192;
/// Leaves room for what rounding adds.
const LENGTH: f32 = 32_000.0;

/// The same word of each of the 16 rows of a panel.
type Line = [u32; LANES];

#[inline(always)]
fn scale_for(squares: f32) -> f32 {
    // Unlike `max`, this keeps NaN, which must reach the output.
    (squares.sqrt() + 1e-18) / LENGTH
}

#[inline(always)]
fn load<I: Isa, F: Half>(isa: I, bits: &[u16; LANES]) -> I::Vector {
    isa.vector(&cast(isa.store::<F>(isa.load::<F>(bits))))
}

pub(super) fn suits<I: Isa>(op: &MatMul) -> bool {
    op.allows_int16 && op.weights.packing.is_none() && I::HAS_FAST_PAIRS && op.input.rows >= LEAST_ROWS
}

/// `op` must [suit](suits). The slices are its tensors.
pub(super) fn multiply<I: Isa, F: Half>(
    isa: I,
    pool: &mut Pool,
    op: MatMul,
    weights: &[u16],
    input: &[f32],
    output: &mut [f32],
) {
    let (depth, width) = (op.input.columns, op.output.columns);
    let pairs = depth.div_ceil(2);
    for (input, output) in input.chunks(CHUNK_ROWS * depth).zip(output.chunks_mut(CHUNK_ROWS * width)) {
        scratch::with(&scratch::INPUT, input.len() / depth * (1 + pairs), |converted| {
            pool.for_each_row(converted, 1 + pairs, &|row, words| {
                convert_row(isa, &input[row * depth..][..depth], words)
            });
            let output = DisjointSlices::new(output);
            let product = Product::<I, F> { isa, input: converted, weights, output, depth, width, format: PhantomData };
            if I::HAS_MANY_REGISTERS && depth <= MOST_DEPTH_OF_THREE {
                product.run::<3>(pool)
            } else {
                product.run::<1>(pool)
            }
        });
    }
}

/// At an odd depth the last code is stale, which is harmless because its weight is zero.
fn convert_row(isa: impl Isa, values: &[f32], words: &mut [u32]) {
    isa.enable(
        #[inline(always)]
        || {
            let scale = scale_for(sum_of(values, |value| value * value));
            words[0] = scale.to_bits();
            let (codes, inverse) = (bytemuck::cast_slice_mut::<u32, u16>(&mut words[1..]), scale.recip());
            codes.iter_mut().zip(values).for_each(|(own, value)| *own = (value * inverse + ROUNDER).to_bits() as u16);
        },
    );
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
        let (panels, words) = (self.width.div_ceil(LANES), 1 + self.depth.div_ceil(2));
        let rows = self.input.len() / words;
        let passes = passes(rows);
        let at_a_time = (CONVERTED_BYTES / size_of::<Line>() / words).max(1).next_multiple_of(PANELS);
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            let own = groups.start * PANELS..panels.min(groups.end * PANELS);
            scratch::with(&scratch::WEIGHTS, at_a_time * words, |converted| {
                for first in own.clone().step_by(at_a_time) {
                    let some = first..own.end.min(first + at_a_time);
                    some.clone()
                        .zip(converted.chunks_exact_mut(words))
                        .for_each(|(panel, lines)| self.convert(panel, lines));
                    for &(row, end) in &passes {
                        for (panel, lines) in some.clone().step_by(PANELS).zip(converted.chunks_exact(PANELS * words)) {
                            with_rows!(end - row, self.tile::<PANELS>(row, panel, lines));
                        }
                    }
                }
            });
        });
    }

    /// `[depth][16]`, with zeros for any rows past the last, and for a step that makes the depth even.
    fn panel(&self, panel: usize) -> Cow<'_, [[u16; LANES]]> {
        let (depth, weights) = (self.depth, &self.weights[panel * LANES * self.depth..]);
        let mut steps: Cow<_> = match weights.get(..LANES * depth) {
            Some(packed) => packed.as_chunks().0.into(),
            None => (0..depth).map(|step| from_fn(|lane| *weights.get(lane * depth + step).unwrap_or(&0))).collect(),
        };
        if !depth.is_multiple_of(2) {
            steps.to_mut().push([0; LANES]);
        }
        steps
    }

    /// Rounds a panel into `lines`, the first of which gets the scales.
    fn convert(&self, panel: usize, lines: &mut [Line]) {
        let (isa, steps) = (self.isa, self.panel(panel));
        isa.enable(
            #[inline(always)]
            || {
                let (pairs, mut squares) = (steps.as_chunks::<2>().0, [isa.splat(0); 2]);
                for pair in pairs {
                    for (squares, bits) in squares.iter_mut().zip(pair) {
                        let values = load::<I, F>(isa, bits);
                        *squares = isa.multiply_add(*squares, values, values);
                    }
                }
                let (even, odd) = (isa.floats(squares[0]), isa.floats(squares[1]));
                let scales: [f32; LANES] = from_fn(|lane| scale_for(even[lane] + odd[lane]));
                lines[0] = cast(scales);
                let (inverses, rounder) = (isa.vector(&cast(scales.map(f32::recip))), isa.splat(ROUNDER.to_bits()));
                for (line, [low, high]) in lines[1..].iter_mut().zip(pairs) {
                    let low = isa.multiply_add(rounder, load::<I, F>(isa, low), inverses);
                    let high = isa.multiply_add(rounder, load::<I, F>(isa, high), inverses);
                    *line = cast(isa.floats(isa.add(isa.and(low, isa.splat(0xffff)), isa.shift_left(high, 16))));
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
                for panel in first_panel..first_panel + PANELS {
                    self.output.prefetch(isa, first_row * self.width + panel * LANES, ROWS, self.width);
                }
                let mut sums = [[isa.splat(0); ROWS]; PANELS];
                for step in 1..words {
                    for (sums, panel) in sums.iter_mut().zip(panels) {
                        // SAFETY: each panel has `words` lines.
                        let line = isa.vector(unsafe { panel.get_unchecked(step) });
                        for (sum, row) in sums.iter_mut().zip(rows) {
                            // SAFETY: each row has `words` words.
                            *sum = isa.add_pair_products(*sum, line, isa.splat(unsafe { *row.get_unchecked(step) }));
                        }
                    }
                }
                // Otherwise the calls below make the compiler keep the sums in memory throughout the loop.
                let sums = black_box(sums);
                let columns = (first_panel * LANES..self.width).step_by(LANES);
                for (column, (sums, lines)) in columns.zip(sums.iter().zip(panels)) {
                    for (row, (sum, words)) in (first_row..).zip(sums.iter().zip(rows)) {
                        let scales = isa.multiply(isa.vector(&lines[0]), isa.splat(words[0]));
                        // SAFETY: these are the columns of this task's own panels.
                        let output =
                            unsafe { self.output.slice(row * self.width + column, LANES.min(self.width - column)) };
                        store_start(isa.floats(isa.multiply(isa.to_floats(*sum), scales)), output);
                    }
                }
            },
        );
    }
}
