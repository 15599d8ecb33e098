//! Fetches config.json in the background, so that a slow source holds up no other model. After a failure it backs off,
//! however often the model is reconciled.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::backoff::Backoff;
use crate::reason::{Cause, Reason, Unplanned};
use crate::source::{FetchConfig, FetchedConfig};

/// How long the first reconcile waits for the source before it reports `Inspecting`.
const FIRST_WAIT: Duration = Duration::from_secs(1);

/// The attempts to fetch one config.json. It is kept between reconciles until one succeeds.
pub struct RemoteFetch {
    /// Identifies what is being fetched.
    key: String,
    /// The last failure, which is still reported while the next attempt runs.
    failure: Option<Cause>,
    next_attempt: Instant,
    backoff: Backoff,
    pending: Option<oneshot::Receiver<Result<FetchedConfig, Cause>>>,
}

impl RemoteFetch {
    /// Continues `earlier` if that has the same key, and otherwise starts afresh.
    pub fn resume(earlier: Option<Self>, key: String) -> Self {
        let earlier = earlier.filter(|earlier| earlier.key == key);
        let next_attempt = Instant::now();
        earlier.unwrap_or(Self { key, failure: None, next_attempt, backoff: Backoff::default(), pending: None })
    }

    /// Runs `fetch` if an attempt is due. `wake` is called when a result arrives that this call did not wait for.
    pub async fn poll(
        &mut self,
        location: &str,
        fetch: FetchConfig,
        wake: impl FnOnce() + Send + 'static,
    ) -> Result<FetchedConfig, Unplanned> {
        let mut wait = Duration::ZERO;
        if self.pending.is_none() && self.next_attempt <= Instant::now() {
            let ((sender, receiver), started) = (oneshot::channel(), Instant::now());
            wait = if self.failure.is_none() { FIRST_WAIT } else { Duration::ZERO };
            tokio::spawn(async move {
                // A result that comes near the end of the wait may just miss it, so that wakes the model too.
                if sender.send(fetch.await).is_ok() && started.elapsed() >= wait / 2 {
                    wake();
                }
            });
            self.pending = Some(receiver);
        }
        if let Some(pending) = &mut self.pending
            && let Ok(result) = tokio::time::timeout(wait, pending).await
        {
            self.pending = None;
            match result.unwrap_or_else(|error| Err(Reason::SourceUnreachable.because(error))) {
                Ok(config) => return Ok(config),
                Err(failure) => {
                    self.failure = Some(failure);
                    self.next_attempt = Instant::now() + self.backoff.next_pause();
                }
            }
        }
        let inspecting = || Reason::Inspecting.because(format!("Reading config.json of {location}."));
        let retry_after = self.pending.is_none().then(|| self.next_attempt.saturating_duration_since(Instant::now()));
        Err(Unplanned { cause: self.failure.clone().unwrap_or_else(inspecting), retry_after })
    }
}
