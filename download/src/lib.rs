//! Downloads files into a cache that several machines may share.
//!
//! A source describes a file as a [`RemoteFile`], and [`download`] does the rest: it takes the file's [`Lock`], reads
//! ranges in parallel into a [`PartialFile`], checks that, and renames it. Meanwhile an [`Observer`] may read the bytes
//! that have arrived, from a [`GrowingFile`].

mod cached;
mod error;
mod growing;
mod hash;
mod lease;
mod lock;
mod observer;
mod partial;
mod remote;
mod retry;
#[cfg(test)]
mod tests;
mod transfer;

pub use cached::{download, stamp};
pub use error::Error;
pub use growing::{GrowingFile, part_bytes};
pub use lock::Lock;
pub use observer::Observer;
pub use partial::{Outcome, PartialFile};
pub use remote::{Body, ByteStream, ReadError, RemoteFile};
pub use retry::{Backoff, RetryPolicy};
