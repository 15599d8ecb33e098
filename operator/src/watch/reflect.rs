//! Like a kube-rs reflector, but it hands each change to a callback instead of storing whole objects.

use std::collections::HashSet;
use std::fmt::Debug;
use std::mem;

use anyhow::Context;
use futures::StreamExt;
use kube::{Api, Resource, ResourceExt};
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Event, watcher};
use serde::de::DeserializeOwned;

/// Objects in one page of a list. A whole page is held in memory, and pods are large.
const PAGE: u32 = 100;

/// `NAMESPACE/NAME`, or the name alone.
pub fn key(object: &impl Resource) -> String {
    match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    }
}

/// Calls `record` with each object's key, and with the object, or `None` once it is deleted. `record` returns whether
/// it stored anything, so that only stored keys are checked after a relist.
///
/// Returns after the initial list, and keeps watching in the background.
pub async fn reflect<K>(
    api: Api<K>,
    config: watcher::Config,
    mut record: impl FnMut(&str, Option<K>) -> bool + Send + 'static,
) -> anyhow::Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let path = api.resource_url().to_owned();
    let mut events = watcher(api, config.page_size(PAGE)).default_backoff().boxed();
    let (mut kept, mut unconfirmed) = (HashSet::new(), HashSet::<String>::new());
    let mut take = move |event: Event<K>| {
        let (key, object) = match event {
            Event::Init => return unconfirmed.extend(mem::take(&mut kept)),
            // An object that is missing from a relist was deleted while the watch was down.
            Event::InitDone => return unconfirmed.drain().for_each(|key| _ = record(&key, None)),
            Event::InitApply(object) | Event::Apply(object) => (key(&object), Some(object)),
            Event::Delete(object) => (key(&object), None),
        };
        unconfirmed.remove(&key);
        let exists = object.is_some();
        _ = if record(&key, object) && exists { kept.insert(key) } else { kept.remove(&key) };
    };

    while let Some(event) = events.next().await {
        match event.with_context(|| format!("cannot list {path}"))? {
            Event::InitDone => break,
            event => take(event),
        }
    }
    tokio::spawn(async move {
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => take(event),
                Err(error) => tracing::warn!("cannot watch {path}: {error}"),
            }
        }
    });
    Ok(())
}
