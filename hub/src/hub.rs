//! The client, and how it pins a revision to a commit.

use std::collections::BTreeMap;
use std::fmt;

use crate::config::{PinnedConfig, read_body, read_pinned};
use crate::error::OFFLINE;
use crate::names::FileRef;
use crate::transport::Transport;
use crate::{Cache, Error, RetryPolicy, Snapshot, environment, http_error};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// A client for one hub, with an optional token. Clones share their connections.
#[derive(Clone)]
pub struct Hub {
    transport: Transport,
}

impl Hub {
    pub fn new(endpoint: &str, token: Option<String>) -> Result<Self, Error> {
        Ok(Self { transport: Transport::new(endpoint)? }.with_token(token))
    }

    /// Reads `HF_ENDPOINT`, `HF_HUB_DOWNLOAD_TIMEOUT`, `HF_HUB_OFFLINE`, and `HF_TOKEN` or else the token file under
    /// `HF_HOME`.
    pub fn from_env() -> Result<Self, Error> {
        Self::from_env_with(&BTreeMap::new())
    }

    /// The same, with `variables` in place of the process's endpoint, token and `HF_HUB_OFFLINE`.
    #[doc(hidden)]
    pub fn from_env_with(variables: &BTreeMap<String, String>) -> Result<Self, Error> {
        let default = RetryPolicy::default();
        let retry_policy = RetryPolicy { stall: environment::stall_timeout().unwrap_or(default.stall), ..default };
        let mut hub = Self::new(&environment::endpoint(variables), environment::token(variables)?)?
            .with_retry_policy(retry_policy);
        hub.transport.is_offline = environment::is_offline(variables);
        Ok(hub)
    }

    /// Whether it sends no request, because of `HF_HUB_OFFLINE`. Only [`Self::snapshot`] then works, from the cache.
    pub fn is_offline(&self) -> bool {
        self.transport.is_offline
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

    /// The same hub, which does not wait out an outage.
    #[doc(hidden)]
    pub fn with_quick_retries(&self) -> Self {
        self.with_retry_policy(self.transport.retry_policy.quick())
    }

    /// Reads config.json into memory, and checks its hash. It touches no disk, and does not wait out an outage.
    pub async fn config(&self, repo: &str, revision: &str) -> Result<PinnedConfig, Error> {
        let config = FileRef::new(repo, revision, CONFIG)?;
        match self.transport.retry_policy.quick().retry(|| read_pinned(&self.transport, config)).await {
            Err(error) => Err(self.detect_adapter(config, error).await),
            pinned => pinned,
        }
    }

    /// Reads another small file as [`Self::config`] does, at the commit that it gave. `None` if there is no such file.
    #[doc(hidden)]
    pub async fn text(&self, repo: &str, commit: &str, file: &str) -> Result<Option<String>, Error> {
        let file_ref = FileRef::new(repo, commit, file)?;
        match self.transport.retry_policy.quick().retry(|| read_pinned(&self.transport, file_ref)).await {
            Err(error) if http_error::is_absent_file(&error) => Ok(None),
            read => Ok(Some(read?.json)),
        }
    }

    /// The names of all files of a revision, from one attempt. `None` after any failure, since a mirror need not list.
    #[doc(hidden)]
    pub async fn file_names(&self, repo: &str, revision: &str) -> Option<Vec<String>> {
        let file_ref = FileRef::new(repo, revision, CONFIG).ok()?;
        let response = self.transport.describe_revision(file_ref).await.ok()?;
        let body = read_body(&self.transport, file_ref, response).await.ok()?;
        let description: serde_json::Value = serde_json::from_slice(&body).ok()?;
        description["siblings"].as_array()?.iter().map(|file| Some(file["rfilename"].as_str()?.to_owned())).collect()
    }

    /// Pins `revision` of a model, which must have a config.json. A cached commit needs no network;
    /// a cached branch or tag serves when the hub cannot be reached.
    pub async fn snapshot(&self, cache: &Cache, repo: &str, revision: &str) -> Result<Snapshot, Error> {
        self.snapshot_with(cache, FileRef::new(repo, revision, CONFIG)?).await
    }

    /// The same for a LoRA adapter, which must have an adapter_config.json.
    #[doc(hidden)]
    pub async fn adapter_snapshot(&self, cache: &Cache, repo: &str, revision: &str) -> Result<Snapshot, Error> {
        self.snapshot_with(cache, FileRef::new(repo, revision, ADAPTER_CONFIG)?).await
    }

    async fn snapshot_with(&self, cache: &Cache, config: FileRef<'_>) -> Result<Snapshot, Error> {
        let FileRef { repo, revision, file } = config;
        let store = cache.repo(repo);
        let cached = store.commit_of(revision).filter(|commit| store.holds(FileRef { revision: commit, ..config }));
        let retry_policy = self.transport.retry_policy;
        let mut hub_failed = false;
        let commit = match cached {
            Some(commit) if commit == revision || self.is_offline() => commit,
            None if self.is_offline() => {
                let cause = format!("{OFFLINE}, and {} has no {file} of {repo} at {revision}", cache.root().display());
                return Err(Error::Unreachable { host: self.transport.host(), cause, retry_after: None });
            }
            Some(commit) => match retry_policy.quick().retry(|| self.resolve(config)).await {
                Ok(newest) => newest,
                Err(error @ Error::Unreachable { .. }) => {
                    tracing::warn!("using the cached commit {commit} for {revision} of {repo}: {error}");
                    hub_failed = true;
                    commit
                }
                Err(error) => return Err(self.detect_adapter(config, error).await),
            },
            None => match retry_policy.retry(|| self.resolve(config)).await {
                Ok(commit) => commit,
                Err(error @ Error::Unreachable { .. }) if let Some(path) = store.damaged_reference(revision) => {
                    let file = &format!("refs/{revision}");
                    let damage = format!("{} names no cached commit, and cannot be looked up again", path.display());
                    return Err(FileRef { file, ..config }.corrupt(format!("{damage}: {error}")));
                }
                Err(error) => return Err(self.detect_adapter(config, error).await),
            },
        };
        store.pin(revision, &commit)?;
        Ok(Snapshot::new(self.transport.clone(), store, repo, commit, hub_failed))
    }

    async fn resolve(&self, file_ref: FileRef<'_>) -> Result<String, Error> {
        self.transport.head(file_ref).await?.require_commit(file_ref)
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

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = &self.transport;
        f.debug_struct("Hub").field("host", &transport.host()).field("has_token", &transport.token.is_some()).finish()
    }
}
