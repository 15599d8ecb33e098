//! Quantises weights on the host, and lays them out as [`Packing`] describes.

use std::array::from_fn;

use shardwright_ops::{Encoding, Packing};

use crate::blocks::{self, FITTED_GLOBAL_SCALE, block_scale, level};
use crate::{PANEL, fp8};

/// The column of each nibble of a word, lowest first. In this order, one mask gives a GPU two adjacent columns.
pub(crate) const NIBBLE_COLUMNS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];
/// Adding this rounds an f32 to a whole number, which is left in its low bits. Unlike a cast, that vectorises.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
/// The candidates for how many steps a group's range is cut into. Above 15 the extremes are clipped, and the other
/// values get finer steps.
const INT4_STEPS: [f32; 8] = [13.5, 13.95, 14.4, 14.85, 15.3, 15.75, 16.2, 16.65];
/// How much more an error counts in a weight whose square is its group's mean. Large weights matter most to a model, and
/// the least plain squared error would clip them.
const MAGNITUDE_IMPORTANCE: f32 = 0.5;

/// A group's scale and zero point: `weight = (code - zero) × scale`. The zero point replaces the f32 scale's lowest 8
/// bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScaleAndZero(pub(crate) u32);

impl ScaleAndZero {
    pub(crate) const ZERO_BITS: u32 = 0xff;
    /// With a larger scale, a weight may not fit an f16.
    pub const LARGEST_SCALE: f32 = 128.0;

    pub fn new(scale: f32, zero: u8) -> Self {
        Self(scale.to_bits().wrapping_add(0x80) & !Self::ZERO_BITS | u32::from(zero))
    }

    pub fn value(self, kind: Encoding, code: u8) -> f32 {
        let steps = if kind == Encoding::Fp8 { fp8::widen(code) } else { f32::from(code) - f32::from(self.0 as u8) };
        steps * f32::from_bits(self.0 & !Self::ZERO_BITS)
    }

    /// Quantises one group into `codes`. Only int4 uses the columns' `importance`.
    fn fit(kind: Encoding, values: &[f32], importance: &[f32], codes: &mut [u8]) -> Self {
        let (low, high) =
            values.iter().fold((0.0, 0.0), |(low, high), value| (fast_min(low, *value), fast_max(high, *value)));
        if high - low < 1e-30 {
            codes.fill(0);
            return Self(0);
        }
        let (rounding, scale) = match kind {
            Encoding::Fp8 => {
                let scale = high.max(-low) / fp8::LARGEST;
                codes.iter_mut().zip(values).for_each(|(code, value)| *code = fp8::narrow(value / scale));
                return Self::new(scale, 0);
            }
            Encoding::Int4 => best_for_int4(values, importance, (low, high)),
            _ => {
                let rounding = Rounding::new((low, high), 255.0, 255.0);
                let (dot, squares) = projection(values, |value| rounding.level(value));
                (rounding, dot / squares)
            }
        };
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (rounding.level(*value) + rounding.zero + ROUNDER).to_bits() as u8;
        }
        Self::new(scale, rounding.zero as u8)
    }
}

/// One way to round a group's values to codes.
#[derive(Clone, Copy)]
struct Rounding {
    inverse_scale: f32,
    zero: f32,
    max_code: f32,
}

impl Rounding {
    /// Cuts the range into `steps`, and puts its middle on the middle code.
    fn new((low, high): (f32, f32), steps: f32, max_code: f32) -> Self {
        let inverse_scale = steps / (high - low);
        let zero = fast_max(0.0, fast_min(max_code, max_code / 2.0 - (low + high) / 2.0 * inverse_scale));
        Self { inverse_scale, zero: zero + ROUNDER - ROUNDER, max_code }
    }

    /// The value's code, less the zero point.
    fn level(self, value: f32) -> f32 {
        fast_max(-self.zero, fast_min(self.max_code - self.zero, value * self.inverse_scale)) + ROUNDER - ROUNDER
    }
}

/// The rounding with the least weighted squared error, and its scale by weighted least squares.
fn best_for_int4(values: &[f32], importance: &[f32], (low, high): (f32, f32)) -> (Rounding, f32) {
    // Over the group's range, no square overflows or underflows.
    let inverse_range = (high - low).recip();
    let mean_square = projection(values, |value| value * inverse_range).1 / values.len() as f32;
    let (candidates, by_square) =
        (INT4_STEPS.map(|steps| Rounding::new((low, high), steps, 15.0)), MAGNITUDE_IMPORTANCE / mean_square);
    // The candidates are the lanes of a vector.
    let (mut dots, mut squares) = ([0.0; INT4_STEPS.len()], [0.0; INT4_STEPS.len()]);
    for (value, importance) in values.iter().zip(importance) {
        let relative = value * inverse_range;
        let importance = importance * (1.0 + by_square * relative * relative);
        for (index, candidate) in candidates.iter().enumerate() {
            let level = candidate.level(*value);
            dots[index] += importance * level * relative;
            squares[index] += importance * level * level;
        }
    }
    // The error is a constant less this.
    let explained: [f32; INT4_STEPS.len()] = from_fn(|index| dots[index] * dots[index] / squares[index]);
    let best =
        (1..explained.len()).fold(0, |best, index| if explained[index] > explained[best] { index } else { best });
    (candidates[best], dots[best] / squares[best] * (high - low))
}

/// The sums of `value × level(value)` and of `level(value)²`, taken in lanes so that they vectorise.
fn projection(values: &[f32], level: impl Fn(f32) -> f32) -> (f32, f32) {
    let (mut dot, mut squares) = ([0.0; 8], [0.0; 8]);
    for run in values.as_chunks::<8>().0 {
        let levels = run.map(&level);
        dot = from_fn(|lane| dot[lane] + run[lane] * levels[lane]);
        squares = from_fn(|lane| squares[lane] + levels[lane] * levels[lane]);
    }
    (dot.iter().sum(), squares.iter().sum())
}

// Each is one instruction. `f32::min` and `f32::max` take several, to handle NaN.
fn fast_min(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn fast_max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Collects rows into panels.
pub struct Packer {
    packing: Packing,
    rows: usize,
    /// Each line is the same word of each of a panel's rows.
    lines: Vec<[u32; PANEL]>,
}

impl Packer {
    pub fn new(packing: Packing) -> Self {
        Self { packing, rows: 0, lines: Vec::new() }
    }

    /// Adds a row that is already quantised: a byte for each weight, and a scale and zero point for each group.
    pub fn push(&mut self, codes: &[u8], scale_zeros: &[ScaleAndZero]) {
        let Packing { encoding, group } = self.packing;
        let (panel, lane) = self.add_row(codes.len());
        let groups = panel.chunks_exact_mut(1 + (group * encoding.bits() / 32) as usize);
        for ((lines, codes), scale_zero) in groups.zip(codes.chunks_exact(group as usize)).zip(scale_zeros) {
            lines[0][lane] = scale_zero.0;
            let words = lines[1..].iter_mut().map(|line| &mut line[lane]);
            if encoding == Encoding::Int4 {
                words.zip(codes.as_chunks().0).for_each(|(word, codes)| *word = nibbles(codes));
            } else {
                words.zip(codes.as_chunks().0).for_each(|(word, codes)| *word = u32::from_le_bytes(*codes));
            }
        }
    }

    /// Adds a row of an encoding with blocks, as checkpoints store it: two codes in each byte, the first in its low
    /// half, and the bytes of each block's scale. All rows of a panel must have the same `global_scale`.
    pub fn push_blocks(&mut self, codes: &[u8], scales: &[u8], global_scale: f32) {
        let size = self.packing.encoding.blocks().expect("the caller has chosen an encoding with blocks").scale_bytes;
        let (header_lines, span) = (self.packing.header_lines() as usize, self.packing.span() as usize);
        let (panel, lane) = self.add_row(2 * codes.len());
        let (header, spans) = panel.split_at_mut(header_lines);
        header.fill([global_scale.to_bits(); PANEL]);
        for ((lines, codes), scales) in spans.chunks_mut(1 + span / 8).zip(codes.chunks(span / 2)).zip(scales.chunks(4))
        {
            let blocks = bytemuck::bytes_of_mut(&mut lines[0]).chunks_exact_mut(PANEL * size);
            for (block, scale) in blocks.zip(scales.chunks_exact(size)) {
                block[lane * size..][..size].copy_from_slice(scale);
            }
            for (line, word) in lines[1..].iter_mut().zip(codes.as_chunks().0) {
                line[lane] = even_nibbles_first(u32::from_le_bytes(*word));
            }
        }
    }

    /// Adds a row of finite values, rounded to the packing's codes.
    pub fn quantize(&mut self, values: &[f32]) {
        self.quantize_by_importance(values, &vec![1.0; values.len()]);
    }

    /// The same, where `importance` says how much an error counts in each column, from 1 to about 10⁴. That guides the
    /// choice of int4's scales, and of no other encoding's.
    pub fn quantize_by_importance(&mut self, values: &[f32], importance: &[f32]) {
        assert_eq!(values.len(), importance.len());
        let Packing { encoding, group } = self.packing;
        if let Some(blocks) = encoding.blocks() {
            let (mut codes, mut scales) = (Vec::new(), Vec::new());
            values.chunks_exact(blocks.columns).for_each(|block| blocks::fit(encoding, block, &mut codes, &mut scales));
            return self.push_blocks(&codes, &scales, FITTED_GLOBAL_SCALE);
        }
        let mut codes = vec![0; values.len()];
        let group = group as usize;
        let groups = values.chunks_exact(group).zip(importance.chunks_exact(group)).zip(codes.chunks_exact_mut(group));
        let fit = |((values, importance), codes)| ScaleAndZero::fit(encoding, values, importance, codes);
        let scale_zeros = Vec::from_iter(groups.map(fit));
        self.push(&codes, &scale_zeros);
    }

    /// The new row's panel, and its place in that.
    fn add_row(&mut self, columns: usize) -> (&mut [[u32; PANEL]], usize) {
        let (panel_lines, row) = (self.packing.panel_lines(columns as u64) as usize, self.rows);
        self.rows += 1;
        self.lines.resize(self.rows.div_ceil(PANEL) * panel_lines, [0; PANEL]);
        (&mut self.lines[row / PANEL * panel_lines..], row % PANEL)
    }

    /// What the rows so far stand for: `[rows, columns]`.
    pub fn values(&self, columns: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * columns];
        for (row, values) in values.chunks_exact_mut(columns).enumerate() {
            unpack_row(self.packing, &self.lines, row, values);
        }
        values
    }

    /// The rows so far, with the last panel filled up with zeros.
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.lines)
    }
}

fn nibbles(codes: &[u8; 8]) -> u32 {
    NIBBLE_COLUMNS.iter().rev().fold(0, |word, column| word << 4 | u32::from(codes[*column]))
}

/// Puts a word's nibbles in the order of [`NIBBLE_COLUMNS`], by two swaps.
fn even_nibbles_first(word: u32) -> u32 {
    [(4, 0x00f0_00f0), (8, 0x0000_ff00)].into_iter().fold(word, |word, (distance, mask)| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    })
}

/// Fills `values` with one row of the matrix that `lines` hold.
pub(crate) fn unpack_row(packing: Packing, lines: &[[u32; PANEL]], row: usize, values: &mut [f32]) {
    let (encoding, span, lane) = (packing.encoding, packing.span() as usize, row % PANEL);
    let (bits, panel_lines) = (encoding.bits() as usize, packing.panel_lines(values.len() as u64) as usize);
    let (header, spans) = lines[row / PANEL * panel_lines..][..panel_lines].split_at(packing.header_lines() as usize);
    let global_scale = header.first().map_or(1.0, |line| f32::from_bits(line[lane]));
    let columns = if bits == 4 { &NIBBLE_COLUMNS[..] } else { &[0, 1, 2, 3] };
    for (lines, values) in spans.chunks(1 + span * bits / 32).zip(values.chunks_mut(span)) {
        for (word, (line, values)) in lines[1..].iter().zip(values.chunks_exact_mut(32 / bits)).enumerate() {
            let scale = encoding.blocks().map(|blocks| {
                let start = (word * 8 / blocks.columns * PANEL + lane) * blocks.scale_bytes;
                block_scale(encoding, &bytemuck::bytes_of(&lines[0])[start..]) * global_scale
            });
            for (place, column) in columns.iter().enumerate() {
                let code = (line[lane] >> (place * bits) & ((1 << bits) - 1)) as u8;
                values[*column] = match scale {
                    Some(scale) => level(encoding, code) * scale,
                    None => ScaleAndZero(lines[0][lane]).value(encoding, code),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(packing: Packing, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let mut packer = Packer::new(packing);
        rows.iter().for_each(|row| packer.quantize(row));
        assert_eq!(packer.bytes().len() as u64, packing.bytes(rows.len() as u64, rows[0].len() as u64).0);
        let mut unpacked = rows.to_vec();
        unpacked.iter_mut().enumerate().for_each(|(row, values)| unpack_row(packing, &packer.lines, row, values));
        unpacked
    }

    #[test]
    fn bell_shaped_weights_lose_little() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut normal = || (0..12).map(|_| random.f32()).sum::<f32>() - 6.0;
        let rows: Vec<Vec<f32>> = (0..37).map(|_| (0..384).map(|_| normal() / 4.0).collect()).collect();
        for (encoding, group, most_error) in [
            (Encoding::Int4, 32, 0.077),
            (Encoding::Int4, 64, 0.087),
            (Encoding::Int8, 128, 0.006),
            (Encoding::SymmetricInt4, 32, 0.1),
            (Encoding::Nvfp4, 32, 0.1),
            (Encoding::Mxfp4, 32, 0.12),
        ] {
            let unpacked = round_trip(Packing { encoding, group }, &rows).concat();
            let squares: f32 = unpacked.iter().zip(rows.concat()).map(|(got, value)| (got - value).powi(2)).sum();
            let error = (squares / unpacked.len() as f32).sqrt() * 4.0;
            assert!(error < most_error, "{encoding:?} in groups of {group}: {error}");
        }
    }

    #[test]
    fn an_important_column_gets_a_smaller_error() {
        let (mut random, mut packer) =
            (fastrand::Rng::with_seed(1), Packer::new(Packing { encoding: Encoding::Int4, group: 32 }));
        let values = Vec::from_iter((0..500 * 32).map(|_| random.f32() - 0.5));
        let importance: [f32; 32] = from_fn(|column| if column == 5 { 100.0 } else { 1.0 });
        values.chunks(32).for_each(|row| packer.quantize_by_importance(row, &importance));
        let errors = Vec::from_iter(packer.values(32).iter().zip(&values).map(|(got, value)| (got - value).powi(2)));
        let [important, plain] = [5, 6].map(|column| errors[column..].iter().step_by(32).sum::<f32>());
        assert!(important < plain / 4.0, "{important} and {plain}");
    }

    #[test]
    fn flat_groups_and_extreme_ones_keep_their_value() {
        for encoding in [Encoding::Int4, Encoding::Int8] {
            let rows = [0.0, 1e-38, 1e-25, 0.5, -3.0, 60_000.0].map(|value| vec![value; 32]);
            for (got, row) in round_trip(Packing { encoding, group: 32 }, &rows).iter().zip(rows) {
                assert!((got[7] - row[7]).abs() <= 1e-30 + row[7].abs() * 1e-4, "{} for {}", got[7], row[7]);
            }
        }
    }
}
