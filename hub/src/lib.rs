//! Reads model files from a Hugging Face hub or a mirror of one.
//!
//! [`Hub::config`] reads one file into memory, which is enough to plan. [`Hub::snapshot`] pins a revision to a
//! commit and downloads its files into the [`Cache`] that Python's `huggingface_hub` uses too.
//!
//! Only `/{repo}/resolve/{revision}/{file}` is ever requested, so a mirror needs no more than that route and the
//! `X-Repo-Commit` header.

mod cache;
mod deprecated;
mod download;
mod environment;
mod error;
mod http_error;
mod hub;
mod names;
mod partial;
mod retry;
mod snapshot;
mod transport;

pub use cache::Cache;
#[allow(deprecated)]
pub use deprecated::Patience;
pub use download::Progress;
pub use error::{Denial, Error, Missing};
pub use hub::{Hub, PinnedConfig};
pub use retry::RetryPolicy;
pub use snapshot::Snapshot;
