//! Maps each URL to its handler.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::error::ApiError;
use crate::server::Server;
use crate::{access, anthropic, openai, pooling, probes, responses, tgi, tokenize};

pub fn routes(server: Arc<Server>) -> Router {
    let cors = server.cors.clone();
    let routes = Router::new()
        .route("/v1/completions", post(openai::text))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/responses", post(responses::create))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/embeddings", post(pooling::embeddings))
        .route("/v1/rerank", post(pooling::rerank))
        .route("/v2/rerank", post(pooling::rerank))
        .route("/rerank", post(pooling::rerank))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/", post(tgi::either))
        .route("/generate", post(tgi::whole))
        .route("/generate_stream", post(tgi::streamed))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/info", get(probes::info))
        .route("/version", get(probes::version))
        .route("/openapi.json", get(probes::openapi))
        .fallback(async |method: Method, uri: Uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(axum::middleware::from_fn_with_state(server.clone(), access::authorize_and_log))
        // These come after the middleware: Kubernetes and Prometheus have no API key, and would fill the log.
        .route("/readyz", get(probes::ready))
        .route("/health", get(probes::ready))
        .route("/ping", get(probes::ready).post(probes::ready))
        .route("/adapters", get(async |State(server): State<Arc<Server>>| Json(server.adapters.reports())))
        .route("/livez", get(probes::live))
        .route("/metrics", get(probes::metrics))
        .with_state(server);
    // It is outermost, because a browser sends its preflight request without the key.
    cors.into_iter().fold(routes, Router::layer)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> Response {
    ApiError::new(status, format!("there is no {method} {}", uri.path())).into_response_for(uri)
}
