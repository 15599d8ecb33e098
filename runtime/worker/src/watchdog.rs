//! What those who wait for the ranks keep an eye on.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;

use crate::fault::Fault;
use crate::progress::Progress;

/// How soon a hang or a fault is noticed.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub struct Watchdog {
    pub progress: Arc<Progress>,
    /// How long the ranks may go without progress.
    pub stall_timeout: Duration,
    fault: OnceLock<Fault>,
}

impl Watchdog {
    pub fn new(stall_timeout: Duration) -> Self {
        Self { progress: Default::default(), stall_timeout, fault: OnceLock::new() }
    }

    /// Fails the work on all ranks, because a device or a member of the group has failed. The first cause is kept.
    pub fn report(&self, fault: Fault) {
        self.fault.get_or_init(|| fault);
    }

    pub fn health(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone().into()))
    }
}
