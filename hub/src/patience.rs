//! How long to wait, and how often to try again.

use std::time::Duration;

use crate::Error;

#[derive(Debug, Clone, Copy)]
pub struct Patience {
    /// The longest silence from the hub, before an answer or within one.
    pub stall: Duration,
    /// Tries in a row that may fail. A download that gets further starts a new row.
    pub attempts: u32,
    /// The pause after the first failure, which doubles with each further one.
    pub first_pause: Duration,
    /// Bounds both the doubling and the hub's `Retry-After`.
    pub longest_pause: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            stall: Duration::from_secs(30),
            attempts: 6,
            first_pause: Duration::from_millis(250),
            longest_pause: Duration::from_secs(60),
        }
    }
}

impl Patience {
    /// For callers with something better to do than wait: a verdict to report, or a cached copy to use.
    pub(crate) fn brief(self) -> Self {
        Self { attempts: self.attempts.min(3), longest_pause: self.first_pause, ..self }
    }

    pub(crate) fn backoff(self) -> Backoff {
        Backoff { patience: self, failures: 0 }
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
    patience: Patience,
    failures: u32,
}

impl Backoff {
    /// Waits before the next try, or hands the error back if there is to be none.
    pub async fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        let Error::Unreachable { host, cause, retry_after } = &error else { return Err(error) };
        let pause = self.patience.pause(self.failures, *retry_after);
        self.failures += 1;
        if self.failures >= self.patience.attempts {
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
        let patience = Patience::default();
        let millis =
            |failures, asked: Option<u64>| patience.pause(failures, asked.map(Duration::from_secs)).as_millis();
        assert_eq!([0, 1, 2, 99].map(|failures| millis(failures, None)), [250, 500, 1000, 60_000]);
        assert_eq!([7, u64::MAX].map(|asked| millis(0, Some(asked))), [7000, 60_000]);
    }
}
