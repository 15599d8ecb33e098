//! The inputs of one request for embeddings or scores: their memory, their run through the engine, and their log line.

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shardwright_engine::{PoolingInput, PoolingRequest};

use crate::admission::AdmittedRequest;
use crate::body::Ignored;
use crate::error::ApiError;
use crate::limits;
use crate::pooling_config::PoolingConfig;
use crate::server::Server;
use crate::token_ids::check_vocabulary;

/// An input's vectors and its place in the engine's queue, without their contents.
const INPUT_BYTES: usize = 256;

/// What both routes take.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct PoolingFields {
    model: Option<String>,
    /// Cuts each input to so many tokens, if that is below the model's limit. -1 is that limit.
    truncate_prompt_tokens: Option<i64>,
    /// A request with a lower number runs first. 0 by default.
    priority: Option<i64>,
    /// Goes into the reply's `id`.
    request_id: Option<String>,
    #[serde(rename = "user")]
    _user: Ignored,
    /// Has no effect, since nothing is cached.
    #[serde(rename = "cache_salt")]
    _cache_salt: Ignored,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct PoolingUsage {
    /// After any cut.
    prompt_tokens: usize,
    total_tokens: usize,
}

/// Dropping it releases the request's queue permit and its memory.
pub struct Batch {
    pub admitted: AdmittedRequest,
    /// For the reply.
    pub id: String,
    pub model: String,
    /// The limit of one input.
    pub max_tokens: usize,
    request: PoolingRequest,
    tokens: usize,
    vocabulary: usize,
    output_bytes: usize,
}

impl Batch {
    /// The model gives `output_size` numbers for each input.
    pub fn new(
        fields: PoolingFields,
        output_size: usize,
        config: &PoolingConfig,
        server: &Server,
        admitted: AdmittedRequest,
    ) -> Result<Self, ApiError> {
        let (model, lora) = server.served_model(fields.model.as_deref())?;
        let max_tokens = match fields.truncate_prompt_tokens {
            None | Some(-1) => config.max_tokens,
            Some(kept @ 1..) => config.max_tokens.min(kept as usize),
            Some(_) => return Err(ApiError::invalid("truncate_prompt_tokens", "must be at least 1, or -1")),
        };
        if fields.request_id.as_ref().is_some_and(|id| id.len() > limits::REQUEST_ID_BYTES) {
            return Err(ApiError::invalid("request_id", format!("may have up to {} bytes", limits::REQUEST_ID_BYTES)));
        }
        Ok(Self {
            id: fields.request_id.unwrap_or_else(|| admitted.id.clone()),
            admitted,
            model: model.into(),
            max_tokens,
            request: PoolingRequest { inputs: Vec::new(), priority: fields.priority.unwrap_or(0), lora },
            tokens: 0,
            vocabulary: server.loaded_service()?.text.vocabulary.size,
            output_bytes: output_size * size_of::<f32>(),
        })
    }

    /// Also reserves the memory for the input's result.
    pub fn push(&mut self, param: &str, input: PoolingInput) -> Result<(), ApiError> {
        if input.tokens.is_empty() {
            return Err(ApiError::invalid(param, "has no tokens"));
        }
        check_vocabulary(param, input.tokens.iter().copied(), self.vocabulary)?;
        self.admitted.memory.grow(INPUT_BYTES + input.tokens.capacity() * size_of::<u32>() + self.output_bytes)?;
        self.tokens += input.tokens.len();
        self.request.inputs.push(input);
        Ok(())
    }

    pub fn usage(&self) -> PoolingUsage {
        PoolingUsage { prompt_tokens: self.tokens, total_tokens: self.tokens }
    }

    /// The model's output for each input. Dropping the future cancels the request.
    pub async fn run(&mut self, server: &Server) -> Result<Vec<Vec<f32>>, ApiError> {
        self.admitted.memory.start(0)?;
        let (inputs, lora) = (std::mem::take(&mut self.request.inputs), self.request.lora.take());
        let request = PoolingRequest { inputs, lora, ..self.request };
        let mut record = Record { batch: self, server, inputs: request.inputs.len(), outcome: "cancelled" };
        let outputs = match server.loaded_service()?.engine.pool(request).await {
            Ok(Ok(outputs)) => Ok(outputs),
            Ok(Err(error)) => Err(error.into()),
            Err(_) => {
                Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server stopped before the reply was complete"))
            }
        };
        record.outcome = if outputs.is_ok() { "completed" } else { "failed" };
        outputs
    }
}

/// Logs and times a run, however it ends.
struct Record<'a> {
    batch: &'a Batch,
    server: &'a Server,
    inputs: usize,
    outcome: &'static str,
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let Self { batch: Batch { admitted, tokens, .. }, server, inputs, outcome } = *self;
        let (request_id, seconds) = (&admitted.id, admitted.received.elapsed().as_secs_f64());
        server.metrics.request_duration.observe(seconds);
        tracing::info!(request_id, outcome, inputs, prompt_tokens = tokens, seconds, "pooled");
    }
}
