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
//! Int8 weights get a 16-bit input in a model with an encoder, whose activations have outliers, and without VNNI, where
//! it is as fast.
//!
//! FP4 weights are integers too: a table gives twice their value plus 12, and 12 is their zero point.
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

use shardwright_ops::{Blocks, Encoding, Packing};

use super::disjoint::DisjointSlices;
use super::format;
use super::math::{max_of, sum_of};
use super::pool::Pool;
use super::scratch;
use super::simd::{Isa, LANES, QuantOps, store_start};
use super::tile::{passes, with_rows};
use crate::PANEL;
use crate::blocks::{E2M1, INT4_ZERO};
use crate::fp8;
use crate::packed::{NIBBLE_COLUMNS, ROUNDER, ScaleAndZero};

const _: () = assert!(PANEL == LANES);
/// The input is quantised this many rows at a time, which bounds the memory for the copy.
const CHUNK_ROWS: usize = 256;
/// How many lines of weights ahead a single pass prefetches.
const PREFETCH_LINES: usize = 32;
/// A prepared group of the input starts with its scale and the sum of its codes.
const HEADER: usize = 2;
/// What is added to twice an E2M1 value, so that it is not negative.
const FP4_ZERO: u8 = 12;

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
        let group = packing.encoding.blocks().map_or(packing.group as usize, |blocks| blocks.columns);
        let (panel_lines, output) = (packing.panel_lines(depth as u64) as usize, DisjointSlices::new(output));
        let product = Product { isa, weights, output, width, group, groups: depth / group, panel_lines };
        match packing.encoding {
            Encoding::Int4 => product.run::<Int4, OfGroups>(pool, input),
            Encoding::Int8 if allows_int16 || !I::HAS_VNNI => product.run::<Int8ByInt16, OfGroups>(pool, input),
            Encoding::Int8 => product.run::<Int8, OfGroups>(pool, input),
            Encoding::Fp8 => product.run::<Fp8, OfGroups>(pool, input),
            Encoding::SymmetricInt4 => product.run::<Int4, Bf16Scales>(pool, input),
            Encoding::Nvfp4 => product.run::<Fp4, E4m3Scales>(pool, input),
            Encoding::Mxfp4 => product.run::<Fp4, E8m0Scales>(pool, input),
        }
    }
}

/// How a line of scales is laid out. In the product, a block is a group like any other.
trait Scales: Sync {
    const BLOCKS: Option<Blocks>;
    /// Multiplies every result.
    const FACTOR: f32 = 1.0;

    /// Each row's scale and integer zero point, for one of the groups that `line` covers.
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2];
}

struct OfGroups;
struct Bf16Scales;
struct E4m3Scales;
struct E8m0Scales;

impl Scales for OfGroups {
    const BLOCKS: Option<Blocks> = None;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, _: usize) -> [I::Vector; 2] {
        let (words, zero_bits) = (isa.vector(line), ScaleAndZero::ZERO_BITS);
        [isa.and(words, isa.splat(!zero_bits)), isa.and(words, isa.splat(zero_bits))]
    }
}

impl Scales for Bf16Scales {
    const BLOCKS: Option<Blocks> = Encoding::SymmetricInt4.blocks();

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let scales = &bytemuck::cast_ref::<_, [[u16; LANES]; 2]>(line)[index];
        [widened::<half::bf16, I>(isa, scales), isa.splat(INT4_ZERO.into())]
    }
}

impl Scales for E4m3Scales {
    const BLOCKS: Option<Blocks> = Encoding::Nvfp4.blocks();
    const FACTOR: f32 = 0.5;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let scales = &bytemuck::cast_ref::<_, [[u8; LANES]; 4]>(line)[index];
        [widened::<format::Fp8, I>(isa, scales), isa.splat(FP4_ZERO.into())]
    }
}

impl Scales for E8m0Scales {
    const BLOCKS: Option<Blocks> = Encoding::Mxfp4.blocks();
    const FACTOR: f32 = 0.5;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let exponents = &bytemuck::cast_ref::<_, [[u8; LANES]; 4]>(line)[index];
        [isa.shift_left(isa.widen_bytes(exponents), 23), isa.splat(FP4_ZERO.into())]
    }
}

#[inline(always)]
fn widened<F: format::Format, I: Isa>(isa: I, bits: &[F::Bits; LANES]) -> I::Vector {
    isa.vector(&bytemuck::cast(isa.store::<F>(isa.load::<F>(bits))))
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
struct Fp4;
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

impl QuantFormat for Fp4 {
    const COLUMNS: usize = Int4::COLUMNS;
    const INPUT_WORDS: usize = Int4::INPUT_WORDS;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        Int4::prepare(values, words)
    }

    #[inline(always)]
    fn add<I: QuantOps, const ROWS: usize>(
        isa: I,
        mut sums: [I::Vector; ROWS],
        line: I::Vector,
        input: impl Fn(usize, usize) -> I::Vector,
    ) -> [I::Vector; ROWS] {
        let (mask, table) = (isa.splat(0x0f0f_0f0f), isa.vector(&FP4_TABLE));
        let bytes =
            [isa.look_up(table, isa.and(line, mask)), isa.look_up(table, isa.and(isa.shift_right(line, 4), mask))];
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = isa.add_nibble_products(*sum, bytes, [input(row, 0), input(row, 1)]);
        }
        sums
    }
}

/// For [`QuantOps::look_up`].
const FP4_TABLE: Line = {
    let (mut table, mut byte) = ([0; LANES], 0);
    while byte < size_of::<Line>() {
        table[byte / 4] |= ((2.0 * E2M1[byte % 16] + FP4_ZERO as f32) as u32) << (byte % 4 * 8);
        byte += 1;
    }
    table
};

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
    panel_lines: usize,
}

impl<I: Isa> Product<'_, I> {
    fn run<C: QuantFormat, S: Scales>(self, pool: &mut Pool, input: &[f32]) {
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
            Tiles::<I, C, S> { product: self, input: prepared, lines, format: PhantomData }.run(pool, rows);
        });
    }
}

struct Tiles<'a, I, C, S> {
    product: Product<'a, I>,
    input: &'a [u32],
    /// The lines that hold one group's codes.
    lines: usize,
    format: PhantomData<(C, S)>,
}

impl<I: Isa, C: QuantFormat, S: Scales> Tiles<'_, I, C, S> {
    /// Every tile of rows passes over the same panels while those are in the CPU's cache. Two panels share each input
    /// load.
    fn run(&self, pool: &mut Pool, rows: usize) {
        let (panels, passes) = (self.product.width.div_ceil(PANEL), passes(rows));
        // A single pass prefetches just ahead of its reads. Several passes each prefetch a part of the next panel.
        let panel_lines = self.product.panel_lines;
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
        let Product { isa, weights, width, groups, panel_lines, .. } = self.product;
        let weights = panels.map(|panel| weights[panel * panel_lines..][..panel_lines].as_ptr());
        let row_words = groups * (HEADER + self.lines * C::INPUT_WORDS);
        let input = self.input[first_row * row_words..][..ROWS * row_words].as_ptr();
        isa.enable(
            #[inline(always)]
            || {
                let line = |panel: usize, index: usize| {
                    isa.prefetch(weights[panel].wrapping_add(ahead).wrapping_byte_add(index * prefetch_step).cast());
                    // SAFETY: the loops below ask only for a panel's own lines.
                    unsafe { &*weights[panel].add(index) }
                };
                // SAFETY: the loops below ask only for a row's own words.
                let word = |row: usize, index: usize| isa.splat(unsafe { *input.add(row * row_words + index) });

                for start in panels.map(|panel| first_row * width + panel * PANEL) {
                    self.product.output.prefetch(isa, start, ROWS, width);
                }
                let mut totals = [[isa.splat(0); ROWS]; PANELS];
                // With blocks these are constants.
                let lines = S::BLOCKS.map_or(self.lines, |blocks| blocks.columns / C::COLUMNS);
                let (in_line, has_global_scale) =
                    S::BLOCKS.map_or((1, false), |each| (each.in_line(), each.has_global_scale));
                for group in 0..groups {
                    let scale_line = usize::from(has_global_scale) + group / in_line * (1 + in_line * lines);
                    let first_line = scale_line + 1 + group % in_line * lines;
                    let header = group * (HEADER + lines * C::INPUT_WORDS);
                    let mut sums = [[isa.splat(0); ROWS]; PANELS];
                    for step in 0..lines {
                        let start = header + HEADER + step * C::INPUT_WORDS;
                        for (panel, sums) in sums.iter_mut().enumerate() {
                            let codes = isa.vector(line(panel, first_line + step));
                            *sums = C::add(isa, *sums, codes, |row, at| word(row, start + at));
                        }
                    }
                    for panel in 0..PANELS {
                        let [scales, zeros] = S::read(isa, line(panel, scale_line), group % in_line);
                        for row in 0..ROWS {
                            let sums = C::finish(isa, sums[panel][row], zeros, word(row, header + 1));
                            let scales = isa.multiply(scales, word(row, header));
                            totals[panel][row] = isa.multiply_add(totals[panel][row], sums, scales);
                        }
                    }
                }
                for (index, (totals, column)) in totals.iter().zip(panels.map(|panel| panel * PANEL)).enumerate() {
                    let global_scale = if has_global_scale { f32::from_bits(line(index, 0)[0]) } else { 1.0 };
                    let factor = isa.splat((S::FACTOR * global_scale).to_bits());
                    for (row, total) in (first_row..).zip(totals) {
                        // SAFETY: these are the columns of this task's own panels.
                        let output =
                            unsafe { self.product.output.slice(row * width + column, PANEL.min(width - column)) };
                        store_start(isa.floats(isa.multiply(*total, factor)), output);
                    }
                }
            },
        );
    }
}
