//! Admission: reads a request's body, and takes a queue permit or answers 429. Parsing and tokenizing then run on a
//! blocking thread, so that they cannot delay the probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use futures::StreamExt;
use shardwright_engine::Permits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::access::RequestId;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::limits;
use crate::server::{Server, Service};

/// The largest body that counts as short. It takes a few milliseconds to tokenize.
const SHORT_BYTES: usize = 64 << 10;

struct BufferedBody {
    bytes: Vec<u8>,
    buffer_bytes: OwnedSemaphorePermit,
}

/// A request that holds queue permits: one on admission, and one for each sequence once submitted.
pub struct AdmittedRequest {
    pub id: String,
    pub received: Instant,
    pub permits: Permits,
}

pub async fn receive<T: Send + 'static>(
    server: Arc<Server>,
    request: Request,
    work: impl FnOnce(&Server, &Service, Fields, AdmittedRequest) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (id, received) = (request.extensions().get::<RequestId>().map(|id| id.0.clone()), Instant::now());
    let body = read(&server, request).await?;
    let permits = server.ready_service()?.engine.try_acquire(1).ok_or_else(ApiError::overloaded)?;
    let semaphore =
        if body.bytes.len() <= SHORT_BYTES { &server.preprocess_limits.short } else { &server.preprocess_limits.long };
    let permit = semaphore.clone().acquire_owned().await.map_err(ApiError::internal)?;
    let done = tokio::task::spawn_blocking(move || {
        let _held = (permit, body.buffer_bytes);
        // Not `ready_service`: a request that was already admitted is still served during a drain.
        let service = server.service.get().ok_or_else(|| ApiError::internal("there is no service"))?;
        work(
            &server,
            service,
            Fields::parse(&body.bytes)?,
            AdmittedRequest { id: id.unwrap_or_default(), received, permits },
        )
    });
    done.await.map_err(ApiError::internal)?
}

async fn read(server: &Server, request: Request) -> Result<BufferedBody, ApiError> {
    let mut chunks = request.into_body().into_data_stream();
    let received = timeout(server.client_timeout, buffer_body(&mut chunks, &server.preprocess_limits.buffer_bytes))
        .await
        .map_err(|_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not arrive within {:?}", server.client_timeout),
            )
        })?;
    if received.is_err() {
        // Discard the rest of the body. Most clients finish sending before they read, and would otherwise see a
        // connection reset instead of the error.
        let _ = timeout(Duration::from_secs(1), async { while let Some(Ok(_)) = chunks.next().await {} }).await;
    }
    received
}

async fn buffer_body(chunks: &mut BodyDataStream, buffer_bytes: &Arc<Semaphore>) -> Result<BufferedBody, ApiError> {
    let take =
        |bytes: usize| buffer_bytes.clone().try_acquire_many_owned(bytes as u32).map_err(|_| ApiError::overloaded());
    check_length(HttpBody::size_hint(chunks).lower())?;
    let mut body = BufferedBody { bytes: Vec::new(), buffer_bytes: take(0)? };
    while let Some(chunk) = chunks.next().await {
        let chunk =
            chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let length = body.bytes.len() + chunk.len();
        check_length(length as u64)?;
        body.buffer_bytes.merge(take(length.saturating_sub(SHORT_BYTES) - body.buffer_bytes.num_permits())?);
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

/// Runs `work`. If it is long, tokio first moves this thread's other tasks to another thread.
pub fn block_in_place_if<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if is_long { tokio::task::block_in_place(work) } else { work() }
}
