//! Timeouts, and retries with exponential backoff.

use std::time::Duration;

use crate::Error;
use crate::error::OFFLINE;

/// How a [`Hub`](crate::Hub) treats a slow or failing server.
#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    /// The read timeout: how long the hub may send nothing, before a response or within one.
    pub stall: Duration,
    /// The most attempts that may fail in a row. A download that makes progress resets the count.
    pub attempts: u32,
    /// The pause after the first failure, which doubles with each further one.
    pub first_pause: Duration,
    /// Bounds both the doubling and the hub's `Retry-After`.
    pub longest_pause: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            stall: Duration::from_secs(30),
            attempts: 6,
            first_pause: Duration::from_millis(250),
            longest_pause: Duration::from_secs(60),
        }
    }
}

impl RetryPolicy {
    /// Few and quick retries, for callers that would rather report the error or use a cached copy than wait.
    pub(crate) fn quick(self) -> Self {
        Self { attempts: self.attempts.min(3), longest_pause: self.first_pause, ..self }
    }

    pub(crate) fn backoff(self) -> Backoff {
        Backoff { retry_policy: self, failures: 0 }
    }

    pub(crate) async fn retry<T, F>(self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut backoff = self.backoff();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => backoff.pause_after(error).await?,
            }
        }
    }

    fn pause(&self, earlier_failures: u32, retry_after: Option<Duration>) -> Duration {
        let doubled = self.first_pause.saturating_mul(2u32.saturating_pow(earlier_failures));
        doubled.max(retry_after.unwrap_or_default()).min(self.longest_pause)
    }
}

pub(crate) struct Backoff {
    retry_policy: RetryPolicy,
    failures: u32,
}

impl Backoff {
    /// Waits before the next attempt. Returns the error if it is permanent, or if no attempts are left.
    pub async fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        let Error::Unreachable { host, cause, retry_after } = &error else { return Err(error) };
        let pause = self.retry_policy.pause(self.failures, *retry_after);
        self.failures += 1;
        if self.failures >= self.retry_policy.attempts || cause.starts_with(OFFLINE) {
            return Err(error);
        }
        tracing::warn!("{host}: {cause}; trying again in {pause:?}");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_heed_the_hub_up_to_a_bound() {
        let retry_policy = RetryPolicy::default();
        let millis =
            |failures, asked: Option<u64>| retry_policy.pause(failures, asked.map(Duration::from_secs)).as_millis();
        assert_eq!([0, 1, 2, 99].map(|failures| millis(failures, None)), [250, 500, 1000, 60_000]);
        assert_eq!([7, u64::MAX].map(|asked| millis(0, Some(asked))), [7000, 60_000]);
    }
}
