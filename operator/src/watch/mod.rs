//! A small picture of the cluster, kept up to date, and the news of its changes.
//!
//! Each object is cut down to what the operator reads. What changes nothing of that, as a heartbeat, is no news.

mod follow;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use futures::channel::mpsc::UnboundedSender;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use kube_runtime::watcher::Config;

use crate::digest::to_json;
use crate::fleet::{Fleet, Holding, dra};
use crate::index::Index;
use crate::names::MODEL_LABEL;
use crate::owned::{DRA_API_VERSION, Owned, ResourceClaimTemplate, trimmed};
use crate::pods::{ModelPod, model_of};
use follow::follow;
pub use follow::key;

#[derive(Default)]
pub struct Picture {
    pub fleet: Fleet,
    /// By model.
    pub pods: Index<ModelPod>,
    /// By kind and key: the object's model, and its JSON, which as text takes a fraction of the memory.
    owned: HashMap<(&'static str, String), (String, String)>,
}

#[derive(PartialEq, Eq, Hash)]
pub enum News {
    /// Of the model with this key.
    Model(String),
    Nodes,
    GpusFreed,
}

#[derive(Clone)]
pub struct Watch {
    client: Client,
    namespace: Option<String>,
    has_dra: bool,
    picture: Arc<RwLock<Picture>>,
    news: UnboundedSender<News>,
}

impl Picture {
    pub fn owned<K: Owned>(&self, key: &str) -> Option<K> {
        serde_json::from_str(&self.owned.get(&(K::KIND, key.to_owned()))?.1).ok()
    }
}

impl Watch {
    /// Follows the fleet and the pods. Returns once they are known: until then no model would seem to have a node.
    pub async fn start(client: Client, namespace: Option<String>, news: UnboundedSender<News>) -> anyhow::Result<Self> {
        let has_dra = match client.list_api_group_resources(DRA_API_VERSION).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 404 => false,
            listed => listed.map(|_| true)?,
        };
        let watch = Self { client, namespace, has_dra, picture: Arc::default(), news };
        watch.follow_nodes().await?;
        watch.follow_pods().await?;
        if has_dra {
            watch.follow_dra().await?;
        } else {
            tracing::info!("the cluster has no {}, so GPUs come only from the device plugin", DRA_API_VERSION);
        }
        Ok(watch)
    }

    /// Also follows what has been made for the models.
    pub async fn follow_owned(&self) -> anyhow::Result<()> {
        if self.has_dra {
            self.follow_kind::<ResourceClaimTemplate>().await?;
        }
        self.follow_kind::<Deployment>().await?;
        self.follow_kind::<Service>().await?;
        self.follow_kind::<PodDisruptionBudget>().await?;
        self.follow_kind::<Job>().await
    }

    pub fn picture(&self) -> RwLockReadGuard<'_, Picture> {
        self.picture.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wake(&self, model: String) {
        _ = self.news.unbounded_send(News::Model(model));
    }

    async fn follow_kind<K: Owned>(&self) -> anyhow::Result<()> {
        let (watch, client) = (self.clone(), self.client.clone());
        let api: Api<K> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        follow(api, Config::default().labels(MODEL_LABEL), move |key, object| {
            let now = object.and_then(|object| Some((model_of(&object)?, to_json(&trimmed(object)))));
            watch.update(|picture| {
                let earlier = match &now {
                    Some(now) => picture.owned.insert((K::KIND, key.to_owned()), now.clone()),
                    None => picture.owned.remove(&(K::KIND, key.to_owned())),
                };
                let changed = [&earlier, &now].into_iter().flatten().filter(|_| earlier != now);
                changed.map(|(model, _)| News::Model(model.clone())).collect()
            });
            true
        })
        .await
    }

    async fn follow_nodes(&self) -> anyhow::Result<()> {
        let watch = self.clone();
        follow(Api::<Node>::all(self.client.clone()), Config::default(), move |name, node| {
            watch.update(|picture| {
                Vec::from_iter(picture.fleet.set_node(name, node.map(Into::into)).then_some(News::Nodes))
            });
            true
        })
        .await
    }

    async fn follow_pods(&self) -> anyhow::Result<()> {
        let (watch, client) = (self.clone(), self.client.clone());
        let pods: Api<Pod> = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        follow(pods, Config::default(), move |key, pod| {
            let ours = pod.as_ref().and_then(|pod| Some((model_of(pod)?, ModelPod::from(pod))));
            let holding = pod.as_ref().and_then(Holding::of_pod);
            let matters = ours.is_some() || holding.is_some();
            watch.update(|picture| {
                let freed = hold(picture, &format!("pod/{key}"), holding);
                picture.pods.set(key, ours).into_iter().map(News::Model).chain(freed).collect()
            });
            matters
        })
        .await
    }

    async fn follow_dra(&self) -> anyhow::Result<()> {
        let watch = self.clone();
        let slices = Api::<DynamicObject>::all_with(self.client.clone(), &dra::resource("ResourceSlice"));
        follow(slices, Config::default().fields(&format!("spec.driver={}", dra::DRIVER)), move |name, slice| {
            let slice = slice.as_ref().and_then(dra::read_slice);
            watch.update(|picture| Vec::from_iter(picture.fleet.set_slice(name, slice).then_some(News::Nodes)));
            true
        })
        .await?;

        let watch = self.clone();
        follow(self.api(&dra::resource("ResourceClaim")), Config::default(), move |key, claim| {
            let holding = claim.as_ref().and_then(Holding::of_claim);
            watch.update(|picture| Vec::from_iter(hold(picture, &format!("claim/{key}"), holding)));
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

    fn update(&self, change: impl FnOnce(&mut Picture) -> Vec<News>) {
        let news = change(&mut self.picture.write().unwrap_or_else(PoisonError::into_inner));
        // Nobody need be listening.
        news.into_iter().for_each(|news| _ = self.news.unbounded_send(news));
    }
}

/// GPUs that are taken are no news: a pod that then finds none is marked unschedulable, which is.
fn hold(picture: &mut Picture, key: &str, holding: Option<(String, Holding)>) -> Option<News> {
    let lets_go = holding.is_none();
    (picture.fleet.set_holding(key, holding) && lets_go).then_some(News::GpusFreed)
}
