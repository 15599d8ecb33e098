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
    /// For a LoRA adapter, its base model.
    parent: Option<String>,
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<ModelList> {
    let names = server.model_names.iter().cloned().chain(server.adapters.names());
    Json(ModelList { object: "list", data: names.map(|name| describe(&server, &name)).collect() })
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Json<Model>, ApiError> {
    Ok(Json(describe(&server, server.served_model(Some(&name))?.0)))
}

fn describe(server: &Server, name: &str) -> Model {
    let max_model_len = server.service.get().map(|service| service.plan.max_context_tokens());
    let parent = server.model_names.first().filter(|_| server.model_names.iter().all(|own| own != name)).cloned();
    Model { id: name.into(), object: "model", created: server.started, owned_by: "shardwright", max_model_len, parent }
}
