//! Brings the objects of a model into line with its plan.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceQuota, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use shardwright_crds::Plan;

use super::Pass;
use crate::owned::{Desired, Owned, ResourceClaimTemplate, belongs_to, replica_failure};
use crate::pods::ModelPod;
use crate::reason::{Cause, Reason};
use crate::rollout::{Advice, Situation, quota};
use crate::status::Outcome;

/// The scheduler backs off for up to 10 s before it looks at a pod again.
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(20);

/// How the API server begins its answer to an apply with two list items of one key. The code is 500, not 422.
const MALFORMED_APPLY: &str = "failed to create typed patch object";

/// The objects of one model. One that is `None` is left as it is.
struct Objects {
    claim_template: Option<ResourceClaimTemplate>,
    deployment: Option<Deployment>,
    service: Service,
    budget: PodDisruptionBudget,
}

#[derive(Debug, thiserror::Error)]
enum ApplyError {
    /// One of the names belongs to an object that the model does not own.
    #[error(transparent)]
    NameConflict(Cause),
    #[error(transparent)]
    Kube(#[from] kube::Error),
}

/// An object that the cache does not show as up to date, with what the API server has under its name.
struct Stale<K> {
    desired: Desired<K>,
    live: Option<K>,
}

impl Pass<'_> {
    pub(super) async fn carry_out(&mut self, plan: Plan) -> kube::Result<Outcome> {
        let template = self.blueprint(&plan).pod_template();
        let advice = self.advice(&plan, &template).await?;
        let blueprint = self.blueprint(&plan);
        let deployment =
            blueprint.deployment(self.spec.replicas, advice.pace(self.spec.rollout.as_ref(), blueprint.live));
        let objects = Objects {
            claim_template: blueprint.claim_template(),
            deployment: Some(deployment),
            service: blueprint.service(),
            budget: blueprint.disruption_budget(),
        };

        match self.apply_all(objects).await {
            Ok(()) => {
                let is_waiting = self.observed.pods.iter().any(|pod| pod.unschedulable.is_some());
                let fleet = &self.context.watch.picture().fleet;
                let shortage = is_waiting.then(|| self.subject().shortage(&plan, fleet)).flatten();
                Ok(Outcome::Applied(plan, shortage))
            }
            Err(ApplyError::NameConflict(conflict)) => Ok(Outcome::Blocked(plan, conflict)),
            // Only the API server knows all the rules for the fields that go to the pods.
            Err(ApplyError::Kube(kube::Error::Api(refusal)))
                if refusal.is_invalid() || refusal.message.contains(MALFORMED_APPLY) =>
            {
                Ok(Outcome::Unplanned(Reason::InvalidSpec.because(refusal.message)))
            }
            Err(ApplyError::Kube(kube::Error::Api(refusal))) if matches!(refusal.code, 400 | 403) => {
                Ok(Outcome::Blocked(plan, Reason::AdmissionDenied.because(refusal.message)))
            }
            Err(ApplyError::Kube(error)) => Err(error),
        }
    }

    /// While the spec has no plan, what was made for the last one is kept in repair.
    pub(super) async fn maintain(&mut self, is_rejected: bool) -> kube::Result<()> {
        let (Some(plan), Some(_)) = (&self.observed.status.plan, &self.observed.deployment) else { return Ok(()) };
        // Pods that have measured that they cannot fit would only crash for ever, and keep GPUs from others.
        let is_hopeless = is_rejected
            && self.unedited_plan().is_some_and(|plan| self.subject().refutes(plan))
            && !self.observed.pods.iter().any(ModelPod::is_ready);
        let blueprint = self.blueprint(plan);
        let objects = Objects {
            claim_template: None,
            deployment: blueprint.repaired_deployment(is_hopeless.then_some(0)),
            service: blueprint.service(),
            budget: blueprint.disruption_budget(),
        };
        match self.apply_all(objects).await {
            Ok(()) | Err(ApplyError::NameConflict(_)) => Ok(()),
            Err(ApplyError::Kube(error)) => Err(error),
        }
    }

    async fn advice(&mut self, plan: &Plan, template: &PodTemplateSpec) -> kube::Result<Advice> {
        let is_refused = self.observed.deployment.as_ref().and_then(replica_failure).is_some();
        let is_over_quota = is_refused && {
            let quotas = Api::<ResourceQuota>::namespaced(self.context.client.clone(), self.observed.namespace());
            quota::is_exhausted(&quotas.list(&Default::default()).await?.items, template)
        };
        // The pods and the GPUs that they hold must be of one moment.
        let picture = self.context.watch.picture();
        self.observed.pods = picture.pods.group(&self.observed.key).cloned().collect();
        let (subject, pods, fleet) = (&self.subject(), &self.observed.pods, &picture.fleet);
        let advice = Situation { subject, plan, template, pods, fleet, is_over_quota }.advice();

        let Advice::Doubt(missing) = advice else {
            self.notes.doubt = None;
            return Ok(advice);
        };
        self.retry_after = SCHEDULER_PATIENCE.checked_sub(self.notes.doubt.get_or_insert_with(Instant::now).elapsed());
        Ok(if self.retry_after.is_some() { advice } else { Advice::OldFirst(missing) })
    }

    /// All names are checked before the first write, so a conflict leaves nothing half made.
    async fn apply_all(&mut self, objects: Objects) -> Result<(), ApplyError> {
        let claim_template = self.if_stale(objects.claim_template).await?;
        let deployment = self.if_stale(objects.deployment).await?;
        let service = self.if_stale(Some(objects.service)).await?;
        let budget = self.if_stale(Some(objects.budget)).await?;

        apply(claim_template).await?;
        if let Some(applied) = apply(deployment).await? {
            self.observed.deployment = Some(applied);
        }
        self.observed.has_service |= apply(service).await?.is_some();
        apply(budget).await?;
        Ok(())
    }

    async fn if_stale<K: Owned>(&self, object: Option<K>) -> Result<Option<Stale<K>>, ApplyError> {
        let Some(desired) = object.map(|object| Desired::new(object, &self.context.client)) else { return Ok(None) };
        let (name, is_ours) = (desired.name(), |live: &K| belongs_to(live, &self.observed.metadata));
        let cached = self.context.watch.picture().owned(&format!("{}/{name}", self.observed.namespace()));
        if cached.is_some_and(|cached| is_ours(&cached) && desired.matches(&cached)) {
            return Ok(None);
        }
        match desired.get().await? {
            Some(live) if !is_ours(&live) => Err(ApplyError::NameConflict(Reason::NameConflict.because(format!(
                "A {} named {name} exists that this resource does not own. Delete it, or choose another name.",
                K::KIND
            )))),
            live => Ok(Some(Stale { desired, live })),
        }
    }
}

/// Returns the object as it is afterwards. Nothing is written if only the cache was behind.
async fn apply<K: Owned>(stale: Option<Stale<K>>) -> kube::Result<Option<K>> {
    match stale {
        None => Ok(None),
        Some(Stale { desired, live: Some(live) }) if desired.matches(&live) => Ok(Some(live)),
        Some(Stale { desired, live }) => desired.apply(live).await.map(Some),
    }
}
