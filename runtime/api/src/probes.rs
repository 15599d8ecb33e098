//! The routes that describe the server: probes, `/info`, `/metrics` and the OpenAPI document.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use shardwright_worker::Phase;

use crate::error::ApiError;
use crate::server::Server;

pub async fn ready(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let report = server.status.report();
    let mut body = json!(report);
    // The operator reads the mode from this route, because `/info` needs the API key.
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
    let mut info = server.service.get().map_or_else(|| json!({}), |service| service.info.clone());
    info["status"] = json!(server.status.report());
    Json(info)
}

pub async fn metrics(State(server): State<Arc<Server>>) -> Result<impl IntoResponse, ApiError> {
    server.metrics.ready.set((server.status.report().phase == Phase::Ready).into());
    server.metrics.memory_budget.set(server.memory.capacity() as i64);
    server.metrics.memory_reserved.set(server.memory.reserved() as i64);
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], server.metrics.render().map_err(ApiError::internal)?))
}

pub async fn openapi() -> Result<impl IntoResponse, ApiError> {
    static TEXT: LazyLock<Result<String, ApiError>> = LazyLock::new(|| Ok(openapi_document()?.to_string()));
    Ok(([(header::CONTENT_TYPE, "application/json")], TEXT.as_deref().map_err(ApiError::clone)?))
}

pub fn openapi_document() -> Result<Value, ApiError> {
    let mut document: Value = serde_saphyr::from_str(include_str!("openapi.yaml")).map_err(ApiError::internal)?;
    document["info"]["version"] = env!("CARGO_PKG_VERSION").into();
    Ok(document)
}
