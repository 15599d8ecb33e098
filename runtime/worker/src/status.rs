//! Where the server is in its life, for the probes and the log.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use shardwright_planner::Bytes;

use crate::time_left::TimeLeft;

const LOG_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    #[default]
    Planning,
    Downloading,
    Checking,
    Waiting,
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
            Self::Waiting => "waiting for the other nodes",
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
    /// Until the server is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<WeightsProgress>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct ItemProgress {
    item: String,
    done_bytes: u64,
    total_bytes: Option<u64>,
}

/// The bytes of all files of weights that are on disk.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
struct WeightsProgress {
    done_bytes: u64,
    total_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds_left: Option<u64>,
}

#[derive(Default)]
pub struct Status(Mutex<State>);

#[derive(Default)]
struct State {
    report: StatusReport,
    time_left: TimeLeft,
    logged: Option<Instant>,
}

impl State {
    fn unfinished_download(&self) -> Option<WeightsProgress> {
        self.report.weights.filter(|weights| weights.done_bytes < weights.total_bytes)
    }

    fn is_due_to_log(&mut self) -> bool {
        let is_due = self.logged.get_or_insert_with(Instant::now).elapsed() > LOG_INTERVAL;
        if is_due {
            self.logged = Some(Instant::now());
        }
        is_due
    }

    fn advance(&mut self, item: &str, done_bytes: u64, total_bytes: Option<u64>) {
        self.report.progress = Some(ItemProgress { item: item.to_owned(), done_bytes, total_bytes });
        // While the weights download, one line tells of all their files.
        if total_bytes == Some(done_bytes) || self.unfinished_download().is_none() && self.is_due_to_log() {
            tracing::info!("{item}: {}", amount(done_bytes, total_bytes));
        }
    }
}

impl Status {
    /// The devices are checked and the weights loaded during the download, which is what the report then tells of.
    pub fn report(&self) -> StatusReport {
        let state = self.lock();
        let phase = if state.unfinished_download().is_some() { Phase::Downloading } else { state.report.phase };
        StatusReport { phase, ..state.report.clone() }
    }

    pub fn enter(&self, phase: Phase) {
        tracing::info!("{}", phase.words());
        let state = &mut *self.lock();
        state.report.phase = phase;
        if matches!(phase, Phase::Ready | Phase::Draining | Phase::Stopped) {
            state.report.weights = None;
        }
        if state.unfinished_download().is_none() {
            state.report.progress = None;
        }
    }

    /// For one file's download.
    pub fn advance(&self, item: &str, done_bytes: u64, total_bytes: Option<u64>) {
        self.lock().advance(item, done_bytes, total_bytes);
    }

    /// For the download of all files of weights together.
    pub fn advance_weights(&self, done_bytes: u64, total_bytes: u64) {
        let state = &mut *self.lock();
        // Only new bytes change the estimate, so that a stall leaves the report as it is.
        if state.report.weights.is_some_and(|last| (last.done_bytes, last.total_bytes) == (done_bytes, total_bytes)) {
            return;
        }
        let seconds_left = state.time_left.update(Instant::now(), done_bytes, total_bytes);
        state.report.weights = Some(WeightsProgress { done_bytes, total_bytes, seconds_left });
        if done_bytes < total_bytes && state.is_due_to_log() {
            let left = seconds_left.map(|seconds| format!(", about {seconds} s left")).unwrap_or_default();
            tracing::info!("downloading the weights: {}{left}", amount(done_bytes, Some(total_bytes)));
        }
    }

    /// For the bytes that the ranks hold.
    pub(crate) fn advance_loading(&self, done_bytes: u64, total_bytes: u64) {
        let state = &mut *self.lock();
        if state.unfinished_download().is_none() {
            state.advance("weights", done_bytes, Some(total_bytes));
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn amount(done: u64, total: Option<u64>) -> String {
    let of_total = total.map(|total| format!(" of {} ({}%)", Bytes(total), done.saturating_mul(100) / total.max(1)));
    format!("{}{}", Bytes(done), of_total.unwrap_or_default())
}
