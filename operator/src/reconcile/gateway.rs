//! Offers a model through the gateway, and tells the requests that wait there if no pod will come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reconciler;
use crate::build::{key_variables, served_names, served_names_of};
use crate::history::container_of;
use crate::pods::ModelPod;
use crate::reason::{Cause, Reason};
use crate::routing::{WakeTarget, with_adapters};
use crate::status::{self, Outcome, ReplicaCounts};

/// How long a pod may lack GPUs or quota before requests are told so. Those of a pod that has just gone take up to 10 s
/// to be given out again.
const SHORTAGE_WAIT: Duration = Duration::from_secs(15);
/// How long they wait for the rollback of a failed edit, which brings other pods.
const ROLLBACK_WAIT: Duration = Duration::from_secs(30);

impl Reconciler<'_> {
    /// Returns the model's names on the gateway, and its Routed condition.
    pub(super) fn offer(&mut self, outcome: &Outcome) -> (Vec<String>, Option<(bool, Cause)>) {
        let (routing, key) = (&self.context.routing, self.observed.key.clone());
        if self.spec.gateway.is_none() {
            routing.withdraw(&key);
            return (Vec::new(), None);
        }
        // The names and the key are those of the pods, which a rejected edit leaves as they are.
        let (mut names, variables) = match self.history.running.as_ref().and_then(container_of) {
            Some(running) => (served_names_of(&running), running.env.unwrap_or_default()),
            None => (served_names(&self.observed.metadata, self.spec, self.source), key_variables(self.spec)),
        };
        // Until an edit has proven itself, the old pods serve, and a rollback may need their names back.
        let last_ready = self.history.unproven().and(self.history.ready.first()).and_then(container_of);
        names.extend(last_ready.iter().flat_map(served_names_of));
        let (demand, wake) = (self.state.demand.clone(), Arc::new(self.context.watch.waker(&key)));
        routing.waker.set(&key, Some(WakeTarget { variables, demand, failure: self.start_failure(outcome), wake }));

        let (granted, condition) = routing.claim(&key, with_adapters(names, self.spec));
        let no_gateway = "No gateway runs. Set gateway.enabled in the chart.";
        (
            granted,
            Some(if self.context.settings.gateway {
                condition
            } else {
                (false, Reason::NoGateway.because(no_gateway))
            }),
        )
    }

    fn start_failure(&mut self, outcome: &Outcome) -> Option<Cause> {
        let (counts, short_since) = (ReplicaCounts::of(self.observed), self.state.short_since.take());
        if counts.current.ready + counts.outdated.ready > 0 {
            return None;
        }
        if self.desired_replicas == 0 && self.observed.desired().is_some() {
            let stopped = Reason::ScaledToZero.because("Its replicas are 0, and only a model with `scaling` wakes.");
            return self.spec.scaling.is_none().then_some(stopped);
        }
        if counts.wanted == 0 {
            return match outcome {
                Outcome::Blocked(_, cause) => Some(cause.clone()),
                Outcome::Unplanned(cause) => (cause.reason != Reason::Inspecting).then(|| cause.clone()),
                _ => None,
            };
        }
        let replicas = self.observed.replicas();
        let has_no_node =
            counts.unschedulable.is_some() && !replicas.iter().any(|pod| pod.is_active() && pod.node.is_some());
        let may_yet_serve = |pod: &ModelPod| pod.is_active() && pod.process.is_some() && pod.failure.is_none();
        let (cause, patience) = match counts.failure.clone() {
            _ if replicas.iter().any(may_yet_serve) => return None,
            Some(cause) if self.history.unproven().is_some() => (cause, ROLLBACK_WAIT),
            Some(cause) if matches!(cause.reason, Reason::AdmissionDenied | Reason::GpuMemoryInUse) => {
                (cause, SHORTAGE_WAIT)
            }
            Some(cause) => return Some(cause),
            None => (has_no_node.then(|| status::in_progress(outcome, &counts))?, SHORTAGE_WAIT),
        };
        // A model that wakes just as it went to sleep waits for what its own last pod holds.
        let is_draining = replicas.iter().any(ModelPod::is_draining);
        self.state.short_since = (!is_draining).then(|| short_since.unwrap_or_else(Instant::now));
        let left = patience.checked_sub(self.state.short_since.map_or(Duration::ZERO, |since| since.elapsed()));
        self.requeue(left);
        left.is_none().then_some(cause)
    }
}
