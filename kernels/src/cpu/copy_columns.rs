//! `CopyColumns`.
//!
//! ```text
//! output[t][first_column + i] = input[rows[t]][i]
//! ```
//!
//! Shapes: both are f32, with a row for each token.
//!
//! Tiling: it runs on the calling thread.

use super::format::Half;
use super::kernels::{Kernels, views};
use super::simd::Isa;
use crate::CopyColumns;

impl<I: Isa, F: Half> Kernels<'_, I, F> {
    pub fn copy_columns(self, op: CopyColumns) {
        views!(self.arena;
            input: f32 = op.input, rows: u32 = op.rows.unwrap_or(op.input.emptied()), output: f32 = op.output);
        let width = op.input.columns;
        for (token, output) in output.chunks_exact_mut(op.output.columns).enumerate() {
            let row = rows.get(token).map_or(token, |row| *row as usize);
            output[op.first_column..][..width].copy_from_slice(&input[row * width..][..width]);
        }
    }
}
