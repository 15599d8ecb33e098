//! The operator's own probes and metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use prometheus::{Histogram, HistogramOpts, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

use crate::reconcile::ModelStates;

pub struct Health {
    pub states: Arc<ModelStates>,
    /// Set for the leader, and for a standby that can reach the lease. If standbys were unready, a rolling update would
    /// never replace the leader.
    is_ready: AtomicBool,
    registry: Registry,
    leader: IntGauge,
    reconciles: IntCounterVec,
    durations: Histogram,
    models: IntGaugeVec,
    models_without_nodes: IntGauge,
}

impl Health {
    pub fn new() -> prometheus::Result<Self> {
        let health = Self {
            states: Arc::default(),
            is_ready: AtomicBool::new(false),
            registry: Registry::new_custom(Some("shardwright_operator".to_owned()), None)?,
            leader: IntGauge::new("leader", "Whether this pod holds the lease.")?,
            reconciles: IntCounterVec::new(Opts::new("reconciles_total", "Reconciles of a model."), &["result"])?,
            durations: Histogram::with_opts(HistogramOpts::new("reconcile_seconds", "How long a reconcile takes."))?,
            models: IntGaugeVec::new(Opts::new("models", "Models, by the reason of Progressing."), &["reason"])?,
            models_without_nodes: IntGauge::new(
                "models_without_nodes",
                "Models that have served, and have no pod on a node.",
            )?,
        };
        // A rate misses the first error of a series that starts with it.
        health.reconciles.with_label_values(&["error"]);
        health.registry.register(Box::new(health.leader.clone()))?;
        health.registry.register(Box::new(health.reconciles.clone()))?;
        health.registry.register(Box::new(health.durations.clone()))?;
        health.registry.register(Box::new(health.models.clone()))?;
        health.registry.register(Box::new(health.models_without_nodes.clone()))?;
        Ok(health)
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
    }

    pub fn set_leading(&self) {
        self.leader.set(1);
    }

    pub fn count_reconcile(&self, succeeded: bool, duration: Duration) {
        self.reconciles.with_label_values(&[if succeeded { "ok" } else { "error" }]).inc();
        self.durations.observe(duration.as_secs_f64());
    }

    /// `/livez` always succeeds: a leader that cannot renew its lease exits by itself.
    pub fn routes(self: Arc<Self>) -> Router {
        Router::new()
            .route("/livez", get(StatusCode::OK))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics))
            .with_state(self)
    }
}

async fn ready(State(health): State<Arc<Health>>) -> StatusCode {
    if health.is_ready.load(Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn metrics(State(health): State<Arc<Health>>) -> Result<String, StatusCode> {
    health.models.reset();
    for (reason, count) in health.states.count_by_reason() {
        health.models.with_label_values(&[reason]).set(count);
    }
    health.models_without_nodes.set(health.states.count_without_nodes());
    TextEncoder::new().encode_to_string(&health.registry.gather()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
