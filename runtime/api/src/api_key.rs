//! The API keys, which clients send as a bearer token, or as Anthropic's `x-api-key`.

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, header};
use sha2::{Digest, Sha256};

/// Holds each key's SHA-256. Comparing digests keeps the comparison's timing from leaking a key.
pub struct ApiKeys(Vec<[u8; 32]>);

impl ApiKeys {
    pub fn new(keys: &[String]) -> Result<Self> {
        let has_empty = keys.iter().any(|key| key.trim().is_empty());
        ensure!(!has_empty, "the API key is empty; unset SHARDWRIGHT_API_KEY to serve without one");
        Ok(Self(keys.iter().map(|key| digest(key)).collect()))
    }

    /// A server without keys admits everybody.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let credentials = text(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        self.0.is_empty() || bearer.into_iter().chain(text("x-api-key")).any(|key| self.0.contains(&digest(key)))
    }
}

/// Trims the key, because a Secret that was made from a file often ends in a newline.
fn digest(key: &str) -> [u8; 32] {
    Sha256::digest(key.trim()).into()
}
