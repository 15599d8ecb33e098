//! Answers the gateway's calls for requests that wait for a pod. [`wake_path`] has the protocol.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use k8s_openapi::api::core::v1::EnvVar;
use kube::Client;
use shardwright_protocol::{KeyDigests, WAKE_CALL, wake_path};
use tokio::sync::watch;

use super::keys;
use crate::reason::{Cause, Reason};
use crate::scaling::Demand;

/// Keys are read at most this often for one model, however many requests guess at them.
const KEY_LIFE: Duration = Duration::from_secs(1);

/// What the last reconcile found.
#[derive(Clone)]
pub struct WakeTarget {
    /// Of the runtime's container.
    pub variables: Vec<EnvVar>,
    pub demand: Demand,
    /// Why waiting would not help.
    pub failure: Option<Cause>,
    /// Has the model reconciled.
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

type Keys = Result<Option<KeyDigests>, Cause>;

struct Model {
    target: watch::Sender<WakeTarget>,
    keys: tokio::sync::Mutex<Option<(Vec<EnvVar>, Instant, Keys)>>,
}

/// By `NAMESPACE/NAME`. A standby has no models, and so answers 404.
pub struct Waker {
    client: Client,
    models: Mutex<HashMap<String, Arc<Model>>>,
}

impl Waker {
    pub fn new(client: Client) -> Self {
        Self { client, models: Mutex::default() }
    }

    pub fn set(&self, key: &str, target: Option<WakeTarget>) {
        let mut models = self.lock();
        let Some(mut target) = target else { return drop(models.remove(key)) };
        target.variables = keys::variables(&target.variables);
        match models.get(key) {
            Some(model) => _ = model.target.send_replace(target),
            None => {
                _ = models.insert(key.into(), Arc::new(Model { target: watch::Sender::new(target), keys: None.into() }))
            }
        }
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new().route(&wake_path("{namespace}/{name}"), post(wake)).with_state(self)
    }

    async fn keys(&self, model: &Model, namespace: &str) -> Keys {
        let mut cached = model.keys.lock().await;
        let variables = model.target.borrow().variables.clone();
        if let Some((_, _, keys)) = cached.as_ref().filter(|(of, at, _)| *of == variables && at.elapsed() < KEY_LIFE) {
            return keys.clone();
        }
        let keys = keys::read(&variables, &self.client, namespace).await;
        *cached = Some((variables, Instant::now(), keys.clone()));
        keys
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Model>>> {
        self.models.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn wake(
    State(waker): State<Arc<Waker>>,
    Path((namespace, name)): Path<(String, String)>,
    headers: HeaderMap,
) -> Response {
    let model = waker.lock().get(&format!("{namespace}/{name}")).cloned();
    let Some(model) = model else { return StatusCode::NOT_FOUND.into_response() };
    let failed = |cause: &Cause| (StatusCode::CONFLICT, cause.to_string()).into_response();
    match waker.keys(&model, &namespace).await {
        Ok(Some(keys)) if !keys.admit(&headers) => return StatusCode::UNAUTHORIZED.into_response(),
        Ok(_) => {}
        // The gateway calls again.
        Err(Cause { reason: Reason::SourceUnreachable, .. }) => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Err(cause) => return failed(&cause),
    }
    let mut target = model.target.subscribe();
    let (_waiting, is_news) = target.borrow().demand.add();
    if is_news {
        (target.borrow().wake)();
    }
    let failure = tokio::time::timeout(WAKE_CALL, target.wait_for(|target| target.failure.is_some())).await;
    let failure = failure.ok().and_then(|target| target.ok()?.failure.as_ref().map(failed));
    failure.unwrap_or_else(|| StatusCode::NO_CONTENT.into_response())
}
