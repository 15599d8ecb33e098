//! Applies the objects that a model's plan calls for.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PodTemplateSpec, ResourceQuota, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use shardwright_crds::Plan;

use super::Reconciler;
use crate::owned::{Desired, Owned, ResourceClaimTemplate, belongs_to, replica_failure};
use crate::pods::ModelPod;
use crate::reason::{Cause, Reason};
use crate::rollout::{RolloutState, Strategy, quota};
use crate::status::Outcome;

/// How long a new pod may be unschedulable before an old one is stopped for it. The scheduler's backoff is up to 10 s.
const SCHEDULER_WAIT: Duration = Duration::from_secs(20);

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

impl Reconciler<'_> {
    pub(super) async fn apply_plan(&mut self, plan: Plan) -> kube::Result<Outcome> {
        let template = self.builder(&plan).pod_template();
        let strategy = self.strategy(&plan, &template).await?;
        let builder = self.builder(&plan);
        let deployment =
            builder.deployment(self.spec.replicas, strategy.rolling_update(self.spec.rollout.as_ref(), builder.live));
        let objects = Objects {
            claim_template: builder.claim_template(),
            deployment: Some(deployment),
            service: builder.service(),
            budget: builder.disruption_budget(),
        };

        match self.apply_all(objects).await {
            Ok(()) => {
                let is_waiting = self.observed.pods.iter().any(|pod| pod.unschedulable.is_some());
                let fleet = &self.context.watch.cache().fleet;
                let shortage = is_waiting.then(|| self.plan_input().shortage(&plan, fleet)).flatten();
                Ok(Outcome::Applied(plan, shortage))
            }
            Err(ApplyError::NameConflict(conflict)) => Ok(Outcome::Blocked(plan, conflict)),
            // Fields that are passed on to the pods are fully validated only here, by the API server.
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

    /// While the spec has no plan, this undoes hand edits to the objects of the last plan.
    pub(super) async fn repair(&mut self, is_rejected: bool) -> kube::Result<()> {
        let (Some(plan), Some(_)) = (&self.observed.status.plan, &self.observed.deployment) else { return Ok(()) };
        // Pods that cannot run their plan would crash for ever and hold GPUs, so they are scaled to 0.
        let cannot_run = is_rejected
            && self.unedited_plan().is_some_and(|plan| self.plan_input().is_ruled_out(plan))
            && !self.observed.pods.iter().any(ModelPod::is_ready);
        let builder = self.builder(plan);
        let objects = Objects {
            claim_template: None,
            deployment: builder.repaired_deployment(cannot_run.then_some(0)),
            service: builder.service(),
            budget: builder.disruption_budget(),
        };
        match self.apply_all(objects).await {
            Ok(()) | Err(ApplyError::NameConflict(_)) => Ok(()),
            Err(ApplyError::Kube(error)) => Err(error),
        }
    }

    async fn strategy(&mut self, plan: &Plan, template: &PodTemplateSpec) -> kube::Result<Strategy> {
        let is_refused = self.observed.deployment.as_ref().and_then(replica_failure).is_some();
        let is_over_quota = is_refused && {
            let quotas = Api::<ResourceQuota>::namespaced(self.context.client.clone(), self.observed.namespace());
            quota::is_exhausted(&quotas.list(&Default::default()).await?.items, template)
        };
        // The pods are read again, under the same lock as the GPU allocations, so that the two agree.
        let cache = self.context.watch.cache();
        self.observed.pods = cache.pods.group(&self.observed.key).cloned().collect();
        let (input, pods, fleet) = (&self.plan_input(), &self.observed.pods, &cache.fleet);
        let strategy = RolloutState { input, plan, template, pods, fleet, is_over_quota }.strategy();

        let Strategy::OldFirstIfStuck(missing) = strategy else {
            self.state.stuck_since = None;
            return Ok(strategy);
        };
        self.retry_after =
            SCHEDULER_WAIT.checked_sub(self.state.stuck_since.get_or_insert_with(Instant::now).elapsed());
        Ok(if self.retry_after.is_some() { strategy } else { Strategy::OldFirst(missing) })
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
        let cached = self.context.watch.cache().owned(&format!("{}/{name}", self.observed.namespace()));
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
