//! Discards what a handler has not read of a request's body, as after a 401, 404, 413 or 429.
//!
//! Otherwise hyper closes the connection after the response, without saying so. A client that is still sending then
//! sees a reset instead of the error, and one that has finished loses its next request.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use tokio::time::timeout;

use crate::limits;

/// How long to wait for a body that is over the limit, or from a client without the key.
const SHORT_WAIT: Duration = Duration::from_secs(1);
const MAX_DISCARDED_BYTES: usize = 16 * limits::BODY_BYTES;

/// A request's body that the connection still has when the handler has dropped it.
#[derive(Clone)]
pub struct SharedBody(Arc<Mutex<Incoming>>);

impl SharedBody {
    pub fn new(body: Incoming) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }

    /// Returns whether the body has ended, so that the connection can take another request.
    pub async fn discard(mut self, status: StatusCode, client_timeout: Duration) -> bool {
        let patience = match status {
            StatusCode::REQUEST_TIMEOUT => return false,
            StatusCode::UNAUTHORIZED => SHORT_WAIT,
            _ if self.size_hint().lower() > limits::BODY_BYTES as u64 => SHORT_WAIT,
            _ => client_timeout,
        };
        let read_to_end = async {
            let mut bytes = 0;
            while bytes <= MAX_DISCARDED_BYTES {
                match self.frame().await {
                    Some(Ok(frame)) => bytes += frame.data_ref().map_or(0, Bytes::len),
                    end => return end.is_none(),
                }
            }
            false
        };
        timeout(patience, read_to_end).await.unwrap_or(false)
    }

    fn lock(&self) -> MutexGuard<'_, Incoming> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Body for SharedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut *self.lock()).poll_frame(context)
    }

    fn size_hint(&self) -> SizeHint {
        self.lock().size_hint()
    }
}
