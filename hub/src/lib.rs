//! Reads model files from a Hugging Face hub or a mirror of one.
//!
//! [`Hub::config`] reads one file into memory, which is enough to plan. [`Hub::snapshot`] pins a revision to a
//! commit and downloads its files into the [`Cache`] that Python's `huggingface_hub` uses too. Both check
//! each file against the hash that the hub gives as its ETag.
//!
//! A mirror needs no more than the route `/{repo}/resolve/{revision}/{file}` and the `X-Repo-Commit` header.

mod cache;
mod config;
mod deprecated;
mod download;
mod environment;
mod error;
mod hash;
mod http_error;
mod hub;
mod names;
mod rate_limit;
mod remote;
mod retry;
#[doc(hidden)]
pub mod sentence_transformers;
mod snapshot;
mod tls;
mod transport;
mod verify;

pub use cache::Cache;
pub use config::PinnedConfig;
#[allow(deprecated)]
pub use deprecated::Patience;
pub use download::Progress;
pub use error::{Denial, Error, Missing};
pub use hub::Hub;
pub use retry::RetryPolicy;
pub use snapshot::Snapshot;
