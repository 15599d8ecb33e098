//! Maps each URL to its handler.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body;
use crate::error::Refusal;
use crate::proxy::Gateway;
use crate::request::{self, Destination};
use crate::table::ModelName;

/// The routes of a model's pod that take a POST, and whether their prompts get into its prefix cache.
pub const MODEL_ROUTES: [(&str, bool); 14] = [
    ("/v1/completions", true),
    ("/v1/chat/completions", true),
    ("/v1/responses", true),
    ("/v1/messages", true),
    ("/", true),
    ("/generate", true),
    ("/generate_stream", true),
    ("/v1/messages/count_tokens", false),
    ("/v1/embeddings", false),
    ("/v1/rerank", false),
    ("/v2/rerank", false),
    ("/rerank", false),
    ("/tokenize", false),
    ("/detokenize", false),
];

/// A longer body takes milliseconds to parse, which would delay the streams of others.
const SHORT_BODY_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
struct InUrl {
    model: Option<String>,
}

pub fn routes(gateway: Arc<Gateway>) -> Router {
    let mut routes = Router::new();
    for (path, is_cached) in MODEL_ROUTES {
        routes = routes.route(path, post(move |gateway, request| for_model(gateway, request, is_cached)));
    }
    // It listens only once it knows the models, so a gateway that answers is ready.
    for path in ["/health", "/readyz", "/livez"] {
        routes = routes.route(path, get(StatusCode::OK));
    }
    routes
        .route("/info", get(|gateway, request| for_model(gateway, request, false)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .fallback(|request| no_route(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(|request| no_route(StatusCode::METHOD_NOT_ALLOWED, request))
        .with_state(gateway)
}

/// For a port of its own: the metrics name namespaces, and the probes must not wait behind clients.
pub fn metrics_routes(gateway: Arc<Gateway>) -> Router {
    let metrics = async move || {
        gateway.metrics.waiting.set((gateway.limits.waiting - gateway.waiting.available_permits()) as i64);
        gateway.metrics.render().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let probes = Router::new().route("/livez", get(StatusCode::OK)).route("/readyz", get(StatusCode::OK));
    probes.route("/metrics", get(metrics))
}

async fn for_model(State(gateway): State<Arc<Gateway>>, request: Request, is_cached: bool) -> Response {
    let (uri, mut key) = (request.uri().clone(), String::new());
    let answer = async {
        let (request, body) = request.into_parts();
        let body = body::read(body, &gateway.body_memory).await?;
        let (destination, body) = read_destination(&gateway, &request, body, is_cached).await?;
        let pool = gateway.table.pool(&destination.model).ok_or_else(|| Refusal::unknown_model(&destination.model))?;
        key.clone_from(&pool.key);
        gateway.forward(&pool, &destination, request, body).await
    };
    let response = answer.await.unwrap_or_else(|refusal: Refusal| {
        if refusal.status.is_server_error() {
            tracing::warn!("{key}: {:?}", refusal.message);
        }
        refusal.into_response_for(uri.path())
    });
    gateway.metrics.responses.with_label_values(&[&key, response.status().as_str()]).inc();
    response
}

/// Also returns the body as the pod is to get it.
async fn read_destination(
    gateway: &Gateway,
    request: &Parts,
    body: Bytes,
    is_cached: bool,
) -> Result<(Destination, Bytes), Refusal> {
    let Query(InUrl { model }) =
        Query::try_from_uri(&request.uri).map_err(|error| Refusal::bad_request(error.body_text()))?;
    if request.method != Method::POST {
        return Ok((request::destination(b"{}", model, false)?, Bytes::new()));
    }
    let json = body.clone();
    let parse = move || request::destination(&json, model, is_cached);
    let destination = match body.len() {
        ..=SHORT_BODY_BYTES => parse(),
        _ => tokio::task::spawn_blocking(parse).await.map_err(|_| Refusal::overloaded("the gateway is stopping"))?,
    }?;
    if !destination.is_named_by_url {
        return Ok((destination, body));
    }
    // Without it, a pod would answer for an adapter, or for another revision, with its own base model. It goes last, and
    // so outranks a placeholder.
    let fields = request::object(&body)?.trim_ascii_end().strip_suffix(b"}").unwrap_or_default().trim_ascii_end();
    let comma = if fields.len() > 1 { "," } else { "" };
    let end = format!("{comma}\"model\":{}}}", json!(destination.model));
    Ok((destination, body::join(&[fields, end.as_bytes()], &gateway.body_memory)?))
}

async fn models(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    Json(json!({"object": "list", "data": Value::from_iter(gateway.table.list().into_iter().map(describe))}))
}

async fn model(State(gateway): State<Arc<Gateway>>, Path(name): Path<String>) -> Response {
    match gateway.table.describe(&name) {
        Some(found) => Json(describe(found)).into_response(),
        None => Refusal::unknown_model(&name).into_response_for("/v1/models"),
    }
}

fn describe(ModelName { name, created, max_context_tokens, parent, .. }: ModelName) -> Value {
    json!({
        "id": name, "object": "model", "created": created, "owned_by": "shardwright",
        "max_model_len": max_context_tokens, "parent": parent,
    })
}

async fn no_route(status: StatusCode, request: Request) -> Response {
    let (request, body) = request.into_parts();
    body::discard(body).await;
    let path = request.uri.path();
    Refusal::new(status, format!("there is no {} {path}", request.method)).into_response_for(path)
}
