//! Counts a model's pods against its Deployment.

use crate::observe::Observed;
use crate::owned::replica_failure;
use crate::pods::{ModelPod, Stage};
use crate::reason::{Cause, Reason};
use crate::rollout::is_quota_refusal;

#[derive(Default)]
pub struct ReplicaCounts {
    pub wanted: i32,
    /// Pods of the Deployment's template, and of earlier ones.
    pub current: Count,
    pub outdated: Count,
    /// The scheduler's message, if it finds no node for a pod.
    pub unschedulable: Option<String>,
    pub failure: Option<Cause>,
    /// A full quota refuses a pod. That is no failure while old pods have yet to go.
    pub quota_wait: Option<Cause>,
    /// A pod that its node stopped. That is no failure, since another takes its place.
    pub eviction: Option<Cause>,
}

#[derive(Default)]
pub struct Count {
    pub existing: i32,
    pub ready: i32,
}

impl ReplicaCounts {
    pub fn of(observed: &Observed) -> Self {
        let Some(deployment) = &observed.deployment else { return Self::default() };
        let Some(spec) = &deployment.spec else { return Self::default() };
        let (current, outdated): (Vec<&ModelPod>, Vec<_>) =
            observed.pods.iter().partition(|pod| pod.is_made_from(&spec.template));

        let mut counts = Self {
            wanted: spec.replicas.unwrap_or(1),
            current: Count::of(&current),
            outdated: Count::of(&outdated),
            unschedulable: current.iter().filter(|pod| pod.is_active()).find_map(|pod| pod.unschedulable.clone()),
            ..Self::default()
        };
        // Failures count only while replicas are missing, because an evicted pod stays after it has been replaced.
        if counts.current.ready < counts.wanted {
            // By a quota or a policy. If a new pod is starting, the refusal may be of an earlier template's.
            let is_starting = counts.current.existing > counts.current.ready;
            let refusal = replica_failure(deployment).filter(|_| !is_starting);
            let mut refused = refusal.map(|why| Reason::AdmissionDenied.because(why));
            let has_old_pods = outdated.iter().any(|pod| pod.stage != Stage::Finished);
            counts.quota_wait = refused.take_if(|refused| has_old_pods && is_quota_refusal(&refused.message));
            let failure_of =
                |stage| current.iter().filter(|pod| pod.stage == stage).find_map(|pod| pod.failure.clone());
            counts.failure = refused.or_else(|| failure_of(Stage::Starting));
            counts.eviction = failure_of(Stage::Finished).map(|cause| Reason::PodEvicted.because(cause.message));
        }
        counts
    }

    pub fn is_complete(&self) -> bool {
        self.current.ready == self.wanted && self.current.existing == self.wanted && self.outdated.existing == 0
    }

    /// Whether the current pods have taken over the traffic, even if some still wait for a node.
    pub fn has_rolled_out(&self) -> bool {
        self.current.ready > 0 && (self.current.ready >= self.wanted || self.outdated.existing == 0)
    }

    pub fn summary(&self) -> String {
        format!("Replicas ready: {} of {}.", self.current.ready, self.wanted)
    }
}

impl Count {
    fn of(pods: &[&ModelPod]) -> Self {
        let count = |test: fn(&ModelPod) -> bool| pods.iter().filter(|pod| test(pod)).count() as i32;
        Self { existing: count(ModelPod::is_active), ready: count(ModelPod::is_ready) }
    }
}
