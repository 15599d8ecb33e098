//! Buffers that a thread keeps from one op to the next. A large allocation is mapped afresh each time, and its page
//! faults would take a tenth of a product's time.

use std::cell::Cell;
use std::thread::LocalKey;

use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct CacheLine([u8; 64]);

thread_local! {
    /// A product's converted input, and the weights that one of its tasks has converted.
    pub(super) static INPUT: Cell<Vec<CacheLine>> = Cell::default();
    pub(super) static WEIGHTS: Cell<Vec<CacheLine>> = Cell::default();
    /// The sums that a task keeps from one block of the depth to the next.
    pub(super) static SUMS: Cell<Vec<CacheLine>> = Cell::default();
    /// The gathered input and the output of a task of the experts' product.
    pub(super) static EXPERT_ROWS: Cell<Vec<CacheLine>> = Cell::default();
}

/// Lends `length` elements, which still hold what the last use left.
pub(super) fn with<T: Pod>(buffer: &'static LocalKey<Cell<Vec<CacheLine>>>, length: usize, run: impl FnOnce(&mut [T])) {
    let (mut lines, needed) = (buffer.take(), (length * size_of::<T>()).div_ceil(size_of::<CacheLine>()));
    if lines.len() < needed {
        lines.reserve_exact(needed - lines.len());
        lines.resize(needed, CacheLine::zeroed());
    }
    run(&mut bytemuck::cast_slice_mut(&mut lines)[..length]);
    buffer.set(lines);
}
