//! Counts a model's replicas, which are pods or groups, against those that it should have.

use crate::observe::Observed;
use crate::pods::{ModelPod, Stage};
use crate::reason::{Cause, Reason};
use crate::rollout::is_quota_refusal;

#[derive(Default)]
pub struct ReplicaCounts {
    pub wanted: i32,
    /// Replicas of the current template, and of earlier ones.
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
        let Some((template, wanted)) = observed.desired() else { return Self::default() };
        let replicas = observed.replicas();
        let (current, outdated): (Vec<&ModelPod>, Vec<_>) =
            replicas.iter().partition(|pod| pod.is_made_from(&template));

        let mut counts = Self {
            wanted,
            current: Count::of(&current),
            outdated: Count::of(&outdated),
            unschedulable: current.iter().filter(|pod| pod.is_active()).find_map(|pod| pod.unschedulable.clone()),
            ..Self::default()
        };
        // Failures count only while replicas are missing, because an evicted pod stays after it has been replaced.
        if counts.current.ready < counts.wanted {
            // By a quota or a policy. If a new pod is starting, a Deployment's refusal may be of an earlier
            // template's.
            let is_starting = counts.current.existing > counts.current.ready;
            let refusal = observed.refusal().filter(|_| !is_starting || observed.desired_groups.is_some());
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
