//! An error in the format of each API. The gateway's own errors look like a pod's.

use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

const MAX_MESSAGE_CHARACTERS: usize = 1000;

pub struct ErrorBody<'a> {
    pub status: StatusCode,
    pub message: &'a str,
    pub param: Option<&'a str>,
    pub code: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct OpenAiError<'a> {
    error: OpenAiErrorDetails<'a>,
}

#[derive(Serialize, JsonSchema)]
struct OpenAiErrorDetails<'a> {
    message: &'a str,
    r#type: &'static str,
    param: Option<&'a str>,
    code: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct AnthropicError<'a> {
    r#type: &'static str,
    error: AnthropicErrorDetails<'a>,
}

#[derive(Serialize, JsonSchema)]
struct AnthropicErrorDetails<'a> {
    r#type: &'static str,
    message: &'a str,
}

/// A bad parameter gets 422.
#[derive(Serialize, JsonSchema)]
pub struct TgiError<'a> {
    error: &'a str,
    /// TGI's clients choose which exception to raise by it.
    error_type: &'static str,
}

impl<'a> ErrorBody<'a> {
    pub fn for_openai(&self) -> OpenAiError<'a> {
        let r#type = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let (message, param) = (self.message, self.param);
        OpenAiError { error: OpenAiErrorDetails { message, r#type, param, code: self.code } }
    }

    pub fn for_anthropic(&self) -> AnthropicError<'a> {
        let r#type = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        AnthropicError { r#type: "error", error: AnthropicErrorDetails { r#type, message: self.message } }
    }

    pub fn for_tgi(&self) -> TgiError<'a> {
        let error_type = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => "overloaded",
            status if status.is_server_error() => "generation",
            _ => "validation",
        };
        TgiError { error: self.message, error_type }
    }
}

/// Truncates a message, because it may quote a value that is megabytes long.
pub fn shortened(message: String) -> String {
    match message.char_indices().nth(MAX_MESSAGE_CHARACTERS) {
        Some((end, _)) => format!("{}…", &message[..end]),
        None => message,
    }
}
