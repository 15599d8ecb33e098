//! The API key, which clients send as a bearer token.

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, header};
use sha2::{Digest, Sha256};

/// Holds the key's SHA-256. Comparing digests keeps the comparison's timing from leaking the key.
#[derive(PartialEq)]
pub struct ApiKey([u8; 32]);

impl ApiKey {
    /// Trims the key, because a Secret that was made from a file often ends in a newline.
    pub fn new(key: &str) -> Result<Self> {
        ensure!(!key.trim().is_empty(), "the API key is empty; unset SHARDWRIGHT_API_KEY to serve without one");
        Ok(Self(Sha256::digest(key.trim()).into()))
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        credentials.is_some_and(|(scheme, key)| {
            scheme.eq_ignore_ascii_case("bearer") && Self::new(key).is_ok_and(|given| given == *self)
        })
    }
}
