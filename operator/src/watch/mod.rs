//! Watches the cluster into a [`Cache`], and sends a [`ClusterEvent`] for each change that matters.
//!
//! Unlike a kube-rs `Store`, the cache holds only the fields that the operator reads. That saves memory, and a change
//! to any other field, such as a node's heartbeat, sends no event.

mod reflect;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use futures::channel::mpsc::UnboundedSender;
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client};
use kube_runtime::watcher::Config;

use crate::digest::to_json;
use crate::fleet::OperatorPod;
use crate::fleet::{Allocation, Fleet, dra};
use crate::groups::{GroupSet, IngressPolicy};
use crate::index::Index;
use crate::names::{GROUP_LABEL, MODEL_LABEL};
use crate::owned::{DRA_API_VERSION, Owned, ResourceClaimTemplate, trimmed};
use crate::pods::{ModelPod, model_of};
pub use reflect::{key, reflect};

const RESERVATION_TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Cache {
    pub fleet: Fleet,
    /// Grouped by the model's key.
    pub pods: Index<ModelPod>,
    pub group_sets: Index<GroupSet>,
    /// Those that are not the operator's, by namespace.
    pub ingress_policies: Index<IngressPolicy>,
    /// False if the operator may not watch what groups are made of.
    pub sees_groups: bool,
    /// From kind and key to the key of the object's model, and the object. JSON text takes far less memory than the
    /// struct.
    owned: HashMap<(&'static str, String), (String, String)>,
}

#[derive(PartialEq, Eq, Hash)]
pub enum ClusterEvent {
    /// Something changed for the model with this key.
    Model(String),
    /// Nodes or quotas have changed, which may change any verdict.
    Nodes,
    GpusFreed,
}

#[derive(Clone)]
pub struct Watch {
    client: Client,
    namespace: Option<String>,
    has_dra: bool,
    cache: Arc<RwLock<Cache>>,
    events: UnboundedSender<ClusterEvent>,
}

impl Cache {
    pub fn owned<K: Owned>(&self, key: &str) -> Option<K> {
        serde_json::from_str(&self.owned.get(&(K::KIND, key.to_owned()))?.1).ok()
    }
}

impl Watch {
    /// Watches nodes, pods, quotas and DRA. Returns after the initial lists, because before that no model would seem to have a
    /// node.
    pub async fn start(
        client: Client,
        namespace: Option<String>,
        events: UnboundedSender<ClusterEvent>,
    ) -> anyhow::Result<Self> {
        let has_dra = match client.list_api_group_resources(DRA_API_VERSION).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => false,
            listed => listed.map(|_| true)?,
        };
        let watch = Self { client, namespace, has_dra, cache: Arc::default(), events };
        watch.watch_nodes().await?;
        watch.watch_pods().await?;
        watch.watch_quotas().await?;
        if has_dra {
            watch.watch_dra().await?;
        } else {
            tracing::info!("the cluster has no {}, so GPUs come only from the device plugin", DRA_API_VERSION);
        }
        Ok(watch)
    }

    /// Also watches the objects that models own.
    pub async fn watch_owned(&self) -> anyhow::Result<()> {
        tokio::spawn(self.clone().expire_reservations());
        if self.has_dra {
            self.watch_kind::<ResourceClaimTemplate>().await?;
        }
        self.watch_kind::<Deployment>().await?;
        self.watch_kind::<Service>().await?;
        self.watch_kind::<PodDisruptionBudget>().await?;
        self.watch_kind::<Job>().await?;
        self.watch_groups().await
    }

    pub fn cache(&self) -> RwLockReadGuard<'_, Cache> {
        self.cache.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wake(&self, model: String) {
        _ = self.events.unbounded_send(ClusterEvent::Model(model));
    }

    /// For a background task to have this model reconciled.
    pub fn waker(&self, model: &str) -> impl Fn() + Clone + Send + Sync + use<> {
        let (watch, model) = (self.clone(), model.to_owned());
        move || watch.wake(model.clone())
    }

    async fn watch_groups(&self) -> anyhow::Result<()> {
        // Roles that were written for an earlier release still do for models on one node.
        let one = ListParams::default().limit(1);
        let (sets, policies) = (self.owned_api::<StatefulSet>(), self.owned_api::<NetworkPolicy>());
        for listed in [sets.list_metadata(&one).await.map(drop), policies.list_metadata(&one).await.map(drop)] {
            if let Err(kube::Error::Api(refusal)) = listed
                && refusal.code == 403
            {
                tracing::warn!("no model can span nodes: {}", refusal.message);
                return Ok(());
            }
        }
        self.watch_kind_and(|cache, key, set: Option<&StatefulSet>| {
            cache.group_sets.set(key, set.and_then(|set| model_of(set).zip(GroupSet::of(set))));
        })
        .await?;
        self.watch_kind::<NetworkPolicy>().await?;

        let watch = self.clone();
        // A user's own policy may well have the model's label, but not a group's.
        reflect(policies, Config::default().labels(&format!("!{GROUP_LABEL}")), move |key, policy| {
            let namespace = key.split('/').next().unwrap_or_default();
            let policy = policy.and_then(IngressPolicy::of).map(|policy| (namespace.to_owned(), policy));
            watch.update(|cache| {
                let has_changed = !cache.ingress_policies.set(key, policy).is_empty();
                let models = cache.group_sets.entries().map(|(model, _)| model);
                let affected = models.filter(|model| has_changed && model.split('/').next() == Some(namespace));
                affected.map(|model| ClusterEvent::Model(model.to_owned())).collect()
            });
            true
        })
        .await?;
        self.cache.write().unwrap_or_else(PoisonError::into_inner).sees_groups = true;
        Ok(())
    }

    fn owned_api<K: Owned>(&self) -> Api<K> {
        match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        }
    }

    async fn watch_kind<K: Owned>(&self) -> anyhow::Result<()> {
        self.watch_kind_and::<K>(|_, _, _| ()).await
    }

    /// `record` also gets each change, with the object's key.
    async fn watch_kind_and<K: Owned>(&self, record: fn(&mut Cache, &str, Option<&K>)) -> anyhow::Result<()> {
        let watch = self.clone();
        reflect(self.owned_api::<K>(), Config::default().labels(MODEL_LABEL), move |key, object| {
            let object = object.map(trimmed);
            let now = object.as_ref().and_then(|object| Some((model_of(object)?, to_json(object))));
            watch.update(|cache| {
                record(cache, key, object.as_ref());
                let earlier = match &now {
                    Some(now) => cache.owned.insert((K::KIND, key.to_owned()), now.clone()),
                    None => cache.owned.remove(&(K::KIND, key.to_owned())),
                };
                let changed = [&earlier, &now].into_iter().flatten().filter(|_| earlier != now);
                changed.map(|(model, _)| ClusterEvent::Model(model.clone())).collect()
            });
            true
        })
        .await
    }

    async fn watch_nodes(&self) -> anyhow::Result<()> {
        let watch = self.clone();
        reflect(Api::<Node>::all(self.client.clone()), Config::default(), move |name, node| {
            watch.update(|cache| {
                Vec::from_iter(cache.fleet.set_node(name, node.map(Into::into)).then_some(ClusterEvent::Nodes))
            });
            true
        })
        .await
    }

    async fn watch_pods(&self) -> anyhow::Result<()> {
        let (watch, client) = (self.clone(), self.client.clone());
        let pods: Api<Pod> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        reflect(pods, Config::default(), move |key, pod| {
            let ours = pod.as_ref().and_then(|pod| Some((model_of(pod)?, ModelPod::from(pod))));
            let allocation = pod.as_ref().and_then(Allocation::of_pod);
            let operator = pod.as_ref().and_then(OperatorPod::of);
            let matters = ours.is_some() || allocation.is_some() || operator.is_some();
            watch.update(|cache| {
                cache.fleet.set_operator(key, operator);
                let freed = set_allocation(cache, &format!("pod/{key}"), allocation);
                cache.pods.set(key, ours).into_iter().map(ClusterEvent::Model).chain(freed).collect()
            });
            matters
        })
        .await
    }

    async fn watch_quotas(&self) -> anyhow::Result<()> {
        let (watch, client) = (self.clone(), self.client.clone());
        let quotas: Api<ResourceQuota> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        // Earlier releases of `explain` did not need this permission, so those who lack it still get a verdict.
        if let Err(kube::Error::Api(refusal)) = quotas.list_metadata(&ListParams::default().limit(1)).await
            && refusal.code == 403
        {
            eprintln!("warning: ResourceQuotas are not considered: {}", refusal.message);
            return Ok(());
        }
        reflect(quotas, Config::default(), move |key, quota| {
            watch.update(|cache| {
                Vec::from_iter(cache.fleet.set_quota(key, quota.map(Into::into)).then_some(ClusterEvent::Nodes))
            });
            true
        })
        .await
    }

    async fn expire_reservations(self) {
        loop {
            tokio::time::sleep(RESERVATION_TICK).await;
            let affected = self.cache().fleet.expire_reservations(Instant::now());
            affected.into_iter().for_each(|model| self.wake(model));
        }
    }

    async fn watch_dra(&self) -> anyhow::Result<()> {
        let watch = self.clone();
        let slices = Api::<DynamicObject>::all_with(self.client.clone(), &dra::resource("ResourceSlice"));
        reflect(slices, Config::default().fields(&format!("spec.driver={}", dra::DRIVER)), move |name, slice| {
            let slice = slice.as_ref().and_then(dra::read_slice);
            watch.update(|cache| Vec::from_iter(cache.fleet.set_slice(name, slice).then_some(ClusterEvent::Nodes)));
            true
        })
        .await?;

        let watch = self.clone();
        reflect(self.api(&dra::resource("ResourceClaim")), Config::default(), move |key, claim| {
            let allocation = claim.as_ref().and_then(Allocation::of_claim);
            watch.update(|cache| Vec::from_iter(set_allocation(cache, &format!("claim/{key}"), allocation)));
            true
        })
        .await
    }

    fn api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        }
    }

    fn update(&self, change: impl FnOnce(&mut Cache) -> Vec<ClusterEvent>) {
        let events = change(&mut self.cache.write().unwrap_or_else(PoisonError::into_inner));
        // `explain` has no receiver, so a failure to send is fine.
        events.into_iter().for_each(|event| _ = self.events.unbounded_send(event));
    }
}

/// Only freed GPUs are an event. If GPUs are taken and one of our pods then finds none, that pod's own status changes.
fn set_allocation(cache: &mut Cache, key: &str, allocation: Option<(String, Allocation)>) -> Option<ClusterEvent> {
    let is_freed = allocation.is_none();
    (cache.fleet.set_allocation(key, allocation) && is_freed).then_some(ClusterEvent::GpusFreed)
}
