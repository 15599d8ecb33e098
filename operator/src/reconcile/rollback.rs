//! What runs while the spec does not: the revision from before a rejected edit, or the last one that was Ready.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use shardwright_crds::{GroupSettings, InferenceModelSpec, Plan, PodSettings, Revision};

use super::Reconciler;
use crate::build::topology_key;
use crate::claim::{Access, Claim, ClaimRef};
use crate::history::{pods_digest, template_of};
use crate::names::{ADAPTERS_VOLUME, DRAFT_VOLUME};
use crate::observe::Claims;
use crate::pods::ModelPod;
use crate::reason::{Cause, Reason, Unplanned};
use crate::references;
use crate::rollout::deadline::{self, Clock};
use crate::status::{self, Outcome, ReplicaCounts};

impl Reconciler<'_> {
    /// Why the spec does not run, if it was rolled back.
    pub(super) fn rolled_back(&mut self) -> Option<Cause> {
        self.history.rolled_back(&self.plan_input().spec_digest(), self.spec.rollout.as_ref())
    }

    /// Passes the verdict on, unless it is for an edit whose pods have failed.
    pub(super) async fn roll_back_if_failed(&mut self, verdict: Result<Plan, Unplanned>) -> Result<Plan, Unplanned> {
        let earlier = self.state.clock.take();
        let Some(running) = self.history.unproven().map(pods_digest) else { return verdict };
        let now = Instant::now();
        let (running, mut clock) =
            earlier.filter(|(of, _)| *of == running).unwrap_or((running, Clock::start(&self.observed.replicas(), now)));
        let checked = self.check_rollout(&mut clock, now);
        // A new plan may mend the failure, as when a pod has measured less GPU memory than was planned.
        let is_superseded = match &verdict {
            Ok(plan) => pods_digest(plan) != running && !self.state.was_refused,
            Err(unplanned) => unplanned.cause.reason == Reason::Inspecting,
        };
        match checked {
            ControlFlow::Break(failure) if !is_superseded && self.can_go_back().await => {
                self.history.roll_back(failure, self.spec.rollout.as_ref());
            }
            checked => {
                self.requeue(Some(checked.continue_value().unwrap_or(references::RETRY)));
                self.state.clock = Some((running, clock));
            }
        }
        self.rolled_back().map_or(verdict, |cause| Err(cause.into()))
    }

    /// GitOps tools prune what only the earlier spec named. The edit's pods may yet start, but those never would.
    async fn can_go_back(&self) -> bool {
        let Some(revision) = self.history.ready.first() else { return false };
        let template = self.builder(&revision.plan).pod_template(revision);
        let still_serves = self.observed.replicas().iter().any(|pod| pod.is_ready() && pod.is_made_from(&template));
        let (pod, client) = (template.spec.unwrap_or_default(), &self.context.client);
        still_serves || references::exist_for(&pod, client, self.observed.namespace()).await
    }

    fn check_rollout(&self, clock: &mut Clock, now: Instant) -> ControlFlow<Cause, Duration> {
        let (observed, counts) = (&*self.observed, ReplicaCounts::of(self.observed));
        // The cache may still have the Deployment from before the edit, whose pods say nothing about it.
        let desired =
            observed.desired().filter(|_| self.history.unproven().is_some_and(|plan| observed.has_applied(plan)));
        let (template, replicas) = (desired.as_ref().map(|(template, _)| template), observed.replicas());
        let pods = Vec::from_iter(replicas.iter().filter(|pod| template.is_some_and(|each| pod.is_made_from(each))));
        // A partly scheduled group starts its members anew after each release, which is no progress.
        let can_move = observed.desired_groups.is_none() || pods.iter().any(|group| group.node.is_some());

        // GPUs can take hours to come. Waiting costs nothing if all replicas serve, or if going back would wait too.
        let reason = status::progress_reason(&observed.status);
        let awaits_gpus =
            [Reason::WaitingForGpus, Reason::WaitingForNode].iter().any(|each| reason.as_deref() == Some(each.name()));
        let all_serve = counts.current.ready + counts.outdated.ready >= counts.wanted;
        let is_draining = replicas.iter().any(ModelPod::is_draining);

        let seconds = self.spec.rollout.as_ref().and_then(|rollout| rollout.progress_deadline_seconds);
        let rollout = deadline::Rollout {
            pods,
            failure: template.and(counts.failure.as_ref().or(counts.quota_wait.as_ref())),
            moved_at: self.state.downloads.moved_at().filter(|_| can_move),
            is_paused: counts.wanted == 0 || (awaits_gpus && (all_serve || !self.has_room_to_go_back())) || is_draining,
            deadline: Duration::from_secs(seconds.unwrap_or(deadline::DEFAULT_SECONDS).into()),
        };
        clock.check(&rollout, now)
    }

    fn has_room_to_go_back(&self) -> bool {
        let Some(revision @ Revision { plan, .. }) = self.history.ready.first() else { return false };
        let (input, fleet) = (self.plan_input(), &self.context.watch.cache().fleet);
        let pool = fleet.device_sets().filter(|(node, devices)| devices.serves(plan, node));
        let spec =
            InferenceModelSpec { group: group_of(&template_of(revision).unwrap_or_default()), ..self.spec.clone() };
        plan.gpu_request.is_none() || fleet.room_on(&spec, plan, pool, |held| input.owns(held)).replicas() > 0
    }

    /// If the spec's own plan was not applied, applies the running revision: that finishes a rollback, follows
    /// `replicas`, and undoes hand edits.
    pub(super) async fn keep_running(&mut self, outcome: &Outcome) -> kube::Result<()> {
        let Some(revision) = self.history.running.clone() else { return Ok(()) };
        let is_rejected = match outcome {
            Outcome::Unplanned(cause) => !cause.reason.is_undecided(),
            Outcome::Blocked(plan, _) if *plan != revision.plan => false,
            _ => return Ok(()),
        };
        let template = template_of(&revision).unwrap_or_default();
        let group = group_of(&template);
        let pod = template.spec.unwrap_or_default();
        // Its pods may still have a claim that cannot be read now. It then counts as one that any node can mount.
        let [model, draft] =
            claims_of(&pod).map(|claim| Claim::get(claim, 1, &self.context.client, self.observed.namespace()));
        let claims = Claims { model: model.await.ok().flatten(), draft: draft.await.ok().flatten() };
        let is_for_one_pod = claims.model.iter().chain(&claims.draft).any(|claim| claim.access == Access::OnePod);
        let most = if is_for_one_pod { 1 } else { i32::MAX };
        let spec = InferenceModelSpec {
            replicas: self.replicas_of(&revision, is_rejected).min(most),
            rollout: None,
            group,
            pod: placement_of(&pod),
            ..self.spec.clone()
        };
        let mut running = Reconciler {
            context: self.context,
            observed: self.observed,
            facts: self.facts,
            history: self.history,
            state: self.state,
            spec: &spec,
            desired_replicas: spec.replicas,
            source: self.source,
            claims,
            retry_after: self.retry_after,
        };
        let repaired = running.repair(&revision).await;
        self.retry_after = running.retry_after;
        repaired
    }

    /// Pods that cannot run their plan would crash for ever and hold GPUs, so they are scaled to 0.
    fn replicas_of(&self, Revision { plan, .. }: &Revision, is_rejected: bool) -> i32 {
        // What the pods of a failed edit measured does not stop the revision that is restored.
        let is_restored = self.history.was_ready(plan) && plan.spec_digest != self.plan_input().spec_digest();
        if is_restored
            || !self.plan_input().is_ruled_out(plan)
            || self.observed.replicas().iter().any(ModelPod::is_ready)
        {
            return self.desired_replicas;
        }
        if is_rejected { 0 } else { ReplicaCounts::of(self.observed).wanted }
    }
}

/// The spec that `pod` was made from is gone, so where it may run is read from the pod itself.
fn placement_of(pod: &PodSpec) -> PodSettings {
    PodSettings {
        node_selector: pod.node_selector.clone().unwrap_or_default(),
        tolerations: pod.tolerations.clone().unwrap_or_default(),
        affinity: pod.affinity.clone(),
        ..Default::default()
    }
}

/// What an earlier revision's groups ask of their nodes' labels.
fn group_of(template: &PodTemplateSpec) -> Option<GroupSettings> {
    Some(GroupSettings { topology_key: topology_key(template), ..Default::default() })
}

/// The model's, and the draft model's.
fn claims_of(pod: &PodSpec) -> [Option<ClaimRef<'_>>; 2] {
    [false, true].map(|is_draft| {
        let of_sources = pod.volumes.iter().flatten().filter(|volume| !volume.name.starts_with(ADAPTERS_VOLUME));
        let mut own = of_sources.filter(|volume| (volume.name == DRAFT_VOLUME) == is_draft);
        let claim = own.find_map(|volume| volume.persistent_volume_claim.as_ref())?;
        Some(ClaimRef { name: &claim.claim_name, read_only: claim.read_only == Some(true) })
    })
}
