//! Lets the tasks of one op write to different parts of one buffer.

use std::marker::PhantomData;

use super::simd::Isa;

/// A mutable buffer that threads share, each writing to slices that no other touches.
pub(super) struct DisjointSlices<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only reach the elements through `slice` and `read`, whose callers keep what is written apart.
unsafe impl<T: Send + Sync> Sync for DisjointSlices<'_, T> {}

impl<'a, T> DisjointSlices<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), len: buffer.len(), borrow: PhantomData }
    }

    /// Fetches a column of `rows` elements that will be written. Otherwise their cache misses stall the next stores.
    #[inline(always)]
    pub fn prefetch(&self, isa: impl Isa, start: usize, rows: usize, width: usize) {
        for row in 0..rows {
            isa.prefetch(self.start.wrapping_add(start + row * width).cast());
        }
    }

    /// # Safety
    /// No mutable slice that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &[T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed buffer, and the caller guarantees that nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// # Safety
    /// No other slice that is in use may overlap this one.
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees that the slice is exclusive")]
    #[inline(always)]
    pub unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed buffer, and the caller guarantees that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
