//! What can go wrong. Each message is complete: it names the cause and the remedy, and never holds the token.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How the cause of an [`Error::Unreachable`] starts if no request was tried.
pub(crate) const OFFLINE: &str = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{value:?} is not a valid {kind}: {rule}")]
    InvalidId { kind: &'static str, value: String, rule: &'static str },

    #[error("the hub endpoint cannot be used: {cause}; it should look like https://huggingface.co")]
    InvalidEndpoint { cause: String },

    #[error("SHARDWRIGHT_HUB_CA cannot be read; it should hold certificates as PEM text, not the name of a file")]
    InvalidCertificates,

    #[error("{repo} {missing}")]
    NotFound { repo: String, missing: Missing },

    #[error(
        "{repo} holds only an adapter (adapter_config.json, but no config.json); \
         serve its base model, and give this in --lora-modules or spec.adapters"
    )]
    AdapterOnly { repo: String },

    #[error("access to {repo} is denied: {denial}")]
    AccessDenied { repo: String, denial: Denial },

    /// A transient failure: the network, a 5xx or a 429. Also what a client that is offline would have to ask for.
    #[error("cannot reach the hub at {host}: {cause}; {}", remedy_for_unreachable(cause))]
    Unreachable { host: String, cause: String, retry_after: Option<Duration> },

    #[error("{file} of {repo} cannot be used: {cause}; check the repository, and that the endpoint is a model hub")]
    BadResponse { repo: String, file: String, cause: String },

    /// The file arrived damaged, or is damaged in the cache and cannot be downloaded again.
    #[error("{file} of {repo} is damaged: {cause}")]
    Corrupt { repo: String, file: String, cause: String },

    #[error(
        "the disk that holds {} is full{}; free some space, and the download resumes, or move the cache with HF_HOME",
        folder.display(),
        needed.map(|bytes| format!(", and this file needs {bytes} more bytes")).unwrap_or_default()
    )]
    DiskFull { folder: PathBuf, needed: Option<u64> },

    #[error("cannot use {}: {cause}; check its permissions, or choose another folder with HF_HOME", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    /// The hub does not tell a private repository from one that does not exist.
    #[error("was not found on the hub; check its name, and if it is private, give a token that can read it")]
    Repo,
    #[error("has no branch, tag or commit {0:?}; check the revision")]
    Revision(String),
    #[error("has no config.json at {0:?}; choose a repository in the Transformers format, with safetensors weights")]
    Config(String),
    /// A mirror answered 404 without saying what it lacks.
    #[error("was not found on the hub, or has no config.json at {0:?}; check its name and the revision")]
    Unspecified(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("it is gated, and no token was given; accept its terms on the hub, and give a token of that account")]
    GatedWithoutToken,
    #[error("it is gated, and the token does not open it; use a valid token of an account that has accepted its terms")]
    GatedForThisToken,
    #[error("the token is malformed, expired or revoked; replace it")]
    BadToken,
    #[error("the hub forbids it; check that the repository is enabled, and give a token that may read it")]
    Forbidden,
}

fn remedy_for_unreachable(cause: &str) -> &'static str {
    if cause.starts_with(OFFLINE) {
        "unset it, or fill the cache first"
    } else {
        "try again later, or check the endpoint and any proxy"
    }
}

impl Error {
    pub(crate) fn io(path: &Path, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull { folder: path.parent().unwrap_or(path).to_owned(), needed: None }
            }
            _ => Self::Io { path: path.to_owned(), cause },
        }
    }
}
