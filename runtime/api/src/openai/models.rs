//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use schemars::JsonSchema;
use serde::Serialize;

use crate::error::ApiError;
use crate::server::Server;

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// Null until the model is loaded.
    max_model_len: Option<u64>,
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<ModelList> {
    Json(ModelList { object: "list", data: server.model_names.iter().map(|name| describe(&server, name)).collect() })
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Json<Model>, ApiError> {
    Ok(Json(describe(&server, server.served_name(Some(&name))?)))
}

fn describe(server: &Server, name: &str) -> Model {
    let max_model_len = server.service.get().map(|service| service.plan.max_context_tokens());
    Model { id: name.into(), object: "model", created: server.started, owned_by: "shardwright", max_model_len }
}
