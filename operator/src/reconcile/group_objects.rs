//! Writes the objects of one group.

use std::time::Duration;

use k8s_openapi::Resource;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{PodTemplateSpec, Secret};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, Preconditions};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use shardwright_crds::{Plan, Revision};

use super::Reconciler;
use super::apply::{ApplyError, apply, name_conflict};
use crate::build::GroupBuilder;
use crate::groups::{GroupSet, RELEASED, is_scaled_up};
use crate::names::FIELD_MANAGER;
use crate::owned::{Desired, Owned, belongs_to};
use crate::reason::Reason;

/// For the garbage collector to remove what a deleted StatefulSet of the same name owned.
const COLLECTION_WAIT: Duration = Duration::from_secs(1);

/// A revision's plan and pod template.
type Blueprint<'a> = (&'a Plan, &'a PodTemplateSpec);

impl Reconciler<'_> {
    /// Makes `revision` the one that groups are to have. The API server sees a new one first, so that no replica is
    /// stopped for a template that it refuses.
    pub(super) async fn desire_groups(&mut self, revision: &Revision) -> Result<(), ApplyError> {
        if !self.context.watch.cache().sees_groups {
            let problem =
                "The operator may not list StatefulSets or NetworkPolicies. Give it the chart's roles, and restart it.";
            return Err(ApplyError::Blocked(Reason::AdmissionDenied.because(problem)));
        }
        if !self.observed.has_applied(&revision.plan) {
            let name = GroupBuilder::name(&self.observed.metadata, "dry run", 0);
            let template = self.builder(&revision.plan).pod_template(revision);
            let set = self.group(&name).stateful_set((&revision.plan, &template), None);
            Desired::new(set, &self.context.client).dry_run().await?;
            self.observed.group_refusal = None;
        }
        self.observed.desired_groups = Some((revision.clone(), self.spec.replicas));
        Ok(())
    }

    /// The StatefulSet comes first, because it owns the rest, but gets its pods only when they have all that they need.
    pub(super) async fn start_group(
        &mut self,
        name: &str,
        blueprint: Blueprint<'_>,
        domain: Option<&str>,
    ) -> Result<(), ApplyError> {
        let mut object = self.group(name).stateful_set(blueprint, domain);
        let running = Desired::new(object.clone(), &self.context.client);
        let live = match running.get().await? {
            Some(live) if !belongs_to(&live, &self.observed.metadata) => {
                return Err(name_conflict::<StatefulSet>(name));
            }
            Some(live) => live,
            None => {
                object.spec.iter_mut().for_each(|spec| spec.replicas = Some(0));
                Desired::new(object, &self.context.client).apply(None).await?
            }
        };
        let set = GroupSet::of(&live).ok_or_else(|| name_conflict::<StatefulSet>(name))?;
        // The cache was behind, and the group has been started already.
        if is_scaled_up(&live) || !(self.apply_network(&set).await? && self.create_key(&set).await?) {
            return Ok(());
        }
        running.apply(Some(live)).await?;
        Ok(())
    }

    /// Undoes hand edits. The StatefulSet of an earlier revision, which has no `blueprint`, is left as it is.
    pub(super) async fn repair_group(
        &mut self,
        set: &GroupSet,
        blueprint: Option<Blueprint<'_>>,
    ) -> Result<(), ApplyError> {
        let object = blueprint.map(|each| self.group(&set.name).stateful_set(each, set.domain.as_deref()));
        let stale = self.if_stale(object).await?;
        // If it has just been stopped or deleted, the cache is behind.
        apply(stale.filter(|stale| stale.live.as_ref().is_some_and(is_scaled_up))).await?;
        self.apply_network(set).await.map(drop)
    }

    /// The group keeps its other objects while it drains. With `released`, it is to start again.
    pub(super) async fn scale_to_zero(&self, set: &GroupSet, released: Option<String>) -> Result<(), ApplyError> {
        let metadata = json!({"uid": set.uid, "annotations": {RELEASED: released}});
        self.patch::<StatefulSet>(&set.name, json!({"metadata": metadata, "spec": {"replicas": 0}})).await
    }

    pub(super) async fn delete_group(&self, set: &GroupSet) -> Result<(), ApplyError> {
        let preconditions = Preconditions { uid: Some(set.uid.clone()), resource_version: None };
        let params = DeleteParams::background().preconditions(preconditions);
        unless_gone(self.api::<StatefulSet>().delete(&set.name, &params).await)
    }

    /// Takes so many pods from the Deployment of a model that has moved to groups. It stays, with no replicas.
    pub(super) async fn shrink_deployment(&self, by: usize) -> Result<(), ApplyError> {
        let Some(deployment) = &self.observed.deployment else { return Ok(()) };
        let active = self.observed.pods.iter().filter(|pod| pod.is_active() && pod.member().is_none()).count();
        let (now, left) =
            (deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1), active.saturating_sub(by));
        if (by == 0 && active > 0) || left as i64 >= now.into() {
            return Ok(());
        }
        let patch = json!({"metadata": {"uid": deployment.uid()}, "spec": {"replicas": left}});
        self.patch::<Deployment>(&deployment.name_any(), patch).await
    }

    pub(super) async fn has_key(&self, set: &GroupSet) -> kube::Result<bool> {
        Ok(self.api::<Secret>().get_metadata_opt(&set.name).await?.is_some())
    }

    /// Returns whether the headless Service and the NetworkPolicy are in place.
    async fn apply_network(&mut self, set: &GroupSet) -> Result<bool, ApplyError> {
        let is_covered = {
            let cache = self.context.watch.cache();
            cache.ingress_policies.group(self.observed.namespace()).any(|policy| policy.covers(set))
        };
        let group = self.group(&set.name);
        let (service, policy) = (group.headless_service(set), group.network_policy(set, !is_covered));
        Ok(self.apply_for(set, policy).await? && self.apply_for(set, service).await?)
    }

    async fn apply_for<K: Owned>(&mut self, set: &GroupSet, object: K) -> Result<bool, ApplyError> {
        let desired = Desired::new(object, &self.context.client);
        let cached = self.context.watch.cache().owned(&format!("{}/{}", self.observed.namespace(), set.name));
        if cached.is_some_and(|cached| desired.matches(&cached)) {
            return Ok(true);
        }
        match desired.get().await? {
            Some(live) if !self.is_owned_by(set, &live)? => return Ok(false),
            Some(live) if desired.matches(&live) => {}
            live => _ = desired.apply(live).await?,
        }
        Ok(true)
    }

    /// Returns whether the Secret is in place. One that exists is never changed.
    async fn create_key(&mut self, set: &GroupSet) -> Result<bool, ApplyError> {
        if let Some(live) = self.api::<Secret>().get_opt(&set.name).await? {
            return self.is_owned_by(set, &live);
        }
        let mut key = [0; 32];
        getrandom::fill(&mut key).map_err(|error| kube::Error::Service(format!("no random key: {error}").into()))?;
        Desired::new(self.group(&set.name).secret(set, key), &self.context.client).create().await?;
        Ok(true)
    }

    /// False if `live` is left from an earlier StatefulSet of this name. Anyone else's is an error.
    fn is_owned_by<K: Owned>(&mut self, set: &GroupSet, live: &K) -> Result<bool, ApplyError> {
        if belongs_to(live, &ObjectMeta { uid: Some(set.uid.clone()), ..Default::default() }) {
            return Ok(true);
        }
        if !live.owner_references().iter().any(|owner| owner.kind == StatefulSet::KIND && owner.name == set.name) {
            return Err(name_conflict::<K>(&set.name));
        }
        self.requeue(Some(COLLECTION_WAIT));
        Ok(false)
    }

    async fn patch<K: Owned>(&self, name: &str, patch: Value) -> Result<(), ApplyError> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..Default::default() };
        unless_gone(self.api::<K>().patch(name, &params, &Patch::Merge(patch)).await)
    }

    fn group<'a>(&'a self, name: &'a str) -> GroupBuilder<'a> {
        GroupBuilder { model: &self.observed.metadata, name }
    }

    fn api<K: Owned>(&self) -> Api<K> {
        Api::namespaced(self.context.client.clone(), self.observed.namespace())
    }
}

fn unless_gone<T>(result: kube::Result<T>) -> Result<(), ApplyError> {
    match result {
        Err(kube::Error::Api(refusal)) if refusal.is_not_found() => Ok(()),
        result => Ok(result.map(drop)?),
    }
}
