//! Work stealing over a range of items.
//!
//! Each thread has a share, and works through it from the front. So it reads memory in one sequential stream, and what
//! it prefetches past one range is the start of its next. A thread that has finished takes from the back of the others.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The unclaimed items of one thread: their start in the low 32 bits, and their end in the high. It has cache lines to
/// itself, so that claims cost little until another thread comes to steal.
#[repr(align(128))]
struct Share(AtomicU64);

pub(super) struct Shares(Vec<Share>);

impl Shares {
    pub fn new(items: u32, threads: usize) -> Self {
        let bound = |thread: usize| (u64::from(items) * thread as u64).div_ceil(threads as u64);
        Self((0..threads).map(|thread| Share(AtomicU64::new(bound(thread) | bound(thread + 1) << 32))).collect())
    }

    /// Calls `run` with ranges of the share `own`, and then of the others, until every item has been claimed.
    pub fn work(&self, own: usize, run: &dyn Fn(Range<usize>)) {
        for (index, share) in self.0.iter().enumerate().cycle().skip(own).take(self.0.len()) {
            while let Some(range) = share.claim(index == own) {
                run(range);
            }
        }
    }
}

impl Share {
    /// Takes half of what is left. The ranges shrink, which lets all threads finish together.
    fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let rest = |bounds: u64| {
            let (start, end) = (bounds & u64::from(u32::MAX), bounds >> 32);
            let count = (end - start).div_ceil(2);
            claimed = if from_front { start..start + count } else { end - count..end };
            (count > 0).then(|| if from_front { bounds + count } else { bounds - (count << 32) })
        };
        // The pool orders the items' own reads and writes.
        self.0.fetch_update(Relaxed, Relaxed, rest).ok()?;
        Some(claimed.start as usize..claimed.end as usize)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn every_item_is_claimed_once_however_many_threads_come() {
        for (items, threads, coming) in [(0, 2, 2), (1, 3, 3), (7, 3, 1), (1000, 4, 4), (1000, 5, 2)] {
            let (shares, claimed) = (&Shares::new(items, threads), &Mutex::new(Vec::new()));
            std::thread::scope(|scope| {
                for own in 0..coming {
                    scope.spawn(move || shares.work(own, &|range| claimed.lock().unwrap().extend(range)));
                }
            });
            let mut claimed = claimed.lock().unwrap();
            claimed.sort_unstable();
            assert_eq!(*claimed, Vec::from_iter(0..items as usize));
        }
    }
}
