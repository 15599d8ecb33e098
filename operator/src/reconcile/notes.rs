//! What the operator remembers of a model between passes. Losing it costs only time.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::backoff::Backoff;
use crate::collective::Inquiries;
use crate::inspect::remote::RemoteFetch;

#[derive(Default)]
pub struct Notes {
    uid: Option<String>,
    pub backoff: Backoff,
    pub(super) fetch: Option<Box<RemoteFetch>>,
    pub(super) inquiries: Inquiries,
    /// Since when a rollout has seemed to be stuck.
    pub(super) doubt: Option<Instant>,
    /// A pod finds no node, so GPUs that come free are news.
    pub(super) is_waiting: bool,
    /// The reason of the Progressing condition.
    pub(super) state: Option<String>,
}

/// By `NAMESPACE/NAME`.
#[derive(Default)]
pub struct Notebook(Mutex<HashMap<String, Notes>>);

impl Notes {
    /// What one resource's token opened is never shown to the next resource of that name.
    pub(super) fn are_about(&mut self, uid: Option<&str>) {
        if self.uid.as_deref() != uid {
            *self = Self { uid: uid.map(str::to_owned), ..Self::default() };
        }
    }
}

impl Notebook {
    /// While its notes are out, a model counts as waiting, or it could miss GPUs that come free meanwhile.
    pub fn take(&self, key: &str) -> Notes {
        let mut pages = self.pages();
        let page = pages.entry(key.to_owned()).or_default();
        mem::replace(page, Notes { is_waiting: true, state: page.state.clone(), ..Notes::default() })
    }

    pub fn put_back(&self, key: String, notes: Notes) {
        self.pages().insert(key, notes);
    }

    pub fn forget(&self, key: &str) {
        self.pages().remove(key);
    }

    pub fn waiting(&self) -> Vec<String> {
        self.pages().iter().filter(|(_, notes)| notes.is_waiting).map(|(key, _)| key.clone()).collect()
    }

    /// How many models are in each state.
    pub fn census(&self) -> BTreeMap<String, i64> {
        let mut census = BTreeMap::new();
        for state in self.pages().values().filter_map(|notes| notes.state.clone()) {
            *census.entry(state).or_default() += 1;
        }
        census
    }

    fn pages(&self) -> MutexGuard<'_, HashMap<String, Notes>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
