//! Follows the pods that are starting, for `status.download` and for the progress deadline.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use shardwright_crds::Download;
use tokio::sync::watch;

use crate::pods::ContainerRun;
use crate::readyz;

/// Each new figure is a write of the status, so a long start is asked less often.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Progress {
    download: Option<Download>,
    /// When the pod's answer last changed. `None` while it gives none.
    moved_at: Option<Instant>,
}

/// Each pod is asked in a background task, so that none can hold up a reconcile.
#[derive(Default)]
pub struct Downloads(HashMap<ContainerRun, watch::Receiver<Progress>>);

impl Downloads {
    /// Starts asking each new member of `starting`, and drops those that have left it. `wake` is called on a new figure.
    pub fn track(&mut self, starting: HashSet<&ContainerRun>, wake: impl Fn() + Clone + Send + 'static) {
        self.0.retain(|process, _| starting.contains(process));
        for process in starting {
            self.0.entry(process.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(Progress::default());
                tokio::spawn(follow(process.address, sender, wake.clone()));
                receiver
            });
        }
    }

    pub fn most_left(&self) -> Option<Download> {
        let downloads = self.0.values().filter_map(|progress| progress.borrow().download);
        downloads.max_by_key(|each| (each.total_bytes - each.done_bytes, each.seconds_left))
    }

    /// When a starting pod last got further. One that we cannot reach is trusted: its runtime exits if it stalls.
    pub fn moved_at(&self) -> Option<Instant> {
        self.0.values().map(|progress| progress.borrow().moved_at.unwrap_or_else(Instant::now)).max()
    }
}

async fn follow(address: SocketAddr, progress: watch::Sender<Progress>, wake: impl Fn()) {
    let (mut pause, mut last_answer, mut moved_at) = (FIRST_PAUSE, None, None);
    while tokio::time::timeout(pause, progress.closed()).await.is_err() {
        pause = (pause * 2).min(LONGEST_PAUSE);
        let mut answer = readyz::get(address).await.ok().map(|(_, body)| body);
        let download = answer.as_ref().and_then(unfinished_download);
        // The estimate also changes while nothing arrives.
        if let Some(Value::Object(weights)) = answer.as_mut().and_then(|answer| answer.get_mut("weights")) {
            weights.remove("secondsLeft");
        }
        if answer != last_answer {
            moved_at = answer.as_ref().map(|_| Instant::now());
            last_answer = answer;
        }
        if progress.send_replace(Progress { download, moved_at }).download != download {
            wake();
        }
    }
}

/// Integers in Kubernetes are signed, and these come from a pod.
fn unfinished_download(answer: &Value) -> Option<Download> {
    let download = Download::deserialize(&answer["weights"]).ok()?;
    i64::try_from(download.total_bytes.max(download.seconds_left.unwrap_or(0))).ok()?;
    (download.done_bytes < download.total_bytes).then_some(download)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_download_that_is_under_way_and_fits_a_status_is_taken() {
        let of =
            |done: u64, total: u64| unfinished_download(&json!({"weights": {"doneBytes": done, "totalBytes": total}}));
        assert_eq!(of(1, 2), Some(Download { done_bytes: 1, total_bytes: 2, seconds_left: None }));
        assert_eq!([of(2, 2), of(3, 2), of(1, u64::MAX), unfinished_download(&json!([]))], [None; 4]);
    }
}
