//! Where the server is in its life, for the probes and the log.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use shardwright_planner::Bytes;

const LOG_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    #[default]
    Planning,
    Downloading,
    Checking,
    Loading,
    WarmingUp,
    Ready,
    Draining,
    Stopped,
}

impl Phase {
    pub fn words(self) -> &'static str {
        match self {
            Self::Planning => "planning",
            Self::Downloading => "downloading",
            Self::Checking => "checking its devices",
            Self::Loading => "loading the weights",
            Self::WarmingUp => "warming up",
            Self::Ready => "ready",
            Self::Draining => "draining",
            Self::Stopped => "stopping",
        }
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    pub phase: Phase,
    #[serde(skip_serializing_if = "Option::is_none")]
    progress: Option<ItemProgress>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct ItemProgress {
    item: String,
    done_bytes: u64,
    total_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Status(Mutex<(StatusReport, Option<Instant>)>);

impl Status {
    pub fn report(&self) -> StatusReport {
        self.lock().0.clone()
    }

    pub fn enter(&self, phase: Phase) {
        tracing::info!("{}", phase.words());
        self.lock().0 = StatusReport { phase, progress: None };
    }

    pub fn advance(&self, item: &str, done_bytes: u64, total_bytes: Option<u64>) {
        let (report, logged) = &mut *self.lock();
        report.progress = Some(ItemProgress { item: item.to_owned(), done_bytes, total_bytes });
        if total_bytes == Some(done_bytes) || logged.get_or_insert_with(Instant::now).elapsed() > LOG_INTERVAL {
            *logged = Some(Instant::now());
            let of_total = total_bytes
                .map(|total| format!(" of {} ({}%)", Bytes(total), done_bytes.saturating_mul(100) / total.max(1)));
            tracing::info!("{item}: {}{}", Bytes(done_bytes), of_total.unwrap_or_default());
        }
    }

    fn lock(&self) -> MutexGuard<'_, (StatusReport, Option<Instant>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
