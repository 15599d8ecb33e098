//! Estimates how long a download has to go, from its recent rate.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES: usize = 20;

/// The bytes that were done at recent times, oldest first. Those that were there at the start count for no speed.
#[derive(Default)]
pub struct TimeLeft(VecDeque<(Instant, u64)>);

impl TimeLeft {
    /// In seconds, rounded up. `None` until there is a rate to go by.
    pub fn update(&mut self, now: Instant, done: u64, total: u64) -> Option<u64> {
        let samples = &mut self.0;
        // A damaged file has been discarded.
        if samples.back().is_some_and(|(_, earlier)| *earlier > done) {
            samples.clear();
        }
        if samples.back().is_none_or(|(time, _)| now - *time >= SAMPLE_INTERVAL) {
            samples.push_back((now, done));
            samples.drain(..samples.len().saturating_sub(SAMPLES));
        }
        if done >= total {
            return Some(0);
        }
        let (since, earlier) = *samples.front().filter(|(_, earlier)| samples.len() > 1 && done > *earlier)?;
        Some(((now - since).as_secs_f64() * (total - done) as f64 / (done - earlier) as f64).ceil() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimates after each of `done`, a second apart.
    fn estimates(done: impl IntoIterator<Item = u64>, total: u64) -> Vec<Option<u64>> {
        let (start, mut time_left) = (Instant::now(), TimeLeft::default());
        (0..)
            .zip(done)
            .map(|(second, done)| time_left.update(start + Duration::from_secs(second), done, total))
            .collect()
    }

    #[test]
    fn resumed_bytes_do_not_count_as_speed() {
        assert_eq!(estimates([900, 900, 920, 1000], 1000), [None, None, Some(8), Some(0)]);
    }

    #[test]
    fn it_starts_afresh_with_a_discarded_file() {
        assert_eq!(estimates([0, 500, 0, 100], 1000), [None, Some(1), None, Some(9)]);
    }

    #[test]
    fn it_follows_a_change_of_rate() {
        let fast_then_slow = (0..50).map(|second| second * 100).chain((0..50).map(|second| 5000 + second));
        assert_eq!(estimates(fast_then_slow, 6049).pop(), Some(Some(1000)));
    }
}
