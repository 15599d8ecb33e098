//! Applies the objects that a model's plan calls for.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ResourceQuota, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use shardwright_crds::{Plan, Revision};

use super::Reconciler;
use crate::groups::{Backends, Group};
use crate::names::POD_INDEX_LABEL;
use crate::owned::{Desired, Owned, ResourceClaimTemplate, belongs_to};
use crate::pods::{ModelPod, Stage};
use crate::reason::{Cause, Reason};
use crate::rollout::{RolloutState, Strategy, is_quota_refusal, quota};
use crate::status::Outcome;

/// How long a new pod may be unschedulable before an old one is stopped for it. The scheduler's backoff is up to 10 s.
const SCHEDULER_WAIT: Duration = Duration::from_secs(20);

/// How the API server begins its answer to an apply with two list items of one key. The code is 500, not 422.
const MALFORMED_APPLY: &str = "failed to create typed patch object";

/// The objects of one model.
struct Objects {
    claim_template: Option<ResourceClaimTemplate>,
    /// Absent if the replicas are groups.
    deployment: Option<Deployment>,
    service: Service,
    budget: PodDisruptionBudget,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ApplyError {
    /// One of the names belongs to an object that the model does not own, or the operator lacks a permission.
    #[error(transparent)]
    Blocked(Cause),
    #[error(transparent)]
    Kube(#[from] kube::Error),
}

/// An object that the cache does not show as up to date, with what the API server has under its name.
pub(super) struct Stale<K> {
    desired: Desired<K>,
    pub live: Option<K>,
}

impl Reconciler<'_> {
    pub(super) async fn apply_plan(&mut self, plan: Plan) -> kube::Result<Outcome> {
        let revision = self.builder(&plan).revision(self.history);
        let strategy = self.strategy(&revision).await?;
        let applied = self.apply_all(&revision, &strategy).await;
        // The Deployment is written before the Service, so it may have the plan even after an error.
        let is_running = self.observed.has_applied(&plan);
        self.state.was_refused = applied.is_err() && !is_running;
        if is_running {
            self.history.running = Some(revision);
        }
        match applied {
            Ok(()) => {
                let replicas = self.observed.replicas();
                let is_waiting = replicas.iter().any(|replica| replica.unschedulable.is_some());
                let fleet = &self.context.watch.cache().fleet;
                let shortage = is_waiting.then(|| self.plan_input().shortage(&plan, fleet, &replicas)).flatten();
                Ok(Outcome::Applied(plan, shortage))
            }
            Err(ApplyError::Blocked(cause)) => Ok(Outcome::Blocked(plan, cause)),
            // Fields that are passed on are fully validated only here, by the API server.
            Err(ApplyError::Kube(kube::Error::Api(refusal)))
                if refusal.is_invalid() || refusal.message.contains(MALFORMED_APPLY) =>
            {
                let cause = Reason::InvalidSpec.because(refusal.message);
                Ok(if is_running { Outcome::Blocked(plan, cause) } else { Outcome::Unplanned(cause) })
            }
            Err(ApplyError::Kube(kube::Error::Api(refusal))) if matches!(refusal.code, 400 | 403) => {
                Ok(Outcome::Blocked(plan, Reason::AdmissionDenied.because(refusal.message)))
            }
            Err(ApplyError::Kube(error)) => Err(error),
        }
    }

    /// Applies a revision that is not the spec's. The strategy changes only to get rid of the pods of a failed edit.
    pub(super) async fn repair(&mut self, revision: &Revision) -> kube::Result<()> {
        let template = self.builder(&revision.plan).pod_template(revision);
        let is_outdated = |pod: &ModelPod| pod.stage != Stage::Finished && !pod.is_made_from(&template);
        let is_rolling_back = self.history.was_ready(&revision.plan)
            && (self.history.rollback.is_some() || self.observed.replicas().iter().any(is_outdated));
        let strategy = if is_rolling_back { self.strategy(revision).await? } else { Strategy::Keep };
        match self.apply_all(revision, &strategy).await {
            Ok(()) | Err(ApplyError::Blocked(_)) => Ok(()),
            Err(ApplyError::Kube(error)) => Err(error),
        }
    }

    fn objects(&self, revision: &Revision, strategy: &Strategy) -> Objects {
        let builder = self.builder(&revision.plan);
        let rolling_update = strategy.rolling_update(self.spec.rollout.as_ref(), builder.live);
        let spans_nodes = revision.plan.spans_nodes();
        Objects {
            claim_template: builder.claim_template(),
            deployment: (!spans_nodes).then(|| builder.deployment(revision, self.spec.replicas, rolling_update)),
            service: builder.service(&Backends::choose(spans_nodes, &self.observed.replicas())),
            budget: builder.disruption_budget(),
        }
    }

    async fn strategy(&mut self, revision: &Revision) -> kube::Result<Strategy> {
        let (plan, template) = (&revision.plan, &self.builder(&revision.plan).pod_template(revision));
        let is_refused = self.observed.refusal().is_some_and(is_quota_refusal);
        let is_over_quota = is_refused && {
            // Not from the cache, which may be behind the refusal, and wakes nobody when a quota's use changes.
            let quotas = Api::<ResourceQuota>::namespaced(self.context.client.clone(), self.observed.namespace());
            let quotas = Vec::from_iter(quotas.list(&Default::default()).await?.into_iter().map(Into::into));
            let groups = self.observed.group_sets.iter().map(|set| Group::of(set, &self.observed.pods));
            let missing = groups.filter(Group::lacks_a_pod).map(|group| group.missing_pods()).min();
            quota::is_exhausted(&quotas, template, plan.pods_per_replica(), missing)
        };
        // The pods are read again, under the same lock as the GPU allocations, so that the two agree.
        let cache = self.context.watch.cache();
        self.observed.read_pods(&cache);
        let (input, pods, fleet) = (&self.plan_input(), &self.observed.replicas(), &cache.fleet);
        let strategy = RolloutState { input, plan, template, pods, fleet, is_over_quota }.strategy();
        drop(cache);

        let Strategy::OldFirstIfStuck(missing) = strategy else {
            self.state.stuck_since = None;
            return Ok(strategy);
        };
        let wait = SCHEDULER_WAIT.checked_sub(self.state.stuck_since.get_or_insert_with(Instant::now).elapsed());
        self.requeue(wait);
        Ok(if wait.is_some() { strategy } else { Strategy::OldFirst(missing) })
    }

    /// All names are checked before the first write, so a conflict leaves nothing half made.
    async fn apply_all(&mut self, revision: &Revision, strategy: &Strategy) -> Result<(), ApplyError> {
        let objects = self.objects(revision, strategy);
        let claim_template = self.if_stale(objects.claim_template).await?;
        let deployment = self.if_stale(objects.deployment).await?;
        let service = self.if_stale(Some(objects.service)).await?;
        let budget = self.if_stale(Some(objects.budget)).await?;

        apply(claim_template).await?;
        if let Some(applied) = apply(deployment).await? {
            self.observed.deployment = Some(applied);
        }
        if revision.plan.spans_nodes() {
            self.desire_groups(revision).await?;
        } else {
            self.observed.desired_groups = None;
        }
        // Before any group starts, so that the Service never selects a worker.
        let service = apply(service).await.map(|applied| self.observed.has_service |= applied.is_some());
        let budget = apply(budget).await.map(drop);
        // A refused Service must not leave groups untended. But none may start or stop if its selector has to change.
        let has_traffic = service.is_ok() || (revision.plan.spans_nodes() && self.service_selects_leaders());
        let tended = self.apply_groups(revision, has_traffic.then_some(strategy)).await;
        service.and(budget)?;
        tended
    }

    fn service_selects_leaders(&self) -> bool {
        let live = self.context.watch.cache().owned::<Service>(&self.observed.key);
        live.is_some_and(|live| {
            live.spec.iter().flat_map(|spec| &spec.selector).any(|labels| labels.contains_key(POD_INDEX_LABEL))
        })
    }

    pub(super) async fn if_stale<K: Owned>(&self, object: Option<K>) -> Result<Option<Stale<K>>, ApplyError> {
        let Some(desired) = object.map(|object| Desired::new(object, &self.context.client)) else { return Ok(None) };
        let (name, is_ours) = (desired.name(), |live: &K| belongs_to(live, &self.observed.metadata));
        let cached = self.context.watch.cache().owned(&format!("{}/{name}", self.observed.namespace()));
        if cached.is_some_and(|cached| is_ours(&cached) && desired.matches(&cached)) {
            return Ok(None);
        }
        match desired.get().await? {
            Some(live) if !is_ours(&live) => Err(name_conflict::<K>(&name)),
            live => Ok(Some(Stale { desired, live })),
        }
    }
}

pub(super) fn name_conflict<K: Owned>(name: &str) -> ApplyError {
    ApplyError::Blocked(Reason::NameConflict.because(format!(
        "A {} named {name} exists that this resource does not own. Delete it, or choose another name.",
        K::KIND
    )))
}

/// Returns the object as it is afterwards. Nothing is written if only the cache was behind.
pub(super) async fn apply<K: Owned>(stale: Option<Stale<K>>) -> kube::Result<Option<K>> {
    match stale {
        None => Ok(None),
        Some(Stale { desired, live: Some(live) }) if desired.matches(&live) => Ok(Some(live)),
        Some(Stale { desired, live }) => desired.apply(live).await.map(Some),
    }
}
