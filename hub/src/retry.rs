//! Timeouts, and retries with exponential backoff.

use std::time::Duration;

use shardwright_download as download;

use crate::Error;
use crate::error::OFFLINE;
use crate::rate_limit::RATE_LIMITED;

const LONGEST_QUICK_PAUSE: Duration = Duration::from_secs(3);

/// How a [`Hub`](crate::Hub) treats a slow or failing server.
#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    /// The read timeout: how long the hub may send nothing, before a response or within one.
    pub stall: Duration,
    /// The most attempts that may fail in a row. A download that makes progress resets the count.
    pub attempts: u32,
    /// The pause after the first failure, which doubles with each further one.
    pub first_pause: Duration,
    /// Bounds both the doubling and the hub's `Retry-After`. If its `RateLimit` asks for longer, requests fail unsent
    /// until then.
    pub longest_pause: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        let download::RetryPolicy { stall, attempts, first_pause, longest_pause } = Default::default();
        Self { stall, attempts, first_pause, longest_pause }
    }
}

impl RetryPolicy {
    /// Few and quick retries, for callers that would rather report the error or use a cached copy than wait.
    pub(crate) fn quick(self) -> Self {
        Self { attempts: self.attempts.min(3), longest_pause: self.longest_pause.min(LONGEST_QUICK_PAUSE), ..self }
    }

    pub(crate) fn for_downloads(self) -> download::RetryPolicy {
        let Self { stall, attempts, first_pause, longest_pause } = self;
        download::RetryPolicy { stall, attempts, first_pause, longest_pause }
    }

    /// Returns an error if it is permanent, or if no attempts are left.
    pub(crate) async fn retry<T, F>(self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut backoff = download::Backoff::new(self.for_downloads());
        loop {
            let error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let Error::Unreachable { host, cause, retry_after } = &error else { return Err(error) };
            let is_futile = cause.starts_with(OFFLINE)
                || cause.starts_with(RATE_LIMITED) && retry_after.is_some_and(|wait| wait > self.longest_pause);
            let Some(pause) = backoff.next_pause(*retry_after).filter(|_| !is_futile) else { return Err(error) };
            tracing::warn!("{host}: {cause}; trying again in {pause:.2?}");
            tokio::time::sleep(pause).await;
        }
    }
}
