//! A parallel map over the host's cores.

use std::num::NonZeroUsize;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The results are in the order of `items`.
pub fn map<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (results, next) = (Vec::from_iter(items.iter().map(|_| OnceLock::new())), AtomicUsize::new(0));
    let take_turns = || {
        while let Some((item, result)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            result.get_or_init(|| work(item));
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(items.len()) {
            scope.spawn(take_turns);
        }
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// The barrier lets no item finish until every core has started one.
    #[test]
    fn uses_every_core_and_keeps_the_order() {
        let cores = std::thread::available_parallelism().unwrap().get();
        let (items, all_begun) = (Vec::from_iter(0..2 * cores), Barrier::new(cores));
        let meet = |item: &usize| {
            all_begun.wait();
            *item
        };
        assert_eq!(map(&items, meet), items);
    }
}
