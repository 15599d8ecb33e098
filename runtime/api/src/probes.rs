//! The routes that describe the server: probes, `/info`, `/metrics` and the OpenAPI document.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use shardwright_worker::Phase;

use crate::error::ApiError;
use crate::openapi;
use crate::server::{Server, Service};

pub async fn ready(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let report = server.status.report();
    let mut body = json!(report);
    // The operator reads these from this route, because `/info` needs the API key.
    if report.phase == Phase::Ready {
        body["load"] = json!(server.open_requests.load());
    }
    if let Some(mode) = server.service.get().and_then(|service| service.info["collectiveMode"].as_str()) {
        body["collectiveMode"] = mode.into();
    }
    (if report.phase == Phase::Ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
}

/// Always 200. A stalled download or rank makes the process exit by itself, with a cause in its report.
pub async fn live(State(server): State<Arc<Server>>) -> impl IntoResponse {
    Json(server.status.report())
}

pub async fn info(State(server): State<Arc<Server>>) -> Json<Value> {
    let mut info = server.service.get().map_or_else(|| json!({}), Service::describe);
    info["status"] = json!(server.status.report());
    Json(info)
}

pub async fn metrics(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    server.metrics.ready.set((server.status.report().phase == Phase::Ready).into());
    server.metrics.memory_budget.set(server.memory.capacity() as i64);
    server.metrics.memory_reserved.set(server.memory.reserved() as i64);
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], server.metrics.render().map_err(ApiError::internal)?))
}

pub async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub async fn openapi() -> impl IntoResponse {
    static TEXT: LazyLock<String> = LazyLock::new(|| openapi::document().to_string());
    ([(header::CONTENT_TYPE, "application/json")], TEXT.as_str())
}
