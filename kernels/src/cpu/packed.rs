//! `MatMul` with quantised weights.
//!
//! For integer weights the input is quantised to int8 too, with a scale for each group, so the inner loop is on
//! integers:
//!
//! ```text
//! output[t][n] = the sum over groups of
//!                input_scale × weight_scale × (Σ input_code × weight_code - zero × Σ input_code)
//! ```
//!
//! Int8 weights get a 16-bit input in an encoder, where LayerNorm leaves outliers, and without VNNI, where it is as fast.
//!
//! FP8 weights are converted to f32 in registers, and the input stays f32.
//!
//! Shapes: `input` is `[rows, depth]` and `output` is `[rows, width]`, both f32. The weights are `[width, depth]`, laid
//! out as [`Packing`] describes.
//!
//! Tiling: up to 256 rows of the input are quantised at a time. A task then takes a range of 16-row panels of the
//! weights. It multiplies up to 6 rows of the input by one panel at a time, or by two with AVX-512, with the sums in
//! registers.

use std::array::from_fn;
use std::marker::PhantomData;

use shardwright_ops::{Code, Packing};

use super::disjoint::DisjointSlices;
use super::math::{max_of, sum_of};
use super::pool::Pool;
use super::scratch;
use super::simd::{Isa, LANES, QuantOps, store_start};
use super::tile::{passes, with_rows};
use crate::PANEL;
use crate::fp8;
use crate::packed::{NIBBLE_COLUMNS, ROUNDER, ScaleAndZero};

const _: () = assert!(PANEL == LANES);
/// The input is quantised this many rows at a time, which bounds the memory for the copy.
const CHUNK_ROWS: usize = 256;
/// How many lines of weights ahead a single pass prefetches.
const PREFETCH_LINES: usize = 32;
/// A prepared group of the input starts with its scale and the sum of its codes.
const HEADER: usize = 2;

/// The same word of each of the 16 rows of a panel.
type Line = [u32; LANES];

/// `output = input · weightsᵀ`, for weights of `width` rows.
pub(super) fn multiply<I: Isa>(
    isa: I,
    pool: &mut Pool,
    (packing, weights, width): (Packing, &[Line], usize),
    allows_int16: bool,
    input: &[f32],
    output: &mut [f32],
) {
    let depth = input.len() / (output.len() / width);
    for (input, output) in input.chunks(CHUNK_ROWS * depth).zip(output.chunks_mut(CHUNK_ROWS * width)) {
        let (group, output) = (packing.group as usize, DisjointSlices::new(output));
        let product = Product { isa, weights, output, width, group, groups: depth / group };
        match packing.code {
            Code::Int4 => product.run::<Int4>(pool, input),
            Code::Int8 if allows_int16 || !I::HAS_VNNI => product.run::<Int8ByInt16>(pool, input),
            Code::Int8 => product.run::<Int8>(pool, input),
            Code::Fp8 => product.run::<Fp8>(pool, input),
        }
    }
}

/// The steps of the product that depend on the format of the weights.
trait QuantFormat: Sync {
    /// How many weights a word holds, and how many words of prepared input they are multiplied by.
    const COLUMNS: usize;
    const INPUT_WORDS: usize;

    /// Converts one group of the input into `words`, and returns its header.
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER];
    /// Adds a line's products with each row of the input, whose words `input(row, index)` gives.
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS];
    /// Converts a group's integer sums to floats, and subtracts `zero point × the input's sum`.
    #[inline(always)]
    fn finish<I: QuantOps>(isa: I, sums: I::Vector, zeros: I::Vector, input_sum: I::Vector) -> I::Vector {
        isa.multiply_subtract(isa.to_floats(sums), isa.to_floats(zeros), input_sum)
    }
}

struct Int4;
struct Int8;
struct Int8ByInt16;
struct Fp8;

impl QuantFormat for Int4 {
    const COLUMNS: usize = 8;
    const INPUT_WORDS: usize = 2;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        let header = Int8::prepare(values, words);
        // Reorders the bytes: first the four that multiply the low nibbles of a word of weights, then those for the
        // high ones.
        for bytes in bytemuck::cast_slice_mut::<_, [u8; 8]>(words) {
            *bytes = from_fn(|index| bytes[NIBBLE_COLUMNS[index % 4 * 2 + index / 4]]);
        }
        header
    }

    #[inline(always)]
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        mut sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS] {
        let mask = isa.splat(0x0f0f_0f0f);
        let nibbles = [isa.and(line, mask), isa.and(isa.shift_right(line, 4), mask)];
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = isa.add_nibble_products(*sum, nibbles, [input(row, 0), input(row, 1)]);
        }
        sums
    }
}

impl QuantFormat for Int8 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 1;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        let scale = max_of(values, f32::abs).max(1e-30) / 127.0;
        let inverse = scale.recip();
        for (byte, value) in bytemuck::cast_slice_mut::<_, u8>(words).iter_mut().zip(values) {
            *byte = (value * inverse + ROUNDER).to_bits() as u8;
        }
        // Summed as floats, so that a NaN reaches the output.
        [scale, sum_of(values, |value| value * inverse + ROUNDER - ROUNDER)]
    }

    #[inline(always)]
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        mut sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS] {
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = isa.add_byte_products(*sum, line, input(row, 0));
        }
        sums
    }
}

impl QuantFormat for Int8ByInt16 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 2;

    /// Of each four columns, the first word has the even two and the second the odd two.
    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        // The sum of a group of 128 still fits 32 bits.
        let scale = max_of(values, f32::abs).max(1e-30) / (127.0 * 256.0);
        let inverse = scale.recip();
        for (code, value) in bytemuck::cast_slice_mut::<_, u16>(words).iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as u16;
        }
        // Swaps the middle two of each four codes, in a form that is vectorised well.
        for codes in bytemuck::cast_slice_mut::<_, u64>(words) {
            let difference = (*codes ^ *codes >> 16) & 0xffff_0000;
            *codes ^= difference | difference << 16;
        }
        [scale, sum_of(values, |value| value * inverse + ROUNDER - ROUNDER)]
    }

    #[inline(always)]
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        mut sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS] {
        for (word, weights) in [isa.low_bytes(line), isa.high_bytes(line)].into_iter().enumerate() {
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = isa.add_pair_products(*sum, weights, input(row, word));
            }
        }
        sums
    }
}

impl QuantFormat for Fp8 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 4;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        words.copy_from_slice(bytemuck::cast_slice(values));
        [1.0, 0.0]
    }

    #[inline(always)]
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        mut sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS] {
        for byte in 0..4 {
            let weights = widen_top_byte(isa, isa.shift_left(line, 24 - 8 * byte as u32));
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum = isa.multiply_add(*sum, weights, input(row, byte));
            }
        }
        sums
    }

    #[inline(always)]
    fn finish<I: QuantOps>(_: I, sums: I::Vector, _: I::Vector, _: I::Vector) -> I::Vector {
        sums
    }
}

/// Does [`fp8::widen`] on the top byte of each lane, but avoids subnormal f32s, which are slow.
#[inline(always)]
fn widen_top_byte<I: QuantOps>(isa: I, words: I::Vector) -> I::Vector {
    let magnitude = isa.and(isa.shift_right(words, 24 - fp8::SHIFT), isa.splat(0x7f << fp8::SHIFT));
    let if_normal = isa.add(magnitude, isa.splat(120 << 23));
    // This is the smaller of the two exactly when the exponent is zero.
    let if_subnormal = isa.multiply_add(isa.splat((-1f32 / 64.0).to_bits()), if_normal, isa.splat(2f32.to_bits()));
    isa.add(isa.min(if_normal, if_subnormal), isa.and(words, isa.splat(1 << 31)))
}

struct Product<'a, I> {
    isa: I,
    weights: &'a [Line],
    output: DisjointSlices<'a, f32>,
    width: usize,
    group: usize,
    /// The groups in a row.
    groups: usize,
}

impl<I: Isa> Product<'_, I> {
    fn run<C: QuantFormat>(self, pool: &mut Pool, input: &[f32]) {
        let (depth, lines) = (self.groups * self.group, self.group / C::COLUMNS);
        let (rows, group_words) = (input.len() / depth, HEADER + lines * C::INPUT_WORDS);
        scratch::with(&scratch::INPUT, rows * self.groups * group_words, |prepared| {
            let parts = DisjointSlices::new(prepared);
            pool.run_in_chunks(rows, 8, &|row| {
                // SAFETY: each row is taken once.
                let words = unsafe { parts.slice(row * self.groups * group_words, self.groups * group_words) };
                self.isa.enable(
                    #[inline(always)]
                    || {
                        let groups = input[row * depth..].chunks_exact(self.group);
                        for (words, values) in words.chunks_exact_mut(group_words).zip(groups) {
                            let (header, words) = words.split_at_mut(HEADER);
                            header.copy_from_slice(&C::prepare(values, words).map(f32::to_bits));
                        }
                    },
                );
            });
            Tiles::<I, C> { product: self, input: prepared, lines, format: PhantomData }.run(pool, rows);
        });
    }
}

struct Tiles<'a, I, C> {
    product: Product<'a, I>,
    input: &'a [u32],
    /// The lines that hold one group's codes.
    lines: usize,
    format: PhantomData<C>,
}

impl<I: Isa, C: QuantFormat> Tiles<'_, I, C> {
    /// Every tile of rows passes over the same panels while those are in the CPU's cache. Two panels share each input
    /// load.
    fn run(&self, pool: &mut Pool, rows: usize) {
        let (panels, passes) = (self.product.width.div_ceil(PANEL), passes(rows));
        // A single pass prefetches just ahead of its reads. Several passes each prefetch a part of the next panel.
        let panel_lines = self.product.groups * (1 + self.lines);
        let first_ahead = if passes.len() == 1 { PREFETCH_LINES } else { panel_lines };
        let (part, step) = (panel_lines / passes.len(), size_of::<Line>().div_ceil(passes.len()));
        let paired = if I::HAS_MANY_REGISTERS { 2 } else { 1 };
        pool.run_in_ranges(panels.div_ceil(paired), &|range| {
            // The two panels are half the matrix apart, so that each continues its own sequential stream of reads.
            for (first, second) in range.map(|first| (first, first + panels.div_ceil(paired))) {
                for (pass, &(row, end)) in passes.iter().enumerate() {
                    let ahead = (first_ahead + pass * part, step);
                    if I::HAS_MANY_REGISTERS && second < panels {
                        with_rows!(end - row, self.tile::<2>(row, [first, second], ahead));
                    } else {
                        with_rows!(end - row, self.tile::<1>(row, [first], ahead));
                    }
                }
            }
        });
    }

    fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        panels: [usize; PANELS],
        (ahead, prefetch_step): (usize, usize),
    ) {
        let Product { isa, weights, width, groups, .. } = self.product;
        let (panel_lines, group_words) = (groups * (1 + self.lines), HEADER + self.lines * C::INPUT_WORDS);
        let row_words = groups * group_words;
        let weights = panels.map(|panel| weights[panel * panel_lines..][..panel_lines].as_ptr());
        let input = self.input[first_row * row_words..][..ROWS * row_words].as_ptr();
        isa.enable(
            #[inline(always)]
            || {
                let line = |panel: usize, index: usize| {
                    isa.prefetch(weights[panel].wrapping_add(ahead).wrapping_byte_add(index * prefetch_step).cast());
                    // SAFETY: the loops below ask only for a panel's own lines.
                    isa.vector(unsafe { &*weights[panel].add(index) })
                };
                // SAFETY: the loops below ask only for a row's own words.
                let word = |row: usize, index: usize| isa.splat(unsafe { *input.add(row * row_words + index) });

                for start in panels.map(|panel| first_row * width + panel * PANEL) {
                    self.product.output.prefetch(isa, start, ROWS, width);
                }
                let mut totals = [[isa.splat(0); ROWS]; PANELS];
                for (first_line, header) in (0..groups).map(|group| (group * (1 + self.lines), group * group_words)) {
                    let mut sums = [[isa.splat(0); ROWS]; PANELS];
                    for step in 0..self.lines {
                        let start = header + HEADER + step * C::INPUT_WORDS;
                        for (panel, sums) in sums.iter_mut().enumerate() {
                            *sums =
                                C::add(isa, *sums, line(panel, first_line + 1 + step), |row, at| word(row, start + at));
                        }
                    }
                    for panel in 0..PANELS {
                        let scale_zeros = line(panel, first_line);
                        let zeros = isa.and(scale_zeros, isa.splat(ScaleAndZero::ZERO_BITS));
                        let scales = isa.and(scale_zeros, isa.splat(!ScaleAndZero::ZERO_BITS));
                        for row in 0..ROWS {
                            let sums = C::finish(isa, sums[panel][row], zeros, word(row, header + 1));
                            let scales = isa.multiply(scales, word(row, header));
                            totals[panel][row] = isa.multiply_add(totals[panel][row], sums, scales);
                        }
                    }
                }
                for (totals, column) in totals.iter().zip(panels.map(|panel| panel * PANEL)) {
                    for (row, total) in (first_row..).zip(totals) {
                        // SAFETY: these are the columns of this task's own panels.
                        let output =
                            unsafe { self.product.output.slice(row * width + column, PANEL.min(width - column)) };
                        store_start(isa.floats(*total), output);
                    }
                }
            },
        );
    }
}
