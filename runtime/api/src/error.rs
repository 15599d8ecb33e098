//! Error responses, in OpenAI's and TGI's formats.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shardwright_engine::{MemoryError, RequestError};

const MAX_MESSAGE_CHARACTERS: usize = 1000;

/// An error response. It has OpenAI's format by default, and TGI's through `into_tgi_response`.
#[derive(Clone, Debug)]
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

    pub fn too_long(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::invalid(param, problem).with_code("context_length_exceeded")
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

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    /// TGI's clients choose which exception to raise by `error_type`.
    pub fn tgi_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => "overloaded",
            status if status.is_server_error() => "generation",
            _ => "validation",
        };
        json!({"error": self.message, "error_type": kind})
    }

    pub fn into_tgi_response(self) -> Response {
        let status =
            if self.status == StatusCode::BAD_REQUEST { StatusCode::UNPROCESSABLE_ENTITY } else { self.status };
        respond(status, self.tgi_body())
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
        respond(self.status, self.body())
    }
}

fn respond(status: StatusCode, body: Value) -> Response {
    let mut response = (status, Json(body)).into_response();
    if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// Truncates a message, because it may quote a value that is megabytes long.
fn shortened(message: String) -> String {
    match message.char_indices().nth(MAX_MESSAGE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &message[..end]),
        None => message,
    }
}
