//! Reads a request's body, within its own limit and the memory that all bodies share.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use shardwright_protocol::MAX_BODY_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::Refusal;
use crate::limits::CLIENT_TIMEOUT;

/// A client that is still sending sees a reset in place of its error, so the rest of its body is read for this long.
const DISCARD_TIME: Duration = Duration::from_secs(2);
/// A body is charged before its model or its key is known. So only bodies up to this size get the last quarter of the
/// memory, and a few large ones cannot keep all others out.
const SMALL_BODY_BYTES: usize = 64 << 10;

pub struct BodyMemory {
    /// A permit for each byte.
    free: Arc<Semaphore>,
    kept_for_small_bodies: usize,
}

impl BodyMemory {
    pub fn new(bytes: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(bytes)), kept_for_small_bodies: bytes / 4 }
    }
}

/// A body with the memory that it takes, which is returned when the last clone of its [`Bytes`] is dropped.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    memory: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A body is charged as it arrives, so a client cannot claim memory by a header.
pub async fn read(mut body: Body, memory: &BodyMemory) -> Result<Bytes, Refusal> {
    let Ok(read) = timeout(CLIENT_TIMEOUT, buffer(&mut body, memory)).await else {
        return Err(Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {CLIENT_TIMEOUT:?}"),
        ));
    };
    if read.is_err() {
        discard(body).await;
    }
    read
}

pub async fn discard(mut body: Body) {
    _ = timeout(DISCARD_TIME, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

async fn buffer(body: &mut Body, memory: &BodyMemory) -> Result<Bytes, Refusal> {
    let announced = body.size_hint().exact().map(check_length).transpose()?;
    let mut buffer = Buffer::default();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal::bad_request(format!("the body broke off: {error}")))?;
        let Some(chunk) = frame.data_ref() else { continue };
        let length = check_length((buffer.bytes.len() + chunk.len()) as u64)?;
        if length > buffer.bytes.capacity() {
            let doubled = (2 * buffer.bytes.capacity()).min(announced.unwrap_or(MAX_BODY_BYTES));
            buffer.grow(doubled.max(length), memory)?;
        }
        buffer.bytes.extend_from_slice(chunk);
    }
    Ok(Bytes::from_owner(buffer))
}

/// The pieces as one body, which is charged like one that was read.
pub fn join(pieces: &[&[u8]], memory: &BodyMemory) -> Result<Bytes, Refusal> {
    let mut buffer = Buffer::default();
    buffer.grow(pieces.iter().map(|piece| piece.len()).sum(), memory)?;
    pieces.iter().for_each(|piece| buffer.bytes.extend_from_slice(piece));
    Ok(Bytes::from_owner(buffer))
}

impl Buffer {
    fn grow(&mut self, capacity: usize, memory: &BodyMemory) -> Result<(), Refusal> {
        let more = memory.free.clone().try_acquire_many_owned((capacity - self.bytes.capacity()) as u32).ok();
        let more = more.filter(|_| {
            capacity <= SMALL_BODY_BYTES || memory.free.available_permits() >= memory.kept_for_small_bodies
        });
        let more = more.ok_or_else(|| Refusal::overloaded("the gateway has no memory for more requests"))?;
        match &mut self.memory {
            Some(held) => held.merge(more),
            None => self.memory = Some(more),
        }
        self.bytes.reserve_exact(capacity - self.bytes.len());
        Ok(())
    }
}

fn check_length(bytes: u64) -> Result<usize, Refusal> {
    let too_large = || Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes"));
    usize::try_from(bytes).ok().filter(|bytes| *bytes <= MAX_BODY_BYTES).ok_or_else(too_large)
}
