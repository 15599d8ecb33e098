//! `AddLora`, as two small matrix products for each tile of rows that have the same adapter.
//!
//! ```text
//! shrink: shrunk[t][slice] = scaling × A[slot][slice] · input[t]
//! expand: output[t][slice] += B[slot][slice] · shrunk[t][slice]
//! ```
//!
//! Shapes: `A` is `[rank, depth]` and `B` is `[width, rank]`, both in whole panels, as `Pack` leaves them.
//!
//! Tiling: a task of shrink takes one panel of `A` for the rows of one tile, and a task of expand a run of `B`'s panels.
//! Either multiplies up to 6 rows at a time (`tile.rs`). A decode step reads each adapter once, and is bound by that.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::disjoint::DisjointSlices;
use super::format::Half;
use super::kernels::{Kernels, views};
use super::simd::{Isa, LANES};
use super::tile::{MAX_ROWS, Panels, Tile, with_rows};
use crate::{AddLora, LoraHeader, LoraShape, LoraTile};

/// The panels of `B` in one task.
const RUN: usize = 96;
/// How many weights ahead both products prefetch.
const PREFETCH_DISTANCE: usize = 2048;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn add_lora(self, op: AddLora) {
        let Self { isa, pool, arena, .. } = self;
        views!(arena; input: f32 = op.input, slots: u16 = op.weights.slots, tiles: LoraTile = op.tiles,
            shrunk: f32 = op.shrunk, output: f32 = op.output);
        let mut is_taken = vec![false; op.input.rows];
        let mut rows = tiles.iter().flat_map(|tile| &tile.rows[..tile.count as usize]);
        assert!(rows.all(|row| !std::mem::replace(&mut is_taken[*row as usize], true)), "a row is in two tiles");

        let (shrunk, output) = (DisjointSlices::new(shrunk), DisjointSlices::new(output));
        let products = Products { isa, op, input, shrunk, output, format: PhantomData::<F> };
        let segments = segments(op.weights.shape, slots, tiles);
        let in_runs = |run: usize, panels: fn(&Segment) -> usize| {
            let runs = segments.iter().flat_map(|segment| {
                let all = panels(segment);
                (0..all).step_by(run).map(move |first| (segment, first..all.min(first + run)))
            });
            Vec::from_iter(runs)
        };
        let tasks = in_runs(1, |segment| segment.rank / LANES);
        pool.run_in_ranges(tasks.len(), &|own| {
            tasks[own].iter().for_each(|(segment, panels)| products.shrink(segment, panels.start))
        });
        let tasks = in_runs(RUN, |segment| segment.columns.len().div_ceil(LANES));
        pool.run_in_ranges(tasks.len(), &|own| {
            tasks[own].iter().for_each(|(segment, panels)| products.expand(segment, panels.clone()))
        });
    }
}

/// The rows of one tile, with their adapter's matrices for one slice.
struct Segment<'a> {
    rows: &'a [u32],
    slice: usize,
    /// Of the output.
    columns: Range<usize>,
    rank: usize,
    scaling: f32,
    a: &'a [u16],
    b: &'a [u16],
}

/// Leaves out the slices that an adapter does not change.
fn segments<'a>(shape: LoraShape, slots: &'a [u16], tiles: &'a [LoraTile]) -> Vec<Segment<'a>> {
    let (mut segments, length) = (Vec::new(), shape.slot_elements());
    for tile in tiles.iter().filter(|tile| tile.count > 0) {
        let slot = &slots[tile.slot as usize * length..][..length];
        let headers: &[LoraHeader] = bytemuck::cast_slice(&slot[..shape.starts(0)[0]]);
        for (slice, header) in headers[..shape.slices()].iter().enumerate().filter(|(_, header)| header.rank > 0) {
            let (rank, first, [a, b]) = (header.rank as usize, shape.first_column(slice), shape.starts(slice));
            assert!(rank <= shape.max_rank && rank.is_multiple_of(LANES), "a slot's header is damaged");
            let (rows, columns) = (&tile.rows[..tile.count as usize], first..first + shape.widths[slice]);
            segments.push(Segment {
                rows,
                slice,
                columns,
                rank,
                scaling: header.scaling,
                a: &slot[a..],
                b: &slot[b..],
            });
        }
    }
    segments
}

struct Products<'a, I, F> {
    isa: I,
    op: AddLora,
    input: &'a [f32],
    shrunk: DisjointSlices<'a, f32>,
    output: DisjointSlices<'a, f32>,
    format: PhantomData<F>,
}

impl<I: Isa, F: Half> Products<'_, I, F> {
    fn shrink(&self, segment: &Segment, panel: usize) {
        for rows in segment.rows.chunks(MAX_ROWS) {
            with_rows!(rows.len(), self.shrink_rows(segment, rows, panel));
        }
    }

    fn expand(&self, segment: &Segment, panels: Range<usize>) {
        // Several panels at a time give enough independent sums to hide the FMA's latency.
        for rows in segment.rows.chunks(MAX_ROWS) {
            let mut first = panels.start;
            if I::HAS_MANY_REGISTERS || rows.len() <= 2 {
                first += panels.len() / 3 * 3;
                with_rows!(rows.len(), self.expand_rows::<3>(segment, rows, panels.start..first));
            }
            with_rows!(rows.len(), self.expand_rows::<1>(segment, rows, first..panels.end));
        }
    }

    fn shrunk_start(&self, segment: &Segment, row: u32) -> usize {
        row as usize * self.op.shrunk.columns + segment.slice * self.op.weights.shape.max_rank
    }

    fn shrink_rows<const ROWS: usize>(&self, segment: &Segment, rows: &[u32], panel: usize) {
        let (isa, depth) = (self.isa, self.op.input.columns);
        let inputs = from_fn(|index| &self.input[rows[index] as usize * depth..]);
        let starts = [&segment.a[panel * LANES * depth..]];
        isa.enable(
            #[inline(always)]
            || {
                let mut tile = Tile::<I, ROWS, 1>::new(isa);
                tile.accumulate::<F>(
                    inputs,
                    Panels { starts, stride: LANES, ahead: (PREFETCH_DISTANCE, LANES) },
                    depth,
                );
                for (index, row) in rows[..ROWS].iter().enumerate() {
                    // SAFETY: a row is in one tile, and one task has this panel of that tile's slice.
                    let shrunk = unsafe { self.shrunk.slice(self.shrunk_start(segment, *row) + panel * LANES, LANES) };
                    shrunk.copy_from_slice(&tile.get::<F>(index, 0).map(|sum| sum * segment.scaling));
                }
            },
        );
    }

    fn expand_rows<const ROWS: usize, const PANELS: usize>(
        &self,
        segment: &Segment,
        rows: &[u32],
        panels: Range<usize>,
    ) {
        let (isa, Segment { rank, columns, .. }) = (self.isa, segment);
        // SAFETY: shrink has ended, and nothing writes its result until the next op.
        let inputs = from_fn(|index| unsafe { self.shrunk.read(self.shrunk_start(segment, rows[index]), *rank) });
        isa.enable(
            #[inline(always)]
            || {
                for panel in panels.step_by(PANELS) {
                    let starts = from_fn(|index| &segment.b[(panel + index) * LANES * rank..]);
                    let mut tile = Tile::<I, ROWS, PANELS>::new(isa);
                    let ahead = (PREFETCH_DISTANCE.max(PANELS * LANES * rank), LANES);
                    tile.accumulate::<F>(inputs, Panels { starts, stride: LANES, ahead }, *rank);
                    let first = columns.start + panel * LANES;
                    for (index, row) in rows[..ROWS].iter().enumerate() {
                        let start = *row as usize * self.op.output.columns + first;
                        // SAFETY: a row is in one tile, and these are the columns of this task's own panels.
                        let output = unsafe { self.output.slice(start, (PANELS * LANES).min(columns.end - first)) };
                        for (part, lanes) in output.chunks_mut(LANES).enumerate() {
                            add(lanes, tile.get::<F>(index, part));
                        }
                    }
                }
            },
        );
    }
}

/// Only a slice's last panel may be short, so the whole one gets a loop of known length.
#[inline(always)]
fn add(output: &mut [f32], sums: [f32; LANES]) {
    match output.first_chunk_mut::<LANES>() {
        Some(whole) => *whole = from_fn(|lane| whole[lane] + sums[lane]),
        None => output.iter_mut().zip(sums).for_each(|(value, sum)| *value += sum),
    }
}
