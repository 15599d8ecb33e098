//! Error responses, in each dialect's format.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use shardwright_engine::{MemoryError, RequestError};
pub use shardwright_protocol::{AnthropicError, OpenAiError, TgiError};
use shardwright_protocol::{ErrorBody, shortened};

const UNSUPPORTED_TASK: &str = "unsupported_task";

/// An error response. It has OpenAI's format by default.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: shortened(message.into()), param: None, code: None }
    }

    pub fn invalid(param: &str, problem: impl std::fmt::Display) -> Self {
        Self {
            param: Some(shortened(param.to_owned())),
            ..Self::new(StatusCode::BAD_REQUEST, format!("`{param}`: {problem}"))
        }
    }

    /// For an error from templating or tokenizing, which may be a lack of memory.
    pub fn in_param(param: &str, error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(error @ (MemoryError::Exhausted | MemoryError::Cancelled)) => (*error).into(),
            _ => Self::invalid(param, error),
        }
    }

    /// Clients know an overflow by these words, and then shorten the conversation or turn to a larger model. The first
    /// are Anthropic's, and the last OpenAI's.
    pub fn too_long(param: &str, problem: impl std::fmt::Display, context: usize) -> Self {
        let problem =
            format!("the prompt is too long: {problem}. This model's maximum context length is {context} tokens.");
        Self::invalid(param, problem).with_code("context_length_exceeded")
    }

    /// For a route that the model cannot serve.
    pub fn unsupported_task(problem: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, problem).with_code(UNSUPPORTED_TASK)
    }

    pub fn overloaded() -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly")
    }

    pub fn internal(problem: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, problem.to_string())
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    fn body(&self) -> ErrorBody<'_> {
        ErrorBody { status: self.status, message: &self.message, param: self.param.as_deref(), code: self.code }
    }

    pub fn for_openai(&self) -> OpenAiError<'_> {
        self.body().for_openai()
    }

    /// The `error.code` of a response that has failed.
    pub fn responses_code(&self) -> &'static str {
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_server_error() => "server_error",
            _ => "invalid_prompt",
        }
    }

    pub fn for_anthropic(&self) -> AnthropicError<'_> {
        self.body().for_anthropic()
    }

    pub fn for_tgi(&self) -> TgiError<'_> {
        self.body().for_tgi()
    }

    pub fn into_anthropic_response(self) -> Response {
        respond(self.status, self.for_anthropic())
    }

    pub fn into_tgi_response(self) -> Response {
        let is_bad_parameter = self.status == StatusCode::BAD_REQUEST && self.code != Some(UNSUPPORTED_TASK);
        let status = if is_bad_parameter { StatusCode::UNPROCESSABLE_ENTITY } else { self.status };
        respond(status, self.for_tgi())
    }

    /// For an error that comes before any handler.
    pub fn into_response_for(self, uri: &Uri) -> Response {
        if uri.path().starts_with("/v1/messages") { self.into_anthropic_response() } else { self.into_response() }
    }
}

impl From<MemoryError> for ApiError {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::TooLarge { .. } => {
                Self::new(StatusCode::BAD_REQUEST, format!("the request is too large: {error}"))
            }
            MemoryError::Exhausted | MemoryError::Cancelled => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, error.to_string())
            }
        }
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::Invalid(cause) => Self::new(StatusCode::BAD_REQUEST, cause),
            RequestError::Memory(error) => error.into(),
            RequestError::Internal(cause) => Self::internal(cause),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        respond(self.status, self.for_openai())
    }
}

fn respond(status: StatusCode, body: impl Serialize) -> Response {
    let mut response = (status, Json(body)).into_response();
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
