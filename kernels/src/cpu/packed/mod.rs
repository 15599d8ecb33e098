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
//! Int8 weights get a 16-bit input in an LM head and in a model with an encoder, whose activations have outliers, and
//! without VNNI, where it is as fast.
//!
//! FP4 weights are integers too: a table gives twice their value plus 12, and 12 is their zero point.
//!
//! FP8 weights are converted to f32 in registers, and the input stays f32.
//!
//! Shapes: `input` is `[rows, depth]` and `output` is `[rows, width]`, both f32. The weights are `[width, depth]`, laid
//! out as [`Packing`] describes.
//!
//! Tiling: up to 256 rows of the input are quantised at a time. A task then takes a range of 16-row panels of the
//! weights. It multiplies up to 5 rows of the input by one panel at a time, or 6 by two with AVX-512, with the sums in
//! registers. Without VNNI, the products of 4-bit weights are summed in 16 bits for as long as they fit.

mod codes;
mod scales;

use std::marker::PhantomData;

use shardwright_ops::{Encoding, Packing};

use self::codes::{Fp4, Fp8, Int4, Int8, Int8ByInt16, QuantFormat};
use self::scales::{Bf16Scales, E4m3Scales, E8m0Scales, OfGroups, Scales};
use super::disjoint::DisjointSlices;
use super::pool::Pool;
use super::scratch;
use super::simd::{Isa, LANES, store_start};
use super::tile::{MAX_ROWS, passes_of, with_rows};
use crate::PANEL;

const _: () = assert!(PANEL == LANES);
/// The input is quantised this many rows at a time, which bounds the memory for the copy.
const CHUNK_ROWS: usize = 256;
/// How many lines of weights ahead a single pass prefetches.
const PREFETCH_LINES: usize = 96;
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
        let (depth, runs) = (self.groups * self.group, self.group / C::COLUMNS / C::RUN_LINES);
        let (rows, row_words) = (input.len() / depth, self.groups * (HEADER + runs * C::RUN_WORDS));
        // Unpacking the weights takes two of AVX2's registers.
        let passes = passes_of(rows, if I::HAS_MANY_REGISTERS { MAX_ROWS } else { MAX_ROWS - 1 });
        scratch::with(&scratch::INPUT, rows * row_words, |prepared| {
            let parts = DisjointSlices::new(prepared);
            pool.run_in_ranges(passes.len(), &|own| {
                for &(first, end) in &passes[own] {
                    // SAFETY: each tile of rows is taken once.
                    let words = unsafe { parts.slice(first * row_words, (end - first) * row_words) };
                    let input = &input[first * depth..end * depth];
                    // At a known size the loops over a group are unrolled.
                    match self.group {
                        16 => self.prepare::<C, 16>(input, words),
                        32 => self.prepare::<C, 32>(input, words),
                        64 => self.prepare::<C, 64>(input, words),
                        _ => self.prepare::<C, 128>(input, words),
                    }
                }
            });
            Tiles::<I, C, S> { product: self, input: prepared, row_words, runs, format: PhantomData }
                .run(pool, &passes);
        });
    }

    /// Quantises a tile of rows, in the order in which the product reads them: for each group `[rows][HEADER]`, and
    /// then `[runs][rows][RUN_WORDS]`.
    fn prepare<C: QuantFormat, const GROUP: usize>(&self, input: &[f32], words: &mut [u32]) {
        let (input, group_words) = (input.as_chunks::<GROUP>().0, GROUP / C::COLUMNS * C::INPUT_WORDS);
        let rows = input.len() / self.groups;
        self.isa.enable(
            #[inline(always)]
            || {
                // Aligned for the formats that reorder their codes 64 bits at a time.
                let mut pairs = [0u64; GROUP];
                let codes: &mut [u32] = bytemuck::cast_slice_mut(&mut pairs);
                for (row, input) in input.chunks_exact(self.groups).enumerate() {
                    for (words, values) in words.chunks_exact_mut(rows * (HEADER + group_words)).zip(input) {
                        let (headers, runs) = words.split_at_mut(rows * HEADER);
                        let header = C::prepare(values, &mut codes[..group_words]);
                        headers.as_chunks_mut().0[row] = header.map(f32::to_bits);
                        for run in 0..group_words / C::RUN_WORDS {
                            let codes = &codes[run * C::RUN_WORDS..][..C::RUN_WORDS];
                            runs[(run * rows + row) * C::RUN_WORDS..][..C::RUN_WORDS].copy_from_slice(codes);
                        }
                    }
                }
            },
        );
    }
}

struct Tiles<'a, I, C, S> {
    product: Product<'a, I>,
    input: &'a [u32],
    row_words: usize,
    /// The runs in a group.
    runs: usize,
    format: PhantomData<(C, S)>,
}

impl<I: Isa, C: QuantFormat, S: Scales> Tiles<'_, I, C, S> {
    /// Every tile of rows passes over the same panels while those are in the CPU's cache. Two panels share each input
    /// load.
    fn run(&self, pool: &mut Pool, passes: &[(usize, usize)]) {
        let (panels, panel_lines) = (self.product.width.div_ceil(PANEL), self.product.panel_lines);
        // A single pass prefetches just ahead of its reads. Several passes each prefetch a part of the next panel.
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
        let input = self.input[first_row * self.row_words..][..ROWS * self.row_words].as_ptr();
        isa.enable(
            #[inline(always)]
            || {
                let line = |panel: usize, index: usize| {
                    isa.prefetch(weights[panel].wrapping_add(ahead).wrapping_byte_add(index * prefetch_step).cast());
                    // SAFETY: the loops below ask only for a panel's own lines.
                    unsafe { &*weights[panel].add(index) }
                };
                // SAFETY: the loops below ask only for the tile's own words.
                let word = |index: usize| isa.splat(unsafe { *input.add(index) });

                for start in panels.map(|panel| first_row * width + panel * PANEL) {
                    self.product.output.prefetch(isa, start, ROWS, width);
                }
                let zeros = [[isa.splat(0); ROWS]; PANELS];
                let mut totals = zeros;
                // With blocks these are constants.
                let runs = S::BLOCKS.map_or(self.runs, |blocks| blocks.columns / C::COLUMNS / C::RUN_LINES);
                let (in_line, has_global_scale) =
                    S::BLOCKS.map_or((1, false), |each| (each.in_line(), each.has_global_scale));
                let lines = runs * C::RUN_LINES;
                for group in 0..groups {
                    let scale_line = usize::from(has_global_scale) + group / in_line * (1 + in_line * lines);
                    let first_line = scale_line + 1 + group % in_line * lines;
                    let headers = group * ROWS * (HEADER + runs * C::RUN_WORDS);
                    let codes = |run: usize| move |panel, step| line(panel, first_line + run * C::RUN_LINES + step);
                    let input = |run: usize| move |index| word(headers + ROWS * (HEADER + run * C::RUN_WORDS) + index);
                    let mut sums = zeros;
                    if C::has_short_sums::<I>() {
                        // The first run stands apart, since a group of 32 then needs no second set of registers.
                        sums = Self::add_run(isa, zeros, codes(0), input(0));
                        for sum in sums.as_flattened_mut() {
                            *sum = isa.widen_sums(*sum);
                        }
                        for run in 1..runs {
                            let short = Self::add_run(isa, zeros, codes(run), input(run));
                            for (sum, short) in sums.as_flattened_mut().iter_mut().zip(short.as_flattened()) {
                                *sum = isa.add(*sum, isa.widen_sums(*short));
                            }
                        }
                    } else {
                        for run in 0..runs {
                            sums = Self::add_run(isa, sums, codes(run), input(run));
                        }
                    }
                    for panel in 0..PANELS {
                        let [scales, zero_points] = S::read(isa, line(panel, scale_line), group % in_line);
                        for row in 0..ROWS {
                            let header = headers + row * HEADER;
                            let sums = C::finish(isa, sums[panel][row], zero_points, word(header + 1));
                            let scales = isa.multiply(scales, word(header));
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

    /// Adds one run's products to `sums`. `codes(panel, step)` gives its lines, and `input` its `[ROWS][RUN_WORDS]` words.
    #[inline(always)]
    fn add_run<'a, const ROWS: usize, const PANELS: usize>(
        isa: I,
        mut sums: [[I::Vector; ROWS]; PANELS],
        codes: impl Fn(usize, usize) -> &'a Line,
        input: impl Fn(usize) -> I::Vector,
    ) -> [[I::Vector; ROWS]; PANELS] {
        for step in 0..C::RUN_LINES {
            for (panel, sums) in sums.iter_mut().enumerate() {
                let line = isa.vector(codes(panel, step));
                for word in 0..C::INPUT_WORDS {
                    let weights = C::unpack(isa, line, word);
                    for (row, sum) in sums.iter_mut().enumerate() {
                        *sum = C::add(isa, *sum, weights, input(row * C::RUN_WORDS + step * C::INPUT_WORDS + word));
                    }
                }
            }
        }
        sums
    }
}
