//! The state that all handlers share.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use axum::http::StatusCode;
use clap::ValueEnum;
use serde_json::{Value, json};
use shardwright_engine::{Engine, MemoryBudget, Metrics, allocator};
use shardwright_loader::LoraAdapter;
use shardwright_planner::{Bytes, Plan, Task};
use shardwright_protocol::PLACEHOLDER_NAMES;
use shardwright_text::TextProcessor;
use shardwright_worker::{Phase, Status};
use tower_http::cors::CorsLayer;

use crate::adapters::Adapters;
use crate::api_key::ApiKeys;
use crate::cors;
use crate::defaults::RequestDefaults;
use crate::drain::Drain;
use crate::error::ApiError;
use crate::grammar::Trials;
use crate::load::OpenRequests;
use crate::pooling_config::PoolingConfig;
use crate::pools::Pools;

/// The memory for requests until the model is loaded, and if its tokenizer leaves less.
const LEAST_BUDGET: usize = 128 << 20;
/// Memory is often freed just after its reservation, and trimming must not take much of a core.
const TRIM_DELAY: Duration = Duration::from_millis(20);

pub struct ApiConfig {
    /// The names that a request may give as `model`. There must be at least one.
    pub model_names: Vec<String>,
    /// A request needs one of these, if there are any.
    pub api_keys: Vec<String>,
    /// Has the keys in place of `api_keys`, and may change while the server runs.
    pub api_key_file: Option<PathBuf>,
    /// For CORS. `*` is any origin.
    pub allowed_origins: Vec<String>,
    pub client_timeout: Duration,
}

impl ApiConfig {
    /// Those that mean the base model, and so cannot be an adapter's.
    pub fn reserved_names(self) -> Vec<String> {
        self.model_names.into_iter().chain(PLACEHOLDER_NAMES.map(String::from)).collect()
    }
}

pub struct Server {
    pub adapters: Arc<Adapters>,
    pub status: Arc<Status>,
    pub metrics: Arc<Metrics>,
    /// Set when the warmup has passed.
    pub(crate) service: OnceLock<Service>,
    /// How long a client may take to send its headers or its body, or go without reading the response.
    pub(crate) client_timeout: Duration,
    /// The first is the default, for requests that name no model.
    pub(crate) model_names: Vec<String>,
    pub(crate) api_keys: ApiKeys,
    pub(crate) drain: Drain,
    pub(crate) open_requests: OpenRequests,
    pub(crate) cors: Option<CorsLayer>,
    pub(crate) memory: Arc<MemoryBudget>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) trials: Trials,
    pub(crate) started: i64,
}

/// What serving needs from a loaded model.
pub struct Service {
    pub engine: Engine,
    pub text: Arc<TextProcessor>,
    pub plan: Arc<Plan>,
    pub defaults: RequestDefaults,
    /// For a model that embeds or reranks.
    pub pooling: Option<PoolingConfig>,
    pub info: Value,
}

impl Service {
    /// `info`, with what decides how requests are read and answered.
    pub(crate) fn describe(&self) -> Value {
        let mut info = self.info.clone();
        info["samplingDefaults"] = json!(self.defaults.sampling.0);
        info["toolCallParser"] = json!(self.text.tool_format.and_then(name_of));
        info["reasoningParser"] = json!(name_of(self.text.reasoning_format));
        if let Some(pooling) = &self.pooling {
            info["pooling"] = pooling.describe(self.plan.task());
        }
        info
    }

    /// Refuses a route that is for another task than the model's.
    pub(crate) fn check_task(&self, task: Task) -> Result<(), ApiError> {
        let (does, routes) = match self.plan.task() {
            own if own == task => return Ok(()),
            Task::Embed => ("makes embeddings", "/v1/embeddings"),
            Task::Rerank => ("reranks documents", "/v1/rerank"),
            _ if self.text.chat().is_ok() => ("generates text", "/v1/chat/completions or /v1/completions"),
            _ => ("generates text", "/v1/completions"),
        };
        let own = self.plan.task();
        Err(ApiError::unsupported_task(format!("this model {does} (its task is `{own}`, not `{task}`); use {routes}")))
    }

    pub(crate) fn pooling(&self, task: Task) -> Result<&PoolingConfig, ApiError> {
        self.check_task(task)?;
        self.pooling.as_ref().ok_or_else(|| ApiError::internal("there is no pooling config"))
    }
}

/// As its flag spells it.
fn name_of(format: impl ValueEnum) -> Option<String> {
    Some(format.to_possible_value()?.get_name().into())
}

impl Server {
    pub fn new(config: ApiConfig) -> Result<Self> {
        Ok(Self {
            adapters: Arc::default(),
            status: Arc::default(),
            metrics: Arc::new(Metrics::new()?),
            service: OnceLock::new(),
            client_timeout: config.client_timeout,
            model_names: config.model_names,
            api_keys: ApiKeys::new(&config.api_keys, config.api_key_file)?,
            drain: Drain::default(),
            open_requests: OpenRequests::default(),
            cors: cors::layer(&config.allowed_origins)?,
            memory: MemoryBudget::new(LEAST_BUDGET),
            pools: Arc::new(Pools::new()?),
            trials: Trials::default(),
            started: chrono::Utc::now().timestamp(),
        })
    }

    /// Gives requests the memory that the plan leaves them.
    pub fn set_service(&self, service: Service) -> &Service {
        let planned = service.plan.request_memory(Bytes(service.text.memory as u64)).0 as usize;
        if planned < LEAST_BUDGET {
            let excess = Bytes((LEAST_BUDGET - planned) as u64);
            tracing::warn!("the tokenizer is so large that the process may exceed its planned host memory by {excess}");
        }
        self.memory.resize(planned.max(LEAST_BUDGET));
        self.service.get_or_init(|| service)
    }

    /// Turns unready, and resolves when no client needs the server any more.
    pub async fn drain(&self) {
        self.status.enter(Phase::Draining);
        self.drain.run().await;
    }

    /// Never returns.
    pub(crate) async fn trim_heap(&self) {
        loop {
            self.memory.much_released().await;
            tokio::time::sleep(TRIM_DELAY).await;
            let _ = tokio::task::spawn_blocking(allocator::trim).await;
        }
    }

    /// For a request that has been admitted, which is still served during a drain.
    pub(crate) fn loaded_service(&self) -> Result<&Service, ApiError> {
        self.service.get().ok_or_else(|| ApiError::internal("there is no service"))
    }

    /// A draining server is unready, but still serves the connections that its drain waits for.
    pub(crate) fn ready_service(&self, is_too_late: bool) -> Result<&Service, ApiError> {
        let phase = self.status.report().phase;
        // Only a worker is ready without a service.
        let state =
            if phase == Phase::Ready { "a worker; send requests to its leader, node rank 0" } else { phase.words() };
        let unready = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the server is {state}"));
        let is_serving = phase == Phase::Ready || (phase == Phase::Draining && !is_too_late);
        self.service.get().filter(|_| is_serving).ok_or_else(unready)
    }

    /// The name for the reply, and the adapter if it is one's.
    pub(crate) fn served_model<'a>(
        &'a self,
        asked: Option<&'a str>,
    ) -> Result<(&'a str, Option<Arc<LoraAdapter>>), ApiError> {
        let asked = asked.unwrap_or_default();
        let by_default = self.model_names.first().filter(|_| PLACEHOLDER_NAMES.contains(&asked));
        if let Some(name) = self.model_names.iter().find(|name| *name == asked).or(by_default) {
            return Ok((name, None));
        }
        let adapter = self.adapters.find(asked).ok_or_else(|| {
            let names = [self.model_names.clone(), self.adapters.names()].concat().join(", ");
            let problem = format!("the model `{asked}` is not served here; use one of: {names}");
            ApiError::new(StatusCode::NOT_FOUND, problem).with_code("model_not_found")
        })?;
        Ok((asked, Some(adapter?)))
    }
}
