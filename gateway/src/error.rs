//! The errors that the gateway itself answers with.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use shardwright_protocol::{ErrorBody, shortened};

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: shortened(message.into()), code: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unknown_model(name: &str) -> Self {
        let message = format!("the model `{name}` is not served here; GET /v1/models lists those that are");
        Self { code: Some("model_not_found"), ..Self::new(StatusCode::NOT_FOUND, message) }
    }

    pub fn wrong_key() -> Self {
        let message = "send this model's API key as a bearer token, or as x-api-key";
        Self { code: Some("invalid_api_key"), ..Self::new(StatusCode::UNAUTHORIZED, message) }
    }

    pub fn overloaded(what: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{what}; try again shortly"))
    }

    pub fn unavailable(name: &str, cause: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("the model `{name}` has no ready replica. {cause}"))
    }

    /// In the format of the API that `path` belongs to.
    pub fn into_response_for(self, path: &str) -> Response {
        let body = ErrorBody { status: self.status, message: &self.message, param: None, code: self.code };
        let mut response = match path {
            "/" | "/generate" | "/generate_stream" => Json(body.for_tgi()).into_response(),
            _ if path.starts_with("/v1/messages") => Json(body.for_anthropic()).into_response(),
            _ => Json(body.for_openai()).into_response(),
        };
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "10")),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        *response.status_mut() = self.status;
        response
    }
}
