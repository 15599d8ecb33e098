//! A model's revisions: the one that runs, those that were Ready, and whether the spec was rolled back.
//!
//! A revision is a plan with its pod template as it was first built. A newer operator, or one with other settings,
//! might build another template for the same plan. That would restart the pods, and a rollback would not be whole.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, PodTemplateSpec};
use kube::ResourceExt;
use shardwright_crds::{InferenceModelStatus, Plan, Revision, Rollback, Rollout};

use crate::digest::digest;
use crate::reason::{Cause, Reason};

/// The Deployment's annotations that record its revision.
const BUILT_TEMPLATE: &str = "shardwright.dev/built-template";
const BUILT_FOR: &str = "shardwright.dev/built-for";

/// The newest is for rolling back, and the one before it for undoing an edit that became Ready.
const KEPT_REVISIONS: usize = 2;

#[derive(Clone, Default)]
pub struct History {
    /// What the Deployment or the groups have, or are being returned to.
    pub running: Option<Revision>,
    /// The newest first.
    pub ready: Vec<Revision>,
    pub rollback: Option<Rollback>,
}

impl History {
    /// `has_rolled_out` says that the current replicas have taken over the traffic.
    pub fn of(status: &InferenceModelStatus, deployment: Option<&Deployment>, has_rolled_out: bool) -> Self {
        let mut history =
            Self { running: None, ready: status.ready_revisions.clone(), rollback: status.rollback.clone() };
        let Some(plan) = &status.plan else { return history };
        let applied = of_groups(status).or_else(|| recorded(plan, deployment));
        history.running = applied.clone().or_else(|| history.revision_for(plan, None));
        if let Some(revision) = applied.filter(|_| has_rolled_out) {
            history.ready.retain(|earlier| earlier.plan.spec_digest != plan.spec_digest);
            history.ready.insert(0, revision);
            history.ready.truncate(KEPT_REVISIONS);
        }
        history
    }

    /// `plan` with the template that it had before, if it had one.
    pub fn revision_for(&self, plan: &Plan, deployment: Option<&Deployment>) -> Option<Revision> {
        recorded(plan, deployment).or_else(|| {
            let of_groups = self.running.iter().filter(|running| running.plan.spans_nodes());
            let earlier =
                of_groups.chain(&self.ready).find(|earlier| pods_digest(&earlier.plan) == pods_digest(plan))?;
            Some(Revision { plan: plan.clone(), pod_template: earlier.pod_template.clone() })
        })
    }

    pub fn was_ready(&self, plan: &Plan) -> bool {
        self.ready.iter().any(|revision| revision.plan.spec_digest == plan.spec_digest)
    }

    /// The running plan, if it is of an edit and could still be rolled back.
    pub fn unproven(&self) -> Option<&Plan> {
        let (running, last_ready) = (&self.running.as_ref()?.plan, &self.ready.first()?.plan);
        (running.spec_digest != last_ready.spec_digest).then_some(running)
    }

    pub fn roll_back(&mut self, Cause { reason, message }: Cause, rollout: Option<&Rollout>) {
        let Some(spec_digest) = self.unproven().map(|plan| attempt_digest(&plan.spec_digest, rollout)) else { return };
        self.rollback = Some(Rollback { spec_digest, reason: reason.name().to_owned(), message });
        self.running = self.ready.first().cloned();
    }

    /// Why this spec does not run, if it was rolled back. Any other spec ends the rollback, and may be tried.
    pub fn rolled_back(&mut self, spec_digest: &str, rollout: Option<&Rollout>) -> Option<Cause> {
        self.rollback.take_if(|rollback| rollback.spec_digest != attempt_digest(spec_digest, rollout));
        let Rollback { reason, message, .. } = self.rollback.as_ref()?;
        Some(Reason::RolledBack.because(format!(
            "The spec is not what runs: it failed, and was rolled back to the last revision that was Ready. \
             To try again, edit it or replan. {reason}: {message}"
        )))
    }
}

/// The plan that this spec had when it was Ready, if an edit is being undone. Once another source or branch has been
/// Ready, a return to this one resolves it anew.
pub fn undone_to<'a>(ready: &'a [Revision], spec_digest: &str) -> Option<&'a Plan> {
    let last = &ready.first()?.plan;
    let has_same_sources = |plan: &Plan| {
        let drafts = draft_revision(plan).zip(draft_revision(last));
        plan.revision_digest == last.revision_digest && drafts.is_none_or(|(one, other)| one == other)
    };
    let mut plans = ready.iter().map(|revision| &revision.plan);
    plans.find(|plan| plan.spec_digest == spec_digest && has_same_sources(plan))
}

/// A digest of what chose the files of the draft model, if the pods of `plan` have one.
pub fn draft_revision(plan: &Plan) -> Option<&str> {
    plan.speculation.as_ref()?.draft_revision_digest.as_deref()
}

/// Covers `rollout` too, since a longer deadline or a surge may be all that a failed spec needs.
fn attempt_digest(spec_digest: &str, rollout: Option<&Rollout>) -> String {
    rollout.map_or(spec_digest.to_owned(), |rollout| digest(&(spec_digest, rollout)))
}

pub fn template_of(revision: &Revision) -> Option<PodTemplateSpec> {
    serde_json::from_str(&revision.pod_template).ok()
}

/// The runtime's.
pub fn container_of(revision: &Revision) -> Option<Container> {
    template_of(revision)?.spec?.containers.into_iter().next()
}

pub fn annotations(revision: &Revision) -> BTreeMap<String, String> {
    [(BUILT_FOR.to_owned(), pods_digest(&revision.plan)), (BUILT_TEMPLATE.to_owned(), revision.pod_template.clone())]
        .into()
}

/// `plan` with the Deployment's template, if that was built for it.
pub fn recorded(plan: &Plan, deployment: Option<&Deployment>) -> Option<Revision> {
    let record = Some(deployment?.annotations()).filter(|record| record.get(BUILT_FOR) == Some(&pods_digest(plan)))?;
    let revision = Revision { plan: plan.clone(), pod_template: record.get(BUILT_TEMPLATE)?.clone() };
    template_of(&revision).map(|_| revision)
}

/// Groups have no one object that could record their revision, so the status does.
pub fn of_groups(status: &InferenceModelStatus) -> Option<Revision> {
    let plan = status.plan.clone().filter(Plan::spans_nodes)?;
    let revision = Revision { plan, pod_template: status.desired_groups.as_ref()?.pod_template.clone() };
    template_of(&revision).map(|_| revision)
}

/// Covers every field in which the pods of two plans can differ.
pub fn pods_digest(plan: &Plan) -> String {
    let (what, place) = ((&plan.runtime_image, &plan.commit), (&plan.gpu_request, &plan.node_selector_terms));
    let unshared = digest(&(&plan.spec_digest, plan.version, what, place, plan.shards, plan.max_context_tokens));
    // Earlier releases recorded no nodes, speculation or share, and their digests must stay.
    let unshared = plan.nodes.map_or(unshared.clone(), |nodes| digest(&(unshared, nodes)));
    let unshared = plan.speculation.as_ref().map_or(unshared.clone(), |planned| digest(&(unshared, planned)));
    plan.gpu_share.as_ref().map_or(unshared.clone(), |share| digest(&(unshared, share, plan.memory_fraction)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{LLAMA_8B, a10g, deployment, plan, spec};

    /// The history after each of these specs was applied in turn, and rolled out or not.
    fn after(edits: &[(Value, bool)]) -> (History, Vec<Plan>) {
        let (mut history, mut plans) = (History::default(), Vec::new());
        for (fields, has_rolled_out) in edits {
            let spec = spec(fields.clone());
            let plan = plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap();
            let status =
                InferenceModelStatus { plan: Some(plan.clone()), ready_revisions: history.ready, ..Default::default() };
            history = History::of(&status, Some(&deployment(&spec, &plan)), *has_rolled_out);
            plans.push(plan);
        }
        (history, plans)
    }

    fn shards(count: u32, has_rolled_out: bool) -> (Value, bool) {
        (json!({"shards": count}), has_rolled_out)
    }

    #[test]
    fn only_an_edit_of_a_model_that_has_served_can_be_rolled_back() {
        assert_eq!(after(&[shards(1, false), shards(2, false)]).0.unproven(), None);
        assert_eq!(after(&[shards(1, true), shards(1, false)]).0.unproven(), None);
        assert_eq!(after(&[shards(1, true), shards(2, true)]).0.unproven(), None);

        let (mut history, plans) = after(&[shards(1, true), shards(2, false), shards(4, false)]);
        history.roll_back(Reason::RuntimeFailed.because("why"), None);
        assert_eq!(history.running.as_ref().unwrap().plan, plans[0]);
        assert!(history.rolled_back(&plans[2].spec_digest, None).unwrap().message.ends_with("RuntimeFailed: why"));
        assert_eq!(history.rolled_back(&plans[1].spec_digest, None), None);
        assert_eq!(history.rolled_back(&plans[2].spec_digest, None), None, "a spec that comes again is tried again");
    }

    #[test]
    fn one_edit_that_became_ready_can_be_undone_unless_it_changed_the_source() {
        let (history, plans) = after(&[shards(1, true), shards(2, true), shards(4, true), shards(4, true)]);
        assert_eq!(undone_to(&history.ready, &plans[0].spec_digest), None);
        assert_eq!(undone_to(&history.ready, &plans[1].spec_digest), Some(&plans[1]));

        let branch = |has_rolled_out| (json!({"model": {"huggingFace": {"repo": "a/b"}}}), has_rolled_out);
        for (has_rolled_out, is_restored) in [(false, true), (true, false)] {
            let (history, plans) = after(&[shards(1, true), branch(has_rolled_out)]);
            assert_eq!(undone_to(&history.ready, &plans[0].spec_digest).is_some(), is_restored);
        }
    }
}
