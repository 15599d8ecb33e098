//! The micro-kernel of the 16-bit matrix product and of attention.
//!
//! ```text
//! sums[row][panel][lane] += rows[row][step] × panels[panel][step][lane], for each step
//! ```
//!
//! Shapes: `ROWS` rows of `steps` f32 values, by `PANELS` panels of `[steps][16]` values in 16 or 8 bits.
//!
//! Tiling: all `ROWS × PANELS × 16` sums stay in registers. Each step loads 16 values of a panel, converts them to f32,
//! and multiplies them by one broadcast value of each row.

use super::format::Format;
use super::simd::{Isa, LANES};

/// With one panel, six rows fill twelve of AVX2's sixteen registers with sums.
pub(super) const MAX_ROWS: usize = 6;

/// Divides `rows` evenly into the fewest tiles, and gives the start and the end of each.
pub(super) fn passes(rows: usize) -> Vec<(usize, usize)> {
    passes_of(rows, MAX_ROWS)
}

/// The same for tiles of up to `most` rows.
pub(super) fn passes_of(rows: usize, most: usize) -> Vec<(usize, usize)> {
    let count = rows.div_ceil(most);
    (0..count).map(|pass| (rows * pass / count, rows * (pass + 1) / count)).collect()
}

/// The right-hand side of a product: `PANELS` panels, each with 16 adjacent values for every step.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a, T, const PANELS: usize> {
    pub starts: [&'a [T]; PANELS],
    /// The distance from one step's lanes to the next's.
    pub stride: usize,
    /// What to prefetch, in elements: the offset from each panel's start, and how far that moves at each step.
    pub ahead: (usize, usize),
}

pub(super) struct Tile<I: Isa, const ROWS: usize, const PANELS: usize> {
    isa: I,
    pub sums: [[I::Lanes; PANELS]; ROWS],
}

impl<I: Isa, const ROWS: usize, const PANELS: usize> Tile<I, ROWS, PANELS> {
    #[inline(always)]
    pub fn new(isa: I) -> Self {
        Self { isa, sums: [[isa.zero(); PANELS]; ROWS] }
    }

    /// Adds `rows[r][step] × panels[p][step]` for each step in order, so a sum does not depend on the tile's shape.
    #[inline(always)]
    pub fn accumulate<F: Format>(&mut self, rows: [&[f32]; ROWS], panels: Panels<F::Bits, PANELS>, steps: usize) {
        let Some(last) = steps.checked_sub(1) else { return };
        assert!(rows.iter().all(|row| row.len() >= steps));
        assert!(panels.starts.iter().all(|panel| panel.len() >= last * panels.stride + LANES));
        let (isa, mut sums) = (self.isa, self.sums);
        // Two steps of 16-bit values are a cache line.
        for step in (0..steps / 2).map(|pair| 2 * pair) {
            for panel in panels.starts {
                isa.prefetch(panel.as_ptr().wrapping_add(panels.ahead.0).wrapping_add(step * panels.ahead.1).cast());
            }
            // SAFETY: both are below `steps`, which the rows and the panels have, as asserted above.
            unsafe {
                Self::add_step::<F>(isa, &mut sums, rows, panels, step);
                Self::add_step::<F>(isa, &mut sums, rows, panels, step + 1);
            }
        }
        if !steps.is_multiple_of(2) {
            // SAFETY: as above.
            unsafe { Self::add_step::<F>(isa, &mut sums, rows, panels, last) };
        }
        self.sums = sums;
    }

    /// # Safety
    /// Each row and each panel must have this step.
    #[inline(always)]
    unsafe fn add_step<F: Format>(
        isa: I,
        sums: &mut [[I::Lanes; PANELS]; ROWS],
        rows: [&[f32]; ROWS],
        panels: Panels<F::Bits, PANELS>,
        step: usize,
    ) {
        for (index, panel) in panels.starts.iter().enumerate() {
            // SAFETY: the caller guarantees that the panel has this step.
            let lanes = isa.load::<F>(unsafe { &*panel.as_ptr().add(step * panels.stride).cast() });
            for (row, sums) in rows.iter().zip(&mut *sums) {
                // SAFETY: the caller guarantees that the row has it too.
                sums[index] = isa.add_scaled(sums[index], unsafe { *row.get_unchecked(step) }, lanes);
            }
        }
    }

    #[inline(always)]
    pub fn get<F: Format>(&self, row: usize, panel: usize) -> [f32; LANES] {
        self.isa.store::<F>(self.sums[row][panel])
    }
}

/// Calls a function that is generic over the row count, given as a value from 1 to [`MAX_ROWS`].
macro_rules! with_rows {
    ($count:expr, $receiver:ident.$method:ident$(::<$panels:tt>)?($($argument:expr),*)) => {
        match $count {
            1 => $receiver.$method::<1 $(, $panels)?>($($argument),*),
            2 => $receiver.$method::<2 $(, $panels)?>($($argument),*),
            3 => $receiver.$method::<3 $(, $panels)?>($($argument),*),
            4 => $receiver.$method::<4 $(, $panels)?>($($argument),*),
            5 => $receiver.$method::<5 $(, $panels)?>($($argument),*),
            _ => $receiver.$method::<6 $(, $panels)?>($($argument),*),
        }
    };
}
pub(super) use with_rows;
