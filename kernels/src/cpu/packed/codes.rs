//! How each encoding's codes are multiplied, and how the input is prepared for them.

use super::{FP4_ZERO, HEADER, Line};
use crate::blocks::E2M1;
use crate::cpu::simd::{LANES, QuantOps};
use crate::fp8;
use crate::packed::{NIBBLE_COLUMNS, ROUNDER};

/// The steps of the product that depend on the format of the weights.
pub(super) trait QuantFormat: Sync {
    /// How many weights a word holds, and how many words of prepared input they are multiplied by.
    const COLUMNS: usize;
    const INPUT_WORDS: usize;
    /// The lines that the innermost loop takes. Every group is a whole number of such runs.
    const RUN_LINES: usize;
    const RUN_WORDS: usize = Self::RUN_LINES * Self::INPUT_WORDS;

    /// Converts one group of the input into `words`, and returns its header.
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER];
    /// The weights of `line` that multiply this one of its words of input.
    fn unpack<I: QuantOps>(isa: I, line: I::Vector, word: usize) -> I::Vector;
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector;

    /// Whether [`add`](Self::add) keeps sums of 16 bits, which hold only one run.
    #[inline(always)]
    fn has_short_sums<I: QuantOps>() -> bool {
        false
    }

    /// Converts a group's integer sums to floats, and subtracts `zero point × the input's sum`.
    #[inline(always)]
    fn finish<I: QuantOps>(isa: I, sums: I::Vector, zeros: I::Vector, input_sum: I::Vector) -> I::Vector {
        isa.multiply_subtract(isa.to_floats(sums), isa.to_floats(zeros), input_sum)
    }
}

pub(super) struct Int4;
pub(super) struct Fp4;
pub(super) struct Int8;
pub(super) struct Int8ByInt16;
pub(super) struct Fp8;

impl QuantFormat for Int4 {
    const COLUMNS: usize = 8;
    const INPUT_WORDS: usize = 2;
    /// A line adds up to 4 × 15 × 127 to a sum of 16 bits.
    const RUN_LINES: usize = 4;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        let header = Int8::prepare(values, words);
        // Interleaves each eight codes' halves. The first four then multiply the low nibbles of a word of weights.
        const _: () = assert!(matches!(NIBBLE_COLUMNS, [0, 2, 4, 6, 1, 3, 5, 7]));
        for codes in bytemuck::cast_slice_mut::<_, u64>(words) {
            *codes = swap_bits(swap_bits(*codes, 0xffff_0000, 16), 0xff00_0000_ff00, 8);
        }
        header
    }

    #[inline(always)]
    fn unpack<I: QuantOps>(isa: I, line: I::Vector, word: usize) -> I::Vector {
        isa.and(isa.shift_right(line, 4 * word as u32), isa.splat(0x0f0f_0f0f))
    }

    #[inline(always)]
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector {
        isa.add_small_products(sums, weights, input)
    }

    #[inline(always)]
    fn has_short_sums<I: QuantOps>() -> bool {
        !I::HAS_VNNI
    }
}

impl QuantFormat for Fp4 {
    const COLUMNS: usize = Int4::COLUMNS;
    const INPUT_WORDS: usize = Int4::INPUT_WORDS;
    /// A line adds up to 4 × 24 × 127 to a sum of 16 bits.
    const RUN_LINES: usize = 2;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        Int4::prepare(values, words)
    }

    #[inline(always)]
    fn unpack<I: QuantOps>(isa: I, line: I::Vector, word: usize) -> I::Vector {
        isa.look_up(isa.vector(&FP4_TABLE), Int4::unpack(isa, line, word))
    }

    #[inline(always)]
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector {
        Int4::add(isa, sums, weights, input)
    }

    #[inline(always)]
    fn has_short_sums<I: QuantOps>() -> bool {
        Int4::has_short_sums::<I>()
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
    const RUN_LINES: usize = 8;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        quantize(values, 127.0, bytemuck::cast_slice_mut(words), |code| code as u8)
    }

    #[inline(always)]
    fn unpack<I: QuantOps>(_: I, line: I::Vector, _: usize) -> I::Vector {
        line
    }

    #[inline(always)]
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector {
        isa.add_byte_products(sums, weights, input)
    }
}

impl QuantFormat for Int8ByInt16 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 2;
    const RUN_LINES: usize = 8;

    /// Of each four columns, the first word has the even two and the second the odd two.
    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        // The sum of a group of 128 still fits 32 bits.
        let header = quantize(values, 127.0 * 256.0, bytemuck::cast_slice_mut(words), |code| code as u16);
        // Swaps the middle two of each four codes.
        for codes in bytemuck::cast_slice_mut::<_, u64>(words) {
            *codes = swap_bits(*codes, 0xffff_0000, 16);
        }
        header
    }

    #[inline(always)]
    fn unpack<I: QuantOps>(isa: I, line: I::Vector, word: usize) -> I::Vector {
        if word == 0 { isa.low_bytes(line) } else { isa.high_bytes(line) }
    }

    #[inline(always)]
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector {
        isa.add_pair_products(sums, weights, input)
    }
}

impl QuantFormat for Fp8 {
    const COLUMNS: usize = 4;
    const INPUT_WORDS: usize = 4;
    const RUN_LINES: usize = 8;

    #[inline(always)]
    fn prepare(values: &[f32], words: &mut [u32]) -> [f32; HEADER] {
        words.copy_from_slice(bytemuck::cast_slice(values));
        [1.0, 0.0]
    }

    #[inline(always)]
    fn unpack<I: QuantOps>(isa: I, line: I::Vector, word: usize) -> I::Vector {
        widen_top_byte(isa, isa.shift_left(line, 24 - 8 * word as u32))
    }

    #[inline(always)]
    fn add<I: QuantOps>(isa: I, sums: I::Vector, weights: I::Vector, input: I::Vector) -> I::Vector {
        isa.multiply_add(sums, weights, input)
    }

    #[inline(always)]
    fn finish<I: QuantOps>(_: I, sums: I::Vector, _: I::Vector, _: I::Vector) -> I::Vector {
        sums
    }
}

/// Rounds `values` to `codes` within ±`largest`, and returns their scale and their sum.
#[inline(always)]
fn quantize<T>(values: &[f32], largest: f32, codes: &mut [T], narrow: impl Fn(i32) -> T) -> [f32; HEADER] {
    // Compared by their bits, magnitudes vectorise well. NaN is then the largest, and so reaches the output.
    let max = values.iter().map(|value| value.abs().to_bits()).fold(1e-30f32.to_bits(), u32::max);
    let (scale, mut sum) = (f32::from_bits(max) / largest, 0i32);
    let inverse = scale.recip();
    for (code, value) in codes.iter_mut().zip(values) {
        let rounded = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        (*code, sum) = (narrow(rounded), sum.wrapping_add(rounded));
    }
    [scale, sum as f32]
}

/// Swaps the bits in `mask` with those `distance` above them, in a form that is vectorised well.
#[inline(always)]
fn swap_bits(bits: u64, mask: u64, distance: u32) -> u64 {
    let difference = (bits ^ bits >> distance) & mask;
    bits ^ difference ^ difference << distance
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
