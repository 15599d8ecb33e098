//! The API keys, which clients send as a bearer token, or as Anthropic's `x-api-key`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, header};
use sha2::{Digest, Sha256};

const RELOAD_INTERVAL: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: usize = 64 << 10;

/// A key's SHA-256. Comparing digests keeps the comparison's timing from leaking a key.
type KeyDigest = [u8; 32];

pub struct ApiKeys {
    /// Decided at the start, so that nothing that happens to the file can open the server.
    is_open: bool,
    digests: RwLock<Vec<KeyDigest>>,
    /// A file to read again and again.
    file: Option<PathBuf>,
}

impl ApiKeys {
    /// The keys in `file` take the place of `keys`.
    pub fn new(keys: &[String], file: Option<PathBuf>) -> Result<Self> {
        let digests = if let Some(file) = &file {
            if !keys.is_empty() {
                tracing::info!("only the API keys in {} count, and not the one given beside it", file.display());
            }
            read(file)?
        } else {
            let has_empty = keys.iter().any(|key| key.trim().is_empty());
            ensure!(!has_empty, "the API key is empty; unset SHARDWRIGHT_API_KEY to serve without one");
            keys.iter().map(|key| digest(key)).collect()
        };
        Ok(Self { is_open: digests.is_empty(), digests: RwLock::new(digests), file })
    }

    /// A server that started without keys admits everybody.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let credentials = text(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let digests = self.digests.read().unwrap_or_else(PoisonError::into_inner);
        self.is_open || bearer.into_iter().chain(text("x-api-key")).any(|key| digests.contains(&digest(key)))
    }

    /// Follows the file's changes. Never returns.
    pub async fn reload(&self) {
        let Some(file) = &self.file else { return std::future::pending().await };
        let mut has_failed = false;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let path = file.clone();
            let keys = tokio::task::spawn_blocking(move || read(&path)).await.unwrap_or_else(|error| Err(error.into()));
            let failed_before = std::mem::replace(&mut has_failed, keys.is_err());
            match keys {
                Ok(digests) => {
                    if self.replace(digests) {
                        tracing::info!("the API keys in {} have changed", file.display());
                    }
                }
                // One failure may only mean that the file is being replaced.
                Err(error) => {
                    if failed_before && self.replace(Vec::new()) {
                        tracing::error!("no key is admitted until this is mended: {error:#}");
                    }
                }
            }
        }
    }

    /// Returns whether that changed anything.
    fn replace(&self, digests: Vec<KeyDigest>) -> bool {
        let mut current = self.digests.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, digests) != *current
    }
}

fn read(path: &Path) -> Result<Vec<KeyDigest>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let keys = read.map_err(Into::into).and_then(|_| parse(&bytes));
    keys.with_context(|| format!("the API key file {} cannot be used", path.display()))
}

/// One key on each line. No error quotes the file.
fn parse(bytes: &[u8]) -> Result<Vec<KeyDigest>> {
    ensure!(bytes.len() <= MAX_FILE_BYTES, "it has over {MAX_FILE_BYTES} bytes");
    let text = str::from_utf8(bytes).context("it is not UTF-8")?.trim_start_matches('\u{feff}');
    let keys = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
    ensure!(!keys.is_empty(), "the API key is empty");
    // Otherwise a comment, JSON's brackets or YAML's dashes would be keys that anyone can guess.
    let is_token = |line: &&str| {
        line.contains(char::is_alphanumeric)
            && line.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte))
    };
    ensure!(
        keys.len() == 1 || keys.iter().all(is_token),
        "of several lines, each must be a key of letters, digits and -._~+/="
    );
    Ok(keys.into_iter().map(digest).collect())
}

/// Trims the key, because a Secret that was made from a file often ends in a newline.
fn digest(key: &str) -> KeyDigest {
    Sha256::digest(key.trim()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_syntax_of_a_list_is_not_taken_for_keys() {
        for text in ["[\n  \"a\",\n  \"b\"\n]", "---\na", "- a\n- b", "#old\na", "keys:\n  a"] {
            assert!(parse(text.as_bytes()).is_err(), "{text}");
        }
        assert_eq!(parse(b"sk-a_1\r\n+b/2==\r\n").unwrap(), ["sk-a_1", "+b/2=="].map(digest));
    }
}
