//! The system's allocator, with a count of each thread's bytes. Dependencies such as llguidance do not say how much
//! memory they hold, so we measure it.

#![allow(unsafe_code, reason = "a global allocator is unsafe to implement, and glibc's is tuned through C")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The exit code of a process that has passed its [limit](exit_above).
pub const OUT_OF_MEMORY_EXIT: i32 = 12;
/// Larger blocks are mapped on their own, and so go back to the kernel when they are freed.
const MMAP_THRESHOLD: i32 = 1 << 20;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

thread_local! {
    /// Negative if this thread has freed what another allocated.
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
    static LIMIT: Cell<isize> = const { Cell::new(isize::MAX) };
}

/// In bytes, counted from the start of the work.
#[derive(Clone, Copy, Debug)]
pub struct HeapUsage {
    /// Negative if it freed more than it allocated.
    pub kept: isize,
    pub peak: usize,
}

/// Measures what `work` allocates on this thread.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, HeapUsage) {
    let (start, outer_peak) = (LIVE.get(), PEAK.replace(LIVE.get()));
    let result = work();
    let peak = PEAK.replace(PEAK.get().max(outer_peak));
    (result, HeapUsage { kept: LIVE.get().wrapping_sub(start), peak: peak.abs_diff(start) })
}

/// Ends the process as soon as this thread asks for over `bytes` more than it has now.
pub fn exit_above(bytes: usize) {
    LIMIT.set(LIVE.get().saturating_add_unsigned(bytes));
}

/// Stops glibc from raising its threshold for mapping, after which it would keep up to 64 MiB free for each thread.
pub fn limit_free_lists() {
    // SAFETY: It takes two integers, and locks what it changes.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD) };
}

/// Returns free pages to the kernel. Until then they count as resident, though no reservation covers them.
pub fn trim() {
    // SAFETY: It only releases free pages, and locks each arena meanwhile.
    unsafe { libc::malloc_trim(0) };
}

/// With glibc's header and rounding.
fn footprint(size: usize) -> isize {
    isize::try_from(size.saturating_add(8 + 15) & !15).unwrap_or(isize::MAX).max(32)
}

fn count(change: isize) {
    let live = LIVE.get().saturating_add(change);
    LIVE.set(live);
    PEAK.set(PEAK.get().max(live));
    if live > LIMIT.get() {
        // SAFETY: It ends the process at once, and runs no code that could allocate.
        unsafe { libc::_exit(OUT_OF_MEMORY_EXIT) }
    }
}

// SAFETY: Each method passes its arguments on to `System`. Counting neither allocates nor unwinds: the thread-locals are
// constant-initialised, and have no destructor.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: The caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(footprint(layout.size()));
        // SAFETY: As in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(footprint(size) - footprint(layout.size()));
        // SAFETY: As in `alloc`. The block came from `System`, as all of ours do.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-footprint(layout.size()));
        // SAFETY: As in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::measure;

    #[test]
    fn what_is_kept_and_the_peak_are_told_apart_also_when_nested() {
        let ((kept, inner), outer) = measure(|| {
            drop(black_box(vec![1u8; 8000]));
            measure(|| black_box(vec![1u8; 1000]))
        });
        assert_eq!((inner.kept, inner.peak, outer.kept, outer.peak), (1008, 1008, 1008, 8016));
        assert_eq!(measure(|| drop(kept)).1.kept, -1008);
    }
}
