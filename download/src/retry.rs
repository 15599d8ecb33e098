//! Timeouts, and exponential backoff.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    /// How long a server may send nothing, before a response or within one.
    pub stall: Duration,
    /// The most attempts that may fail in a row. One that gets further resets the count.
    pub attempts: u32,
    /// The pause after the first failure, which doubles with each further one.
    pub first_pause: Duration,
    /// Bounds both the doubling and the pause that a server asks for.
    pub longest_pause: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            stall: Duration::from_secs(30),
            attempts: 6,
            first_pause: Duration::from_millis(250),
            // The hub counts requests in windows of 5 minutes.
            longest_pause: Duration::from_secs(310),
        }
    }
}

/// Counts the failures in a row.
pub struct Backoff {
    policy: RetryPolicy,
    failures: u32,
}

impl Backoff {
    pub fn new(policy: RetryPolicy) -> Self {
        Self { policy, failures: 0 }
    }

    /// How long to wait after one more failure. `None` if no attempts are left.
    pub fn next_pause(&mut self, retry_after: Option<Duration>) -> Option<Duration> {
        let doubled = self.policy.first_pause.saturating_mul(2u32.saturating_pow(self.failures));
        self.failures += 1;
        let pause = doubled.max(retry_after.unwrap_or_default()).min(self.policy.longest_pause);
        (self.failures < self.policy.attempts).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_heed_the_server_up_to_a_bound() {
        let mut backoff = Backoff::new(RetryPolicy::default());
        let pauses = [None, None, None, Some(7), Some(u64::MAX), None]
            .map(|asked| backoff.next_pause(asked.map(Duration::from_secs)).map(|pause| pause.as_millis()));
        assert_eq!(pauses, [Some(250), Some(500), Some(1000), Some(7000), Some(310_000), None]);
    }
}
