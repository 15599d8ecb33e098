//! The pods of one model, with what the gateway itself has seen of them.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use crate::balancer::{Balancer, Candidate};
use crate::limits::Limits;
use crate::prefix::{Prefix, hash};

/// For this long, what the gateway saw of a pod counts for more than what Kubernetes says, which comes seconds later.
const OBSERVATION_LIFE: Duration = Duration::from_secs(3);

/// A pod that is not terminating, as an EndpointSlice has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub is_ready: bool,
}

pub struct Pod {
    pub address: SocketAddr,
    id: u32,
    load: AtomicUsize,
    observed: Mutex<Option<(bool, Instant)>>,
}

/// Counts as a request of its pod until it is dropped.
pub struct Lease(pub Arc<Pod>);

pub struct Pool {
    /// The InferenceModel's `NAMESPACE/NAME`.
    pub key: String,
    /// Each with whether Kubernetes calls it ready.
    pods: watch::Sender<Vec<(Arc<Pod>, bool)>>,
    /// The places for requests that wait. It is closed when the model is no longer offered.
    pub places: Semaphore,
    /// A permit for each byte of the bodies that its pods have yet to answer.
    pub body_memory: Semaphore,
    /// Held by the waiting request that probes the pods for all.
    pub prober: tokio::sync::Mutex<()>,
}

impl Pool {
    pub fn new(key: &str, limits: &Limits) -> Self {
        Self {
            key: key.to_owned(),
            pods: Default::default(),
            places: Semaphore::new(limits.waiting_per_model()),
            body_memory: Semaphore::new(limits.body_memory_per_model()),
            prober: Default::default(),
        }
    }

    pub fn set(&self, endpoints: &[Endpoint]) {
        self.pods.send_modify(|pods| {
            let pod_at = |address| match pods.iter().find(|(pod, _)| pod.address == address) {
                Some((known, _)) => known.clone(),
                None => Arc::new(Pod { address, id: hash(address) as u32, load: 0.into(), observed: None.into() }),
            };
            *pods = endpoints.iter().map(|endpoint| (pod_at(endpoint.address), endpoint.is_ready)).collect();
        });
    }

    pub fn close(&self) {
        self.places.close();
        self.set(&[]);
    }

    /// A ready pod that is not among those `tried`.
    pub fn choose(&self, balancer: &Balancer, prefix: Option<&Prefix>, tried: &[SocketAddr]) -> Option<Lease> {
        let pods = self.pods.borrow();
        let ready = pods.iter().filter(|entry| is_ready(entry)).map(|(pod, _)| pod);
        let ready = Vec::from_iter(ready.filter(|pod| !tried.contains(&pod.address)));
        let candidates = Vec::from_iter(ready.iter().map(|pod| Candidate { id: pod.id, load: pod.load.load(Relaxed) }));
        let pod = ready[balancer.choose(&candidates, prefix)?];
        pod.load.fetch_add(1, Relaxed);
        Some(Lease(pod.clone()))
    }

    pub fn all(&self) -> Vec<Arc<Pod>> {
        self.pods.borrow().iter().map(|(pod, _)| pod.clone()).collect()
    }

    pub fn observe(&self, pod: &Pod, is_ready: bool) {
        *pod.observed() = Some((is_ready, Instant::now()));
        self.pods.send_if_modified(|_| is_ready);
    }

    /// Resolves when a pod is ready, or the pool is closed.
    pub async fn ready(&self) {
        _ = self.pods.subscribe().wait_for(|pods| self.places.is_closed() || pods.iter().any(is_ready)).await;
    }
}

fn is_ready((pod, is_listed_as_ready): &(Arc<Pod>, bool)) -> bool {
    let recent = pod.observed().filter(|(_, at)| at.elapsed() < OBSERVATION_LIFE);
    recent.map_or(*is_listed_as_ready, |(is_ready, _)| is_ready)
}

impl Pod {
    fn observed(&self) -> MutexGuard<'_, Option<(bool, Instant)>> {
        self.observed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}
