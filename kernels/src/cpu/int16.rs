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
//! Int8 weights come here too, so that the input keeps 16 bits: a LayerNorm's output has outliers, and at 8 bits it would
//! lose twice as much as the weights do.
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
use super::simd::{Isa, LANES, store_start};
use super::tile::{MAX_ROWS, with_rows};
use crate::packed::{ROUNDER, ScaleAndZero};
use crate::{Code, MatMul, Packing};

/// With fewer rows, converting the weights costs more than it saves.
const LEAST_ROWS: usize = 32;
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

pub(super) fn suits<I: Isa>(op: &MatMul) -> bool {
    let is_faster = I::HAS_FAST_PAIRS && op.input.rows >= LEAST_ROWS;
    op.allows_int16 && op.weights.packing.map_or(is_faster, |packing| packing.code == Code::Int8)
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
    let (depth, width, packing) = (op.input.columns, op.output.columns, op.weights.packing);
    let pairs = depth.div_ceil(2);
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
        let product =
            Product::<I, F> { isa, input: &converted, weights, packing, output, depth, width, format: PhantomData };
        if I::HAS_MANY_REGISTERS { product.run::<3>(pool) } else { product.run::<1>(pool) }
    }
}

/// Rounds a panel of weights into `lines`, the first of which gets the scales.
#[inline(always)]
fn convert(pairs: &[[[f32; LANES]; 2]], lines: &mut [Line]) {
    let mut squares = [0.0; LANES];
    for [low, high] in pairs {
        for lane in 0..LANES {
            squares[lane] += low[lane] * low[lane] + high[lane] * high[lane];
        }
    }
    let (scales, inverses) = (squares.map(scale_for), squares.map(|squares| scale_for(squares).recip()));
    lines[0] = Line(scales.map(f32::to_bits));
    for (Line(words), [low, high]) in lines[1..].iter_mut().zip(pairs) {
        for lane in 0..LANES {
            words[lane] =
                u32::from(code(low[lane], inverses[lane])) | u32::from(code(high[lane], inverses[lane])) << 16;
        }
    }
}

struct Product<'a, I, F> {
    isa: I,
    /// Each row has its scale, and then its codes.
    input: &'a [u32],
    weights: &'a [u16],
    packing: Option<Packing>,
    output: DisjointSlices<'a, f32>,
    depth: usize,
    width: usize,
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Product<'_, I, F> {
    fn run<const PANELS: usize>(&self, pool: &mut Pool) {
        let (panels, words) = (self.width.div_ceil(LANES), 1 + self.depth.div_ceil(2));
        let rows = self.input.len() / words;
        let passes = rows.div_ceil(MAX_ROWS);
        pool.run_in_ranges(panels.div_ceil(PANELS), &|groups| {
            let mut converted = vec![Line([0; LANES]); PANELS * words];
            let mut values = vec![[0.0; LANES]; self.depth.next_multiple_of(2)];
            for first in groups.map(|group| group * PANELS) {
                for (panel, lines) in (first..panels).zip(converted.chunks_exact_mut(words)) {
                    self.isa.enable(
                        #[inline(always)]
                        || {
                            self.widen(panel, &mut values[..self.depth]);
                            convert(values.as_chunks().0, lines);
                        },
                    );
                }
                for (row, end) in (0..passes).map(|pass| (rows * pass / passes, rows * (pass + 1) / passes)) {
                    with_rows!(end - row, self.tile::<PANELS>(row, first, &converted));
                }
            }
        });
    }

    /// Fills `values` with a panel's weights, as `[depth][16]`.
    #[inline(always)]
    fn widen(&self, panel: usize, values: &mut [[f32; LANES]]) {
        let Self { isa, weights, depth, .. } = *self;
        let Some(packing) = self.packing else {
            let weights = &weights[panel * LANES * depth..];
            if weights.len() >= LANES * depth {
                for (values, bits) in values.iter_mut().zip(weights.as_chunks().0) {
                    *values = isa.store::<F>(isa.load::<F>(bits));
                }
            } else {
                // The last rows are not in a panel.
                for (step, values) in values.iter_mut().enumerate() {
                    *values = from_fn(|lane| weights.get(lane * depth + step).map_or(0.0, |bits| F::widen(*bits)));
                }
            }
            return;
        };
        let (group, lines) = (packing.group as usize, bytemuck::cast_slice::<u16, [u32; LANES]>(weights));
        let groups = lines.chunks_exact(packing.group_words() as usize).skip(panel * (depth / group));
        for (values, lines) in values.chunks_exact_mut(group).zip(groups) {
            let (header, byte) = (isa.vector(&lines[0]), isa.splat(0xff));
            let zeros = isa.to_floats(isa.and(header, isa.splat(ScaleAndZero::ZERO_BITS)));
            let scales = isa.and(header, isa.splat(!ScaleAndZero::ZERO_BITS));
            let offsets = isa.multiply_subtract(isa.splat(0), zeros, scales);
            for (values, line) in values.as_chunks_mut::<4>().0.iter_mut().zip(&lines[1..]) {
                for (place, values) in (0..).zip(values) {
                    let codes = isa.to_floats(isa.and(isa.shift_right(isa.vector(line), 8 * place), byte));
                    *values = isa.floats(isa.multiply_add(offsets, codes, scales));
                }
            }
        }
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
                let columns = (first_panel * LANES..self.width).step_by(LANES);
                for (column, (sums, lines)) in columns.zip(sums.iter().zip(panels)) {
                    for (row, (sum, words)) in (first_row..).zip(sums.iter().zip(rows)) {
                        let scales = isa.multiply(isa.vector(&lines[0].0), isa.splat(words[0]));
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
