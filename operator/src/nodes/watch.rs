//! Follows the cluster's nodes, and tells when one changes in a way that could change a plan.

use std::mem;
use std::pin::pin;
use std::sync::Arc;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::{Api, Client, ResourceExt};
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Event, watcher};
use tokio::sync::watch;

use super::{Node, Nodes};

pub struct NodeWatch(watch::Receiver<Arc<Nodes>>);

impl NodeWatch {
    /// Returns once the nodes are known: before that, every model would seem to have nowhere to run.
    pub async fn start(client: Client) -> anyhow::Result<Self> {
        let (sender, mut receiver) = watch::channel(Arc::default());
        tokio::spawn(async move {
            let events = watcher(Api::<core::Node>::all(client), watcher::Config::default()).default_backoff();
            let mut events = pin!(events);
            let mut listing = Nodes::new();
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => _ = sender.send_if_modified(|nodes| record(event, nodes, &mut listing)),
                    Err(error) => tracing::warn!("cannot watch the nodes: {error}"),
                }
            }
        });
        receiver.changed().await?;
        Ok(Self(receiver))
    }

    pub fn snapshot(&self) -> Arc<Nodes> {
        self.0.borrow().clone()
    }

    pub fn changes(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold(self.0.clone(), |mut nodes| async { Some((nodes.changed().await.ok()?, nodes)) })
    }
}

/// Returns whether there is news. A fresh list gathers in `listing`, so that nobody sees half of it.
fn record(event: Event<core::Node>, nodes: &mut Arc<Nodes>, listing: &mut Nodes) -> bool {
    match event {
        Event::Init => {
            listing.clear();
            false
        }
        Event::InitApply(node) => {
            listing.insert(node.name_any(), node.into());
            false
        }
        Event::InitDone => {
            *nodes = Arc::new(mem::take(listing));
            true
        }
        Event::Apply(node) => {
            let node = Node::from(node);
            let is_news = nodes.get(&node.name) != Some(&node);
            if is_news {
                Arc::make_mut(nodes).insert(node.name.clone(), node);
            }
            is_news
        }
        Event::Delete(node) => Arc::make_mut(nodes).remove(&node.name_any()).is_some(),
    }
}
