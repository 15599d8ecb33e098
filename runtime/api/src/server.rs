//! The state that all handlers share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use axum::http::StatusCode;
use shardwright_engine::{Engine, Metrics};
use shardwright_planner::Plan;
use shardwright_text::TextProcessor;
use shardwright_worker::{Phase, Status};

use crate::api_key::ApiKey;
use crate::error::ApiError;
use crate::limits::PreprocessLimits;

/// Model names that mean the default model. TGI ignores the name, so its clients send these.
const PLACEHOLDER_NAMES: [&str; 3] = ["", "tgi", "dummy"];

pub struct ApiConfig {
    /// The names that a request may give as `model`. There must be at least one.
    pub model_names: Vec<String>,
    pub api_key: Option<String>,
    pub client_timeout: Duration,
}

pub struct Server {
    pub status: Arc<Status>,
    pub metrics: Arc<Metrics>,
    /// Set when the warmup has passed.
    pub service: OnceLock<Service>,
    /// How long a client may take to send its body, or go without reading the response.
    pub client_timeout: Duration,
    /// The first is the default, for requests that name no model.
    pub(crate) model_names: Vec<String>,
    pub(crate) api_key: Option<ApiKey>,
    pub(crate) preprocess_limits: PreprocessLimits,
    pub(crate) started: i64,
}

/// What serving needs from a loaded model.
pub struct Service {
    pub engine: Engine,
    pub text: Arc<TextProcessor>,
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
            preprocess_limits: PreprocessLimits::default(),
            started: chrono::Utc::now().timestamp(),
        })
    }

    pub(crate) fn ready_service(&self) -> Result<&Service, ApiError> {
        let phase = self.status.report().phase;
        let unready = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server is {}", phase.words()));
        self.service.get().filter(|_| phase == Phase::Ready).ok_or_else(unready)
    }

    pub(crate) fn served_name(&self, asked: Option<&str>) -> Result<&str, ApiError> {
        let asked = asked.unwrap_or_default();
        let by_default = self.model_names.first().filter(|_| PLACEHOLDER_NAMES.contains(&asked));
        self.model_names.iter().find(|name| *name == asked).or(by_default).map(String::as_str).ok_or_else(|| {
            let problem =
                format!("the model `{asked}` is not served here; use one of: {}", self.model_names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, problem).with_code("model_not_found")
        })
    }
}
