//! What a source has to provide of a file.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

pub type ByteStream = BoxStream<'static, Result<Bytes, ReadError>>;

/// One version of a file on a server.
pub trait RemoteFile: Send + Sync {
    /// For logs and errors, so it must hold no secret.
    fn name(&self) -> String;

    /// A file of unknown size comes over one connection, and cannot be read until it is whole.
    fn size(&self) -> Option<u64>;

    /// 64 hex digits, in lower case.
    fn sha256(&self) -> Option<&str> {
        None
    }

    /// Makes one attempt: the caller retries, and notices stalls. `range` is never empty. If the size is unknown, it
    /// ends at `u64::MAX`.
    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Body, ReadError>>;
}

pub enum Body {
    /// Starts where it was asked to.
    Range(ByteStream),
    /// The server has ignored the range, and sends the file from its first byte.
    Whole(ByteStream),
}

#[derive(Debug)]
pub struct ReadError {
    pub(crate) cause: Cause,
    pub(crate) is_transient: bool,
    pub(crate) retry_after: Option<Duration>,
}

impl ReadError {
    /// The same request may succeed later.
    pub fn transient(cause: impl Into<Cause>) -> Self {
        Self { cause: cause.into(), is_transient: true, retry_after: None }
    }

    pub fn permanent(cause: impl Into<Cause>) -> Self {
        Self { cause: cause.into(), is_transient: false, retry_after: None }
    }

    /// With the pause that the server has asked for.
    pub fn with_retry_after(self, retry_after: Option<Duration>) -> Self {
        Self { retry_after, ..self }
    }
}
