//! Which names the gateway offers, which pods serve them, and where the operator is.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::limits::Limits;
use crate::pool::{Endpoint, Pool};

/// A name that requests may give as `model`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelName {
    pub name: String,
    /// In seconds since 1970.
    pub created: i64,
    pub max_context_tokens: Option<u64>,
    /// For an adapter, its base model's name, if the gateway offers that.
    pub parent: Option<String>,
    /// It is routed, so that its pods can say what is wrong with it.
    pub is_unlisted: bool,
}

/// A model's key is its InferenceModel's `NAMESPACE/NAME`.
pub struct Table {
    entries: RwLock<Entries>,
    limits: Limits,
}

#[derive(Default)]
struct Entries {
    offered: HashMap<String, (Vec<String>, Arc<Pool>)>,
    /// While a name passes from one model to another, both may have it. The later one then counts.
    names: BTreeMap<String, Vec<(ModelName, Arc<Pool>)>>,
    /// Also of models that are not offered, since either may be heard of first.
    endpoints: HashMap<String, Vec<Endpoint>>,
    operators: Vec<SocketAddr>,
}

impl Table {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { entries: Default::default(), limits }
    }

    /// With no names, the model is not offered.
    pub fn set_names(&self, key: &str, names: Vec<ModelName>) {
        let entries = &mut *self.write();
        let (earlier_names, pool) = entries.offered.remove(key).unwrap_or_else(|| {
            let pool = Pool::new(key, &self.limits);
            pool.set(entries.endpoints.get(key).map_or(&[], Vec::as_slice));
            (Vec::new(), Arc::new(pool))
        });
        for name in earlier_names {
            let mut holders = entries.names.remove(&name).unwrap_or_default();
            holders.retain(|(_, holder)| holder.key != key);
            entries.names.extend((!holders.is_empty()).then_some((name, holders)));
        }
        if names.is_empty() {
            return pool.close();
        }
        entries.offered.insert(key.to_owned(), (names.iter().map(|each| each.name.clone()).collect(), pool.clone()));
        for name in names {
            entries.names.entry(name.name.clone()).or_default().push((name, pool.clone()));
        }
    }

    pub fn set_endpoints(&self, key: &str, endpoints: Vec<Endpoint>) {
        let mut entries = self.write();
        if let Some((_, pool)) = entries.offered.get(key) {
            pool.set(&endpoints);
        }
        _ = if endpoints.is_empty() {
            entries.endpoints.remove(key)
        } else {
            entries.endpoints.insert(key.into(), endpoints)
        };
    }

    /// All replicas of the operator. Only the leader wakes models.
    pub fn set_operators(&self, addresses: Vec<SocketAddr>) {
        self.write().operators = addresses;
    }

    pub(crate) fn operators(&self) -> Vec<SocketAddr> {
        self.read().operators.clone()
    }

    pub(crate) fn pool(&self, name: &str) -> Option<Arc<Pool>> {
        Some(self.read().names.get(name)?.last()?.1.clone())
    }

    pub(crate) fn describe(&self, name: &str) -> Option<ModelName> {
        Some(self.read().names.get(name)?.last()?.0.clone()).filter(|name| !name.is_unlisted)
    }

    /// Sorted by name.
    pub(crate) fn list(&self) -> Vec<ModelName> {
        let entries = self.read();
        let names = entries.names.values().filter_map(|holders| Some(&holders.last()?.0));
        names.filter(|name| !name.is_unlisted).cloned().collect()
    }

    fn read(&self) -> RwLockReadGuard<'_, Entries> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Entries> {
        self.entries.write().unwrap_or_else(PoisonError::into_inner)
    }
}
