//! `spec.adapters`. The plan has only [`room`] for them. Pods follow a [`list`] in a Secret, and give [`reports`].

mod list;
mod reports;
mod room;
mod status;

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use shardwright_crds::{Adapter, AdapterState, AdapterStatus};

use crate::names::{ADAPTERS_CHANGED_AT, FIELD_MANAGER};
use crate::observe::Observed;
pub use list::ListInput;
use list::{Written, revision_digest};
use reports::Reports;
pub use room::room;
pub use status::condition;

/// Secrets and claims are not watched, so they are read again this often.
const REFRESH: Duration = Duration::from_secs(60);
const REFRESH_AFTER_PROBLEM: Duration = Duration::from_secs(5);
/// A kubelet may hear of the annotation before it hears of the Secret, so pods that are behind are annotated again.
const ANNOTATE_INTERVAL: Duration = Duration::from_secs(2);
const ANNOTATIONS: u32 = 4;

/// What is kept of one model's adapters between reconciles.
#[derive(Default)]
pub struct Adapters {
    /// The digest of what the list was last made from, and when it is due again.
    synced: Option<(String, Instant)>,
    written: Written,
    /// Why the list cannot be written.
    failure: Option<String>,
    reports: Reports,
    /// How many more times to annotate the pods, and from when.
    annotations: Option<(u32, Instant)>,
}

impl Adapters {
    /// Brings the list up to date. Returns when to call again.
    pub async fn sync(
        &mut self,
        input: ListInput<'_>,
        client: &Client,
        wake: impl Fn() + Clone + Send + 'static,
    ) -> kube::Result<Option<Duration>> {
        let (digest, now) = (input.digest(), Instant::now());
        if !self.synced.as_ref().is_some_and(|(of, due)| *of == digest && now < *due) {
            (self.written, self.failure) = match input.write().await? {
                Ok(written) => (written, None),
                Err(failure) => (Written::default(), Some(failure)),
            };
            let has_problem = self.failure.is_some() || !self.written.problems.is_empty();
            self.synced = Some((digest, now + if has_problem { REFRESH_AFTER_PROBLEM } else { REFRESH }));
            self.annotations = self.written.has_changed.then_some((ANNOTATIONS, now)).or(self.annotations);
        }
        self.reports.track(input.observed.serving().collect(), &self.written.entries, wake);

        if let Some((left, _)) = self.annotations.take_if(|(_, due)| *due <= now)
            && (left == ANNOTATIONS || self.reports.is_behind())
        {
            annotate_pods(input.observed, client).await;
            self.annotations = (left > 1).then_some((left - 1, now + ANNOTATE_INTERVAL));
        }
        let refresh = self.synced.as_ref().filter(|_| !input.spec.adapters.is_empty()).map(|(_, due)| *due);
        Ok(refresh.into_iter().chain(self.annotations.map(|(_, due)| due)).min().map(|due| due - now))
    }

    pub fn statuses(&self, adapters: &[Adapter], observed: &Observed) -> Vec<AdapterStatus> {
        let answers = self.reports.answers();
        let assess = |adapter: &Adapter| {
            let (name, revision_digest) = (adapter.name.clone(), revision_digest(adapter, observed));
            let mut stored = observed.status.adapters.iter();
            let stored =
                stored.find(|stored| stored.name == name && stored.revision_digest == revision_digest).cloned();
            let new =
                AdapterStatus { name, state: AdapterState::Pending, message: None, commit: None, revision_digest };
            // What kept it away may have been mended while no pod ran.
            let stored = stored.map_or(new.clone(), |stored| match stored.state {
                AdapterState::Unavailable if answers.is_empty() => AdapterStatus { commit: stored.commit, ..new },
                _ => stored,
            });
            status::assess(stored, self.written.problems.get(&adapter.name).or(self.failure.as_ref()), &answers)
        };
        adapters.iter().map(assess).collect()
    }
}

/// A kubelet refreshes a pod's Secret about once a minute, but at once when the pod changes.
async fn annotate_pods(observed: &Observed, client: &Client) {
    let pods = Api::<Pod>::namespaced(client.clone(), observed.namespace());
    let patch = Patch::Merge(json!({"metadata": {"annotations": {ADAPTERS_CHANGED_AT: Timestamp::now().to_string()}}}));
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..Default::default() };
    for pod in observed.pods.iter().filter(|pod| pod.is_active() && pod.process.is_some()) {
        if let Err(error) = pods.patch_metadata(&pod.name, &params, &patch).await {
            tracing::warn!("{}: pod {} may take a minute to see its adapters: {error}", observed.key, pod.name);
        }
    }
}
