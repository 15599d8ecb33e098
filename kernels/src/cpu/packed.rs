//! Products with quantised weights.
//!
//! For integer weights the input is rounded to 8 bits too, with a scale for each group, so that the sums within a
//! group are of integers. FP8 weights are widened in registers.

use std::array::from_fn;
use std::marker::PhantomData;

use shardwright_ops::{Code, Packing};

use super::math::{max_of, sum_of};
use super::pool::{Parts, Pool};
use super::simd::{Isa, LANES};
use super::tile::{MAX_ROWS, with_rows};
use super::words::Words;
use crate::PANEL;
use crate::fp8;
use crate::packed::{NIBBLE_COLUMNS, ROUNDER, ScaleAndZero};

const _: () = assert!(PANEL == LANES);
/// So many rows of the input are prepared at a time, which bounds the memory for them.
const SLAB_ROWS: usize = 256;
/// How far ahead, in lines, a product that is bound by memory asks for weights.
const AHEAD: usize = 32;
/// A prepared group of the input starts with its scale and the sum of its codes.
const HEADER: usize = 2;

type Line = [u32; LANES];

/// `output = input · weightsᵀ`, for weights of `width` rows.
pub(super) fn multiply<I: Isa>(
    isa: I,
    pool: &mut Pool,
    (packing, weights, width): (Packing, &[Line], usize),
    input: &[f32],
    output: &mut [f32],
) {
    let depth = input.len() / (output.len() / width);
    for (input, output) in input.chunks(SLAB_ROWS * depth).zip(output.chunks_mut(SLAB_ROWS * width)) {
        let (group, output) = (packing.group as usize, Parts::new(output));
        let product = Product { isa, weights, output, width, group, groups: depth / group };
        match packing.code {
            Code::Int4 => product.run::<Int4>(pool, input),
            Code::Int8 => product.run::<Int8>(pool, input),
            Code::Fp8 => product.run::<Fp8>(pool, input),
        }
    }
}

/// What differs between the codes.
trait Coding: Sync {
    /// The weights in a word, and the words of prepared input that they meet.
    const COLUMNS: usize;
    const INPUT_WORDS: usize;

    /// Fills in `words` for a group of the input, and returns its header.
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER];
    /// Adds a line's products with each row of the input, whose words `input(row, index)` gives.
    fn add<I: Words, const ROWS: usize>(
        isa: I,
        sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS];
    /// The sums as floats, as if the zero point had been taken off each weight.
    fn finish<I: Words>(isa: I, sums: I::Vector, zeros: I::Vector, input_sum: I::Vector) -> I::Vector;
}

struct Int4;
struct Int8;
struct Fp8;

impl Coding for Int4 {
    const COLUMNS: usize = 8;
    const INPUT_WORDS: usize = 2;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        let header = Int8::prepare(values, words);
        // First what meets the low nibble of each byte, and then what meets the high one.
        for bytes in bytemuck::cast_slice_mut::<_, [u8; 8]>(words) {
            *bytes = from_fn(|index| bytes[NIBBLE_COLUMNS[index % 4 * 2 + index / 4]]);
        }
        header
    }

    #[inline(always)]
    fn add<I: Words, const ROWS: usize>(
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

    #[inline(always)]
    fn finish<I: Words>(isa: I, sums: I::Vector, zeros: I::Vector, input_sum: I::Vector) -> I::Vector {
        isa.multiply_subtract(isa.to_floats(sums), isa.to_floats(zeros), input_sum)
    }
}

impl Coding for Int8 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 1;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        let scale = max_of(values, f32::abs).max(1e-30) / 127.0;
        let density = scale.recip();
        for (byte, value) in bytemuck::cast_slice_mut::<_, u8>(words).iter_mut().zip(values) {
            *byte = (value * density + ROUNDER).to_bits() as u8;
        }
        // Summed as floats, so that a NaN reaches the output.
        [scale, sum_of(values, |value| value * density + ROUNDER - ROUNDER)]
    }

    #[inline(always)]
    fn add<I: Words, const ROWS: usize>(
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

    #[inline(always)]
    fn finish<I: Words>(isa: I, sums: I::Vector, zeros: I::Vector, input_sum: I::Vector) -> I::Vector {
        Int4::finish(isa, sums, isa.add(zeros, isa.splat(I::BYTE_BIAS.wrapping_neg())), input_sum)
    }
}

impl Coding for Fp8 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 4;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        words.copy_from_slice(bytemuck::cast_slice(values));
        [1.0, 0.0]
    }

    #[inline(always)]
    fn add<I: Words, const ROWS: usize>(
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
    fn finish<I: Words>(_: I, sums: I::Vector, _: I::Vector, _: I::Vector) -> I::Vector {
        sums
    }
}

/// As [`fp8::widen`], but never through a subnormal f32, which would stall the processor.
#[inline(always)]
fn widen_top_byte<I: Words>(isa: I, words: I::Vector) -> I::Vector {
    let magnitude = isa.and(isa.shift_right(words, 24 - fp8::SHIFT), isa.splat(0x7f << fp8::SHIFT));
    let if_normal = isa.add(magnitude, isa.splat(120 << 23));
    // This is the smaller of the two exactly when the exponent is zero.
    let if_subnormal = isa.multiply_add(isa.splat((-1f32 / 64.0).to_bits()), if_normal, isa.splat(2f32.to_bits()));
    isa.add(isa.min(if_normal, if_subnormal), isa.and(words, isa.splat(1 << 31)))
}

struct Product<'a, I> {
    isa: I,
    weights: &'a [Line],
    output: Parts<'a, f32>,
    width: usize,
    group: usize,
    /// In a row.
    groups: usize,
}

impl<I: Isa> Product<'_, I> {
    fn run<C: Coding>(self, pool: &mut Pool, input: &[f32]) {
        let (depth, lines) = (self.groups * self.group, self.group / C::COLUMNS);
        let (rows, group_words) = (input.len() / depth, HEADER + lines * C::INPUT_WORDS);
        let mut prepared = vec![0; rows * self.groups * group_words];
        let parts = Parts::new(&mut prepared);
        pool.run_in_chunks(rows, 8, &|row| {
            // SAFETY: each row is taken once.
            let words = unsafe { parts.part(row * self.groups * group_words, self.groups * group_words) };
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
        Tiles::<I, C> { product: self, input: &prepared, lines, coding: PhantomData }.run(pool, rows);
    }
}

struct Tiles<'a, I, C> {
    product: Product<'a, I>,
    input: &'a [u32],
    /// Those of a group's codes.
    lines: usize,
    coding: PhantomData<C>,
}

impl<I: Isa, C: Coding> Tiles<'_, I, C> {
    /// All rows pass over the same panels while those are in the cache. Two panels share each load of the input.
    fn run(&self, pool: &mut Pool, rows: usize) {
        let (panels, passes) = (self.product.width.div_ceil(PANEL), rows.div_ceil(MAX_ROWS));
        let together = if I::HAS_MANY_REGISTERS { 2 } else { 1 };
        pool.run_in_ranges(panels.div_ceil(together), &|range| {
            // The two lie far apart, so that each continues a stream of reads.
            for (first, second) in range.map(|first| (first, first + panels.div_ceil(together))) {
                for pass in 0..passes {
                    let (row, end) = (rows * pass / passes, rows * (pass + 1) / passes);
                    let share = (pass, passes);
                    if I::HAS_MANY_REGISTERS && second < panels {
                        with_rows!(end - row, self.tile::<2>(row, [first, second], share));
                    } else {
                        with_rows!(end - row, self.tile::<1>(row, [first], share));
                    }
                }
            }
        });
    }

    fn tile<const ROWS: usize, const PANELS: usize>(
        &self,
        first_row: usize,
        panels: [usize; PANELS],
        (pass, passes): (usize, usize),
    ) {
        let Product { isa, weights, width, groups, .. } = self.product;
        let (panel_lines, group_words) = (groups * (1 + self.lines), HEADER + self.lines * C::INPUT_WORDS);
        let row_words = groups * group_words;
        let weights = panels.map(|panel| weights[panel * panel_lines..][..panel_lines].as_ptr());
        let input = self.input[first_row * row_words..][..ROWS * row_words].as_ptr();
        // A single pass fetches just ahead of itself. Several each fetch a share of the next panel.
        let ahead = if passes == 1 { AHEAD } else { panel_lines + panel_lines * pass / passes };
        let pace = size_of::<Line>().div_ceil(passes);
        isa.enable(
            #[inline(always)]
            || {
                let line = |panel: usize, index: usize| {
                    isa.prefetch(weights[panel].wrapping_add(ahead).wrapping_byte_add(index * pace).cast());
                    // SAFETY: the loops below ask only for a panel's own lines.
                    isa.vector(unsafe { &*weights[panel].add(index) })
                };
                // SAFETY: the loops below ask only for a row's own words.
                let word = |row: usize, index: usize| isa.splat(unsafe { *input.add(row * row_words + index) });

                let mut totals = [[isa.splat(0); ROWS]; PANELS];
                for (grid, header) in (0..groups).map(|group| (group * (1 + self.lines), group * group_words)) {
                    let mut sums = [[isa.splat(0); ROWS]; PANELS];
                    for step in 0..self.lines {
                        let start = header + HEADER + step * C::INPUT_WORDS;
                        for (panel, sums) in sums.iter_mut().enumerate() {
                            *sums = C::add(isa, *sums, line(panel, grid + 1 + step), |row, at| word(row, start + at));
                        }
                    }
                    for panel in 0..PANELS {
                        let grids = line(panel, grid);
                        let zeros = isa.and(grids, isa.splat(ScaleAndZero::ZERO_BITS));
                        let scales = isa.and(grids, isa.splat(!ScaleAndZero::ZERO_BITS));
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
                            unsafe { self.product.output.part(row * width + column, PANEL.min(width - column)) };
                        match output.first_chunk_mut() {
                            Some(whole) => *whole = isa.floats(*total),
                            None => output.copy_from_slice(&isa.floats(*total)[..width - column]),
                        }
                    }
                }
            },
        );
    }
}
