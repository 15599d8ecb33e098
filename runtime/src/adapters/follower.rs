//! Follows the file of `--lora-modules-file`. Each adapter that it lists is loaded by a task of its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardwright_api::ListedAdapter;
use shardwright_loader::{AdapterError, AdapterSource, HubOptions, LoraAdapter, LoraBase};
use shardwright_protocol::{AdapterEntry, AdapterReport, AdapterState};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::entry::{FETCHES, NO_ROOM, report, source};
use super::list_file;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The wait before another attempt doubles from the first to the longest.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

type Outcome = Result<(LoraAdapter, Option<String>), AdapterError>;

pub struct Follower {
    /// None if the plan has no room for adapters.
    base: Option<Arc<LoraBase>>,
    options: HubOptions,
    /// The base's names, and those of the command line's adapters.
    taken_names: Vec<String>,
    /// In the file's order.
    listed: Vec<Listed>,
    attempts: JoinSet<Outcome>,
    fetches: Arc<Semaphore>,
}

struct Listed {
    entry: AdapterEntry,
    report: AdapterReport,
    served: Option<Served>,
    attempt: Option<AbortHandle>,
    /// What the last attempt waited before it began.
    backoff: Duration,
}

/// The version that requests get. It may be of an earlier entry.
struct Served {
    entry: AdapterEntry,
    commit: Option<String>,
    weights: Arc<LoraAdapter>,
}

impl Served {
    /// Credentials do not count, and neither does pinning the commit that it has.
    fn is_of(&self, entry: &AdapterEntry) -> bool {
        let is_pinned = entry.revision.is_some() && entry.revision == self.commit;
        (&entry.model, &entry.id) == (&self.entry.model, &self.entry.id)
            && (is_pinned || entry.revision == self.entry.revision)
    }
}

impl Follower {
    pub fn new(base: Option<Arc<LoraBase>>, options: HubOptions, taken_names: Vec<String>) -> Self {
        // It tries again by itself, and reports the cause meanwhile.
        let options = HubOptions { fails_fast: true, ..options };
        let (listed, attempts, fetches) = (Vec::new(), JoinSet::new(), Arc::new(Semaphore::new(FETCHES)));
        Self { base, options, taken_names, listed, attempts, fetches }
    }

    /// Never returns. It calls `publish` after each poll and each attempt, and drops `tried` once no adapter is at its
    /// first attempt.
    pub async fn follow(mut self, file: PathBuf, publish: impl Fn(Vec<ListedAdapter>), tried: oneshot::Sender<()>) {
        let (mut polls, mut tried, mut last_failure) = (interval(POLL_INTERVAL), Some(tried), None);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = polls.tick() => {
                    let path = file.clone();
                    let entries = tokio::task::spawn_blocking(move || list_file::read(&path)).await;
                    let outcome = entries.unwrap_or_else(|error| Err(error.into())).map(|entries| self.list(entries));
                    let failure = outcome.err().map(|error| format!("{error:#}"));
                    if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                        tracing::error!("the adapters stay as they are, as {} cannot be used: {cause}", file.display());
                    }
                    last_failure = failure;
                }
                Some(ended) = self.attempts.join_next_with_id() => match ended {
                    Ok((task, outcome)) => self.settle(task, outcome),
                    Err(error) => self.settle(error.id(), Err(AdapterError::Refused(error.into()))),
                },
            }
            let listed = |Listed { report, served, .. }: &Listed| ListedAdapter {
                report: report.clone(),
                weights: served.as_ref().map(|served| served.weights.clone()),
            };
            publish(self.listed.iter().map(listed).collect());
            tried.take_if(|_| self.listed.iter().all(|each| each.report.state != AdapterState::Loading));
        }
    }

    fn list(&mut self, entries: Vec<AdapterEntry>) {
        let mut earlier = HashMap::<_, _>::from_iter(self.listed.drain(..).map(|each| (each.entry.name.clone(), each)));
        for entry in entries {
            let listed = match earlier.remove(&entry.name) {
                Some(same) if same.entry == entry => same,
                changed => {
                    changed.iter().flat_map(|old| &old.attempt).for_each(AbortHandle::abort);
                    self.begin(entry, changed.and_then(|old| old.served))
                }
            };
            self.listed.push(listed);
        }
        for (name, removed) in earlier {
            removed.attempt.iter().for_each(AbortHandle::abort);
            tracing::info!("the adapter {name} is removed");
        }
    }

    fn begin(&mut self, entry: AdapterEntry, served: Option<Served>) -> Listed {
        let loading = report(&entry, AdapterState::Loading, None, None);
        let mut listed = Listed { entry, report: loading, served, attempt: None, backoff: Duration::ZERO };
        if let Some(served) = listed.served.as_ref().filter(|served| served.is_of(&listed.entry)) {
            listed.report = report(&listed.entry, AdapterState::Ready, served.commit.clone(), None);
        } else if self.taken_names.contains(&listed.entry.name) {
            listed.refuse("that name means the base model, or an adapter of --lora-modules");
        } else {
            self.attempt(&mut listed);
        }
        listed
    }

    fn attempt(&mut self, listed: &mut Listed) {
        let Some(base) = self.base.clone() else { return listed.refuse(NO_ROOM) };
        let source = source(&listed.entry, self.options.clone());
        listed.attempt = Some(self.attempts.spawn(load(source, base, self.fetches.clone(), listed.backoff)));
    }

    /// The outcome of a task whose entry has changed meanwhile is dropped.
    fn settle(&mut self, task: tokio::task::Id, outcome: Outcome) {
        let is_own = |listed: &Listed| listed.attempt.as_ref().is_some_and(|attempt| attempt.id() == task);
        let Some(index) = self.listed.iter().position(is_own) else { return };
        let mut listed = Listed { attempt: None, ..self.listed.remove(index) };
        match outcome {
            Ok((weights, commit)) => {
                tracing::info!("the adapter {} is ready", listed.entry.name);
                listed.report = report(&listed.entry, AdapterState::Ready, commit.clone(), None);
                listed.served = Some(Served { entry: listed.entry.clone(), commit, weights: weights.into() });
            }
            Err(error @ AdapterError::Refused(_)) => listed.refuse(&error.to_string()),
            Err(error @ AdapterError::Unavailable(_)) => {
                listed.backoff = (2 * listed.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
                let (name, seconds) = (&listed.entry.name, listed.backoff.as_secs());
                tracing::warn!("the adapter {name} is unavailable, and is tried again in {seconds} s: {error}");
                listed.report = report(&listed.entry, AdapterState::Unavailable, None, Some(&error.to_string()));
                self.attempt(&mut listed);
            }
        }
        self.listed.insert(index, listed);
    }
}

impl Listed {
    fn refuse(&mut self, cause: &str) {
        self.report = report(&self.entry, AdapterState::Refused, None, Some(cause));
        tracing::warn!(
            "the adapter {} is refused: {}",
            self.entry.name,
            self.report.message.as_deref().unwrap_or(cause)
        );
    }
}

async fn load(source: AdapterSource, base: Arc<LoraBase>, fetches: Arc<Semaphore>, backoff: Duration) -> Outcome {
    sleep(backoff).await;
    let _permit = fetches.acquire().await;
    source.load(&base).await
}
