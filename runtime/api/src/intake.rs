//! Receives a body, and has the work on it done away from the threads that answer the probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::access::RequestId;
use super::fields::Fields;
use super::{ApiError, Server, Service, limits};
use shardwright_engine::Permits;

/// A body up to this size is tokenized in some milliseconds.
const SHORT_BYTES: usize = 64 << 10;

/// Bounds the cores and the memory that tokenizing takes. A short prompt never waits behind a long one.
pub struct Lanes {
    short: Arc<Semaphore>,
    long: Arc<Semaphore>,
    /// Bytes, for what the long bodies have beyond a short one.
    room: Arc<Semaphore>,
}

impl Default for Lanes {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let [short, long, room] = [(cores / 2).clamp(2, 8), (cores / 4).clamp(1, 4), limits::WAITING_BYTES]
            .map(|permits| Arc::new(Semaphore::new(permits)));
        Self { short, long, room }
    }
}

struct Received {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

/// A request that has a place in the queue.
pub struct Ticket {
    pub id: String,
    pub received: Instant,
    pub seats: Permits,
}

pub async fn receive<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    work: impl FnOnce(&Server, &Service, Fields, Ticket) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (id, received) = (request.extensions().get::<RequestId>().map(|id| id.0.clone()), Instant::now());
    let body = read(&server, request).await?;
    let seats = server.ready_service()?.engine.try_acquire(1).ok_or_else(ApiError::overloaded)?;
    let lane = if body.bytes.len() <= SHORT_BYTES { &server.lanes.short } else { &server.lanes.long };
    let turn = lane.clone().acquire_owned().await.map_err(ApiError::internal)?;
    let done = tokio::task::spawn_blocking(move || {
        let _held = (turn, body.room);
        // A drain waits for those that have a seat.
        let service = server.service.get().ok_or_else(|| ApiError::internal("there is no service"))?;
        work(&server, service, Fields::parse(&body.bytes)?, Ticket { id: id.unwrap_or_default(), received, seats })
    });
    done.await.map_err(ApiError::internal)?
}

async fn read(server: &Server, request: Request) -> Result<Received, ApiError> {
    let mut chunks = request.into_body().into_data_stream();
    let received = timeout(server.client_timeout, gather(&mut chunks, &server.lanes.room)).await.map_err(|_| {
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {:?}", server.client_timeout),
        )
    })?;
    if received.is_err() {
        // Most clients read no answer until they have sent all, and would only see their connection reset.
        let _ = timeout(Duration::from_secs(1), async { while let Some(Ok(_)) = chunks.next().await {} }).await;
    }
    received
}

async fn gather(chunks: &mut BodyDataStream, room: &Arc<Semaphore>) -> Result<Received, ApiError> {
    let take = |bytes: usize| room.clone().try_acquire_many_owned(bytes as u32).map_err(|_| ApiError::overloaded());
    check_length(HttpBody::size_hint(chunks).lower())?;
    let mut body = Received { bytes: Vec::new(), room: take(0)? };
    while let Some(chunk) = chunks.next().await {
        let chunk =
            chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let length = body.bytes.len() + chunk.len();
        check_length(length as u64)?;
        body.room.merge(take(length.saturating_sub(SHORT_BYTES) - body.room.num_permits())?);
        body.bytes.extend_from_slice(&chunk);
    }
    Ok(body)
}

fn check_length(bytes: u64) -> Result<(), ApiError> {
    let problem = || format!("the body is over {} bytes", limits::BODY_BYTES);
    if bytes > limits::BODY_BYTES as u64 {
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem()))
    } else {
        Ok(())
    }
}

/// Runs work that may be long without holding up the other tasks of this thread.
pub fn aside_if<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if is_long { tokio::task::block_in_place(work) } else { work() }
}
