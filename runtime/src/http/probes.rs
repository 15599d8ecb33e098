//! The routes that describe the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{Server, Service};
use crate::status::Phase;

pub async fn ready(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let report = server.status.report();
    (if report.phase == Phase::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(report))
}

/// A stalled download or rank ends the process with its cause, so to answer at all is to be alive.
pub async fn live(State(server): State<Arc<Server>>) -> impl IntoResponse {
    Json(server.status.report())
}

pub async fn info(State(server): State<Arc<Server>>) -> Json<Value> {
    let mut info = server.service.get().map_or_else(|| json!({}), |service| service.info.clone());
    info["status"] = json!(server.status.report());
    Json(info)
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let context = server.service.get().map(|service| service.plan.max_context_tokens());
    let describe = |name| {
        json!({
            "id": name, "object": "model", "created": server.started, "owned_by": "shardwright",
            "max_model_len": context,
        })
    };
    Json(json!({"object": "list", "data": server.model_names.iter().map(describe).collect::<Vec<_>>()}))
}

pub async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let ready = f64::from(server.status.report().phase == Phase::Ready);
    let mut metrics = vec![("ready", "Whether the server takes requests.", ready)];
    if let Some(Service { engine, plan, .. }) = server.service.get() {
        let (counters, value) = (&engine.counters, |counter: &AtomicU64| counter.load(Relaxed) as f64);
        metrics.extend([
            ("requests_running", "Requests in the batch.", value(&counters.running)),
            ("requests_waiting", "Requests in the queue.", value(&counters.waiting)),
            (
                "kv_cache_usage_ratio",
                "The share of the KV cache in use.",
                value(&counters.used_blocks) / plan.kv_blocks() as f64,
            ),
            ("preemptions_total", "Requests sent back to the queue by a full cache.", value(&counters.preemptions)),
            ("prompt_tokens_total", "Tokens in accepted prompts.", value(&counters.prompt_tokens)),
            ("generated_tokens_total", "Tokens generated.", value(&counters.generated_tokens)),
        ]);
    }
    let lines = metrics.into_iter().map(|(name, help, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP shardwright_{name} {help}\n# TYPE shardwright_{name} {kind}\nshardwright_{name} {value}\n")
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], lines.collect::<String>())
}
