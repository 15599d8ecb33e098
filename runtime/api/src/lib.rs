//! The HTTP interface. `openai` and `tgi` each read a body into an `order`, and write a `generation` as their reply.

mod access;
mod connections;
mod constraint;
mod error;
mod fields;
#[cfg(test)]
mod fuzz;
mod generation;
mod intake;
mod limits;
mod openai;
mod order;
mod probes;
mod prompt;
mod tgi;
mod tokenize;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use shardwright_planner::Plan;

use self::access::ApiKey;
pub use self::connections::Connections;
use self::error::ApiError;
use self::intake::Lanes;
use shardwright_engine::Engine;
use shardwright_engine::Metrics;
use shardwright_text::Text;
use shardwright_worker::{Phase, Status};

/// Clients of TGI, which has one model and ignores the name, send these.
const PLACEHOLDER_NAMES: [&str; 3] = ["", "tgi", "dummy"];

pub struct ApiConfig {
    /// What requests may give as `model`. Not empty.
    pub model_names: Vec<String>,
    pub api_key: Option<String>,
    pub client_timeout: Duration,
}

pub struct Server {
    pub status: Arc<Status>,
    pub metrics: Arc<Metrics>,
    /// Set when the warmup has passed.
    pub service: OnceLock<Service>,
    /// With a client that neither sends nor reads.
    pub client_timeout: Duration,
    /// The first is the one that replies carry when a request gives none.
    model_names: Vec<String>,
    api_key: Option<ApiKey>,
    lanes: Lanes,
    started: i64,
}

pub struct Service {
    pub engine: Engine,
    pub text: Arc<Text>,
    pub plan: Arc<Plan>,
    pub info: serde_json::Value,
}

impl Server {
    pub fn new(config: ApiConfig) -> Result<Self> {
        Ok(Self {
            status: Arc::default(),
            metrics: Arc::new(Metrics::new()?),
            service: OnceLock::new(),
            client_timeout: config.client_timeout,
            model_names: config.model_names,
            api_key: config.api_key.as_deref().map(ApiKey::new).transpose()?,
            lanes: Lanes::default(),
            started: chrono::Utc::now().timestamp(),
        })
    }

    fn ready_service(&self) -> Result<&Service, ApiError> {
        let phase = self.status.report().phase;
        let unready = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server is {}", phase.words()));
        self.service.get().filter(|_| phase == Phase::Ready).ok_or_else(unready)
    }

    fn served_name(&self, asked: Option<&str>) -> Result<&str, ApiError> {
        let asked = asked.unwrap_or_default();
        let by_default = self.model_names.first().filter(|_| PLACEHOLDER_NAMES.contains(&asked));
        self.model_names.iter().find(|name| *name == asked).or(by_default).map(String::as_str).ok_or_else(|| {
            let problem =
                format!("the model `{asked}` is not served here; use one of: {}", self.model_names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, problem).with_code("model_not_found")
        })
    }
}

pub fn routes(server: Arc<Server>) -> Router {
    Router::new()
        .route("/v1/completions", post(openai::text))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/", post(tgi::either))
        .route("/generate", post(tgi::whole))
        .route("/generate_stream", post(tgi::streamed))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/info", get(probes::info))
        .route("/openapi.json", get(probes::openapi))
        .fallback(async |method: Method, uri: Uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
        })
        .layer(axum::middleware::from_fn_with_state(server.clone(), access::guard))
        // Kubernetes and Prometheus have no key, and would fill the log.
        .route("/readyz", get(probes::ready))
        .route("/health", get(probes::ready))
        .route("/livez", get(probes::live))
        .route("/metrics", get(probes::metrics))
        .with_state(server)
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    ApiError::new(status, format!("there is no {method} {}", uri.path()))
}
