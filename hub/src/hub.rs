//! The client, and how it pins a revision to a commit.

use std::fmt;

use crate::names::{FileRef, is_sha1};
use crate::transport::Transport;
use crate::{Cache, Error, RetryPolicy, Snapshot, environment, http_error};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MAX_CONFIG_BYTES: usize = 4 << 20;

/// A client for one hub, with an optional token. Clones share their connections.
#[derive(Clone)]
pub struct Hub {
    transport: Transport,
}

/// A model's config.json, and the commit that it was read from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PinnedConfig {
    pub commit: String,
    pub json: String,
}

impl Hub {
    pub fn new(endpoint: &str, token: Option<String>) -> Result<Self, Error> {
        Ok(Self { transport: Transport::new(endpoint)? }.with_token(token))
    }

    /// Reads `HF_ENDPOINT`, `HF_HUB_DOWNLOAD_TIMEOUT`, and `HF_TOKEN` or else the token file under `HF_HOME`.
    pub fn from_env() -> Result<Self, Error> {
        let default = RetryPolicy::default();
        let retry_policy = RetryPolicy { stall: environment::stall_timeout().unwrap_or(default.stall), ..default };
        Ok(Self::new(&environment::endpoint(), environment::token()?)?.with_retry_policy(retry_policy))
    }

    /// The same hub with another token. White space around it, as files and Secrets often have, is dropped.
    pub fn with_token(&self, token: Option<String>) -> Self {
        let mut hub = self.clone();
        hub.transport.token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        hub
    }

    pub fn with_retry_policy(&self, retry_policy: RetryPolicy) -> Self {
        let mut hub = self.clone();
        hub.transport.retry_policy = retry_policy;
        hub
    }

    /// Reads config.json into memory. It touches no disk, and does not wait out an outage.
    pub async fn config(&self, repo: &str, revision: &str) -> Result<PinnedConfig, Error> {
        let config = FileRef::new(repo, revision, CONFIG)?;
        match self.transport.retry_policy.quick().retry(|| self.read_pinned(config)).await {
            Err(error) => Err(self.detect_adapter(config, error).await),
            pinned => pinned,
        }
    }

    /// Pins `revision` of a model, which must have a config.json. A cached commit needs no network;
    /// a cached branch or tag serves when the hub cannot be reached.
    pub async fn snapshot(&self, cache: &Cache, repo: &str, revision: &str) -> Result<Snapshot, Error> {
        let config = FileRef::new(repo, revision, CONFIG)?;
        let store = cache.repo(repo);
        let cached = store.commit_of(revision).filter(|commit| store.snapshot(commit).join(CONFIG).is_file());
        let retry_policy = self.transport.retry_policy;
        let commit = match cached {
            Some(commit) if commit == revision => commit,
            Some(commit) => match retry_policy.quick().retry(|| self.resolve(config)).await {
                Ok(newest) => newest,
                Err(error @ Error::Unreachable { .. }) => {
                    tracing::warn!("using the cached commit {commit} for {revision} of {repo}: {error}");
                    commit
                }
                Err(error) => return Err(self.detect_adapter(config, error).await),
            },
            None => match retry_policy.retry(|| self.resolve(config)).await {
                Ok(commit) => commit,
                Err(error) => return Err(self.detect_adapter(config, error).await),
            },
        };
        store.pin(revision, &commit)?;
        Ok(Snapshot::new(self.transport.clone(), store, repo, commit))
    }

    async fn resolve(&self, file_ref: FileRef<'_>) -> Result<String, Error> {
        let named = self.transport.head(file_ref).await?.commit;
        commit_of(file_ref, named)?.ok_or_else(|| file_ref.bad_response("the X-Repo-Commit header names no commit"))
    }

    async fn read_pinned(&self, file_ref: FileRef<'_>) -> Result<PinnedConfig, Error> {
        let (named, json) = self.read(file_ref).await?;
        if let Some(commit) = commit_of(file_ref, named)? {
            return Ok(PinnedConfig { commit, json });
        }
        // Some mirrors name the commit only in answer to HEAD. The branch may move meanwhile, so read again.
        let commit = self.resolve(file_ref).await?;
        let (_, json) = self.read(FileRef { revision: &commit, ..file_ref }).await?;
        Ok(PinnedConfig { commit, json })
    }

    async fn read(&self, file_ref: FileRef<'_>) -> Result<(Option<String>, String), Error> {
        let (metadata, mut body) = self.transport.get(file_ref, 0).await?;
        let mut bytes = Vec::new();
        while let Some(chunk) = self.transport.next_chunk(&mut body).await? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > MAX_CONFIG_BYTES {
                return Err(file_ref.bad_response(format!("it is larger than {} MiB", MAX_CONFIG_BYTES >> 20)));
            }
        }
        let text = String::from_utf8(bytes).map_err(|_| file_ref.bad_response("it is not UTF-8 text"))?;
        Ok((metadata.commit, text))
    }

    /// Replaces "no config.json" with a more exact error if the repository holds only an adapter.
    async fn detect_adapter(&self, config: FileRef<'_>, error: Error) -> Error {
        let adapter = FileRef { file: ADAPTER_CONFIG, ..config };
        if http_error::is_absent_file(&error) && self.transport.head(adapter).await.is_ok() {
            return Error::AdapterOnly { repo: config.repo.to_owned() };
        }
        error
    }
}

/// The commit that a response came from. `named` is from its header, which may be absent. If the request was for a
/// commit, the header must not name another.
fn commit_of(file_ref: FileRef, named: Option<String>) -> Result<Option<String>, Error> {
    let asked = Some(file_ref.revision.to_owned()).filter(|revision| is_sha1(revision));
    match (asked, named.filter(|commit| is_sha1(commit))) {
        (Some(asked), Some(named)) if asked != named => {
            Err(file_ref.bad_response(format!("it came from commit {named} instead of {asked}")))
        }
        (asked, named) => Ok(asked.or(named)),
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = &self.transport;
        f.debug_struct("Hub").field("host", &transport.host()).field("has_token", &transport.token.is_some()).finish()
    }
}
