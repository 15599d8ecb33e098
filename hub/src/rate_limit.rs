//! The hub's `RateLimit` header, and the pause that it asks for with a 429.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Error;

/// How the cause of an [`Error::Unreachable`] starts during a pause.
pub const RATE_LIMITED: &str = "it answered 429 Too Many Requests, and its rate limit";
/// The hub counts requests in windows of 5 minutes. Whatever a header says, it is asked again after one.
const LONGEST_WINDOW_SECONDS: u64 = 300;

/// The pauses under way, by token: the hub limits each account, and each address that sends no token. Clones share them.
#[derive(Clone, Default)]
pub struct RateLimits(Arc<Mutex<HashMap<Option<String>, Pause>>>);

#[derive(Clone, Copy)]
struct Pause {
    seconds: u64,
    end: Instant,
}

impl RateLimits {
    /// Starts the pause that the `RateLimit` header of a 429 asks for, if it can be read.
    pub fn note(&self, token: &Option<String>, header: &str) {
        let Some(seconds) = seconds_until_reset(header) else { return };
        // The header's seconds are rounded, perhaps down.
        let end = Instant::now() + Duration::from_secs(seconds.min(LONGEST_WINDOW_SECONDS) + 1);
        let mut pauses = self.lock();
        pauses.retain(|_, pause| pause.end > Instant::now());
        pauses.insert(token.clone(), Pause { seconds, end });
    }

    /// Fails during a pause. The message stays the same all through it, so that a status that quotes it does too.
    pub fn check(&self, token: &Option<String>, host: impl FnOnce() -> String) -> Result<(), Error> {
        let Some(Pause { seconds, end }) = self.lock().get(token).copied() else { return Ok(()) };
        let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(()) };
        let hint = if token.is_none() { " (a token has a limit of its own)" } else { "" };
        let cause = format!("{RATE_LIMITED} allowed no request for {seconds} s{hint}");
        Err(Error::Unreachable { host: host(), cause, retry_after: Some(left) })
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Option<String>, Pause>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The header lists quotas, such as `"resolvers";r=0;t=55`: the requests remaining, and the seconds until a reset. The
/// wait is for all that are used up, or, if none says that it is, for the first reset.
fn seconds_until_reset(header: &str) -> Option<u64> {
    let parameter = |quota: &str, name: &str| {
        let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?.1.trim().parse::<u64>().ok()
    };
    let used_up = header.split(',').filter(|quota| parameter(quota, "r") == Some(0));
    let reset = |quota| parameter(quota, "t");
    used_up.filter_map(reset).max().or_else(|| header.split(',').filter_map(reset).min())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_for_the_quotas_that_are_used_up() {
        for (header, seconds) in [
            (r#""resolvers";r=0;t=55"#, Some(55)),
            (r#""api"; t=7; r=0"#, Some(7)),
            (r#""day";r=900;t=8000, "burst";r=0;t=3, "minute";r=0;t=40"#, Some(40)),
            (r#""day";r=900;t=8000, "burst";r=1;t=3"#, Some(3)),
            (r#""resolvers";r=0"#, None),
            (r#""resolvers";r=0;t=-1"#, None),
            ("", None),
        ] {
            assert_eq!(seconds_until_reset(header), seconds, "{header}");
        }
    }

    #[test]
    fn a_pause_lasts_no_longer_than_a_window() {
        let limits = RateLimits::default();
        limits.note(&None, &format!("a;r=0;t={}", u64::MAX));
        let Err(Error::Unreachable { retry_after, .. }) = limits.check(&None, String::new) else { panic!("no pause") };
        assert!(retry_after.unwrap().as_secs() <= LONGEST_WINDOW_SECONDS + 1);
    }
}
