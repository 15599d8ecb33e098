//! Reads a server's error responses.

use serde_json::Value;

const MAX_QUOTED_CHARACTERS: usize = 300;

/// The message of an OpenAI-style error, or the start of any other body.
pub fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    json["error"]["message"].as_str().unwrap_or(body).trim().chars().take(MAX_QUOTED_CHARACTERS).collect()
}
