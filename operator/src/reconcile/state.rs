//! What the operator keeps in memory about each model between reconciles. All of it can be rebuilt after a restart.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::adapters::Adapters;
use crate::backoff::Backoff;
use crate::collective::CollectiveModes;
use crate::downloads::Downloads;
use crate::inspect::remote::RemoteFetch;
use crate::rollout::deadline::Clock;
use crate::scaling::{Demand, Scaler};

#[derive(Default)]
pub struct ModelState {
    uid: Option<String>,
    pub backoff: Backoff,
    pub(super) reads: Option<Box<Reads>>,
    pub(super) collective_modes: CollectiveModes,
    pub(super) downloads: Downloads,
    pub(super) scaler: Option<Scaler>,
    pub(super) demand: Demand,
    pub(super) adapters: Option<Box<Adapters>>,
    /// Since when a model on the gateway has been unable to start any pod, for a cause that may pass.
    pub(super) short_since: Option<Instant>,
    /// For an edit that could still be rolled back, with the digest of its pods.
    pub(super) clock: Option<(String, Clock)>,
    /// The API server did not take the last plan, so the Deployment still has an earlier one.
    pub(super) was_refused: bool,
    /// When the rollout's new pod was first seen to be unschedulable.
    pub(super) stuck_since: Option<Instant>,
    /// Since when each group, by name, has been in a state that is timed.
    pub(super) group_waits: HashMap<(String, Wait), Instant>,
    /// Since when a StatefulSet has lacked a pod.
    pub(super) lacks_pod_since: Option<Instant>,
    /// The uid of a StatefulSet that was refused a pod, and why.
    pub(super) group_refusal: Option<(String, String)>,
    /// A pod is unschedulable, so the model is reconciled whenever GPUs are freed.
    pub(super) is_waiting: bool,
    /// The model has served, and now all its pods wait for a node.
    pub(super) is_without_nodes: bool,
    /// The reason of the Progressing condition.
    pub(super) progress_reason: Option<String>,
}

/// How far the reading of a spec's sources has come.
#[derive(Default)]
pub(super) struct Reads {
    pub spec_digest: String,
    /// These are not read again while the other is waited for.
    pub done: Vec<Checkpoint>,
    pub fetch: Option<RemoteFetch>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Checkpoint {
    Model,
    Draft,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Wait {
    PartlyScheduled,
    /// Released, and all its pods have gone.
    Released,
}

/// By `NAMESPACE/NAME`.
#[derive(Default)]
pub struct ModelStates(Mutex<HashMap<String, ModelState>>);

impl ModelState {
    /// A new resource with an old name starts empty, so that it never sees what the old one's token fetched.
    /// Returns whether there was an old one.
    pub(super) fn reset_if_replaced(&mut self, uid: Option<&str>) -> bool {
        self.uid.as_deref() != uid
            && mem::replace(self, Self { uid: uid.map(str::to_owned), ..Self::default() }).uid.is_some()
    }
}

impl ModelStates {
    /// Takes the state out for a reconcile. Meanwhile the model counts as waiting, so that it misses no freed GPUs.
    pub fn take(&self, key: &str) -> ModelState {
        let mut states = self.lock();
        let slot = states.entry(key.to_owned()).or_default();
        let (progress_reason, is_without_nodes) = (slot.progress_reason.clone(), slot.is_without_nodes);
        mem::replace(slot, ModelState { is_waiting: true, progress_reason, is_without_nodes, ..ModelState::default() })
    }

    pub fn put_back(&self, key: String, state: ModelState) {
        self.lock().insert(key, state);
    }

    pub fn forget(&self, key: &str) {
        self.lock().remove(key);
    }

    pub fn waiting(&self) -> Vec<String> {
        self.lock().iter().filter(|(_, state)| state.is_waiting).map(|(key, _)| key.clone()).collect()
    }

    /// How many models have each reason of the Progressing condition.
    pub fn count_by_reason(&self) -> BTreeMap<String, i64> {
        let mut counts = BTreeMap::new();
        for progress_reason in self.lock().values().filter_map(|state| state.progress_reason.clone()) {
            *counts.entry(progress_reason).or_default() += 1;
        }
        counts
    }

    pub fn count_without_nodes(&self) -> i64 {
        self.lock().values().map(|state| i64::from(state.is_without_nodes)).sum()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, ModelState>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
