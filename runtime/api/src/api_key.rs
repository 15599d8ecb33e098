//! The server's API keys, which a file may change while it runs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::HeaderMap;
use shardwright_protocol::{KeyDigests, MAX_KEY_FILE_BYTES};

const RELOAD_INTERVAL: Duration = Duration::from_millis(500);

pub struct ApiKeys {
    /// Decided at the start, so that nothing that happens to the file can open the server.
    is_open: bool,
    digests: RwLock<KeyDigests>,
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
            KeyDigests::of(keys)
        };
        Ok(Self { is_open: keys.is_empty() && file.is_none(), digests: RwLock::new(digests), file })
    }

    /// A server that started without keys admits everybody.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        self.is_open || self.digests.read().unwrap_or_else(PoisonError::into_inner).admit(headers)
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
                    if failed_before && self.replace(KeyDigests::default()) {
                        tracing::error!("no key is admitted until this is mended: {error:#}");
                    }
                }
            }
        }
    }

    /// Returns whether that changed anything.
    fn replace(&self, digests: KeyDigests) -> bool {
        let mut current = self.digests.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, digests) != *current
    }
}

fn read(path: &Path) -> Result<KeyDigests> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_KEY_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let keys = read.map_err(Into::into).and_then(|_| KeyDigests::parse(&bytes));
    keys.with_context(|| format!("the API key file {} cannot be used", path.display()))
}
