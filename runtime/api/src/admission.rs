//! Admission: reads a request's body, and takes a queue permit and memory, or answers 429. Parsing and tokenizing then
//! run in a pool, so that they cannot delay the probes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use futures::StreamExt;
use shardwright_engine::{Permits, Reservation};
use tokio::time::timeout;

use crate::access::RequestId;
use crate::body::{Body, JsonParser, JsonSize};
use crate::drain::TooLate;
use crate::error::ApiError;
use crate::limits;
use crate::server::{Server, Service};

/// A body within both of these counts as short. It takes a few milliseconds to template and tokenize.
const SHORT_BYTES: usize = 64 << 10;
const SHORT_CONTAINERS: usize = 1024;
/// A long body takes up to half a second. Few contexts hold a larger one.
const LONG_BYTES: usize = 1 << 20;

/// A request that holds queue permits: one on admission, and one for each sequence once submitted.
pub struct AdmittedRequest {
    pub id: String,
    pub received: Instant,
    pub permits: Permits,
    pub memory: Reservation,
}

/// The handler's future is dropped when the client leaves. This then stops the work in the pool.
struct CancelOnDrop(Option<Reservation>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(Reservation::cancel);
    }
}

pub async fn receive<T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    work: impl FnOnce(&Server, &Service, Body, AdmittedRequest) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let (id, received) = (request.extensions().get::<RequestId>().map(|id| id.0.clone()), Instant::now());
    let is_too_late = request.extensions().get::<TooLate>().is_some();
    let memory = server.memory.reservation();
    let body = read(request, server.client_timeout, &memory).await?;
    let permits = server.ready_service(is_too_late)?.engine.try_acquire(1).ok_or_else(ApiError::overloaded)?;
    let admitted = AdmittedRequest { id: id.unwrap_or_default(), received, permits, memory: memory.clone() };

    let is_nested = body.len() <= SHORT_BYTES && JsonSize::of(&body).containers > SHORT_CONTAINERS;
    let (own, bytes) = (server.clone(), if is_nested { LONG_BYTES } else { body.len() });
    let prepared = run(server, bytes, memory.clone(), move || {
        let (parser, capacity) = (JsonParser::new(&memory)?, body.capacity());
        let parsed = Body::parse(&body, &parser)?;
        drop(body);
        memory.shrink(capacity);
        work(&own, own.loaded_service()?, parsed, admitted)
    });
    prepared.await
}

/// Runs `work` in the pool for so many `bytes` of text. Dropping the future cancels `memory`.
pub async fn run<T: Send + 'static>(
    server: &Server,
    bytes: usize,
    memory: Reservation,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let pool = match bytes {
        ..=SHORT_BYTES => &server.pools.short_bodies,
        _ if bytes <= LONG_BYTES => &server.pools.long_bodies,
        _ => &server.pools.huge_bodies,
    };
    let mut cancel = CancelOnDrop(Some(memory));
    pool.run(work).await?.inspect(|_| cancel.0 = None)
}

async fn read(request: Request, client_timeout: Duration, memory: &Reservation) -> Result<Vec<u8>, ApiError> {
    let too_slow =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {client_timeout:?}"));
    timeout(client_timeout, buffer_body(request.into_body().into_data_stream(), memory)).await.map_err(too_slow)?
}

async fn buffer_body(mut chunks: BodyDataStream, memory: &Reservation) -> Result<Vec<u8>, ApiError> {
    check_length(HttpBody::size_hint(&chunks).lower())?;
    let mut body = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk =
            chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        let length = body.len() + chunk.len();
        check_length(length as u64)?;
        if length > body.capacity() {
            let capacity = (2 * body.capacity()).clamp(length, limits::BODY_BYTES);
            memory.grow(capacity - body.capacity())?;
            body.reserve_exact(capacity - body.len());
        }
        body.extend_from_slice(&chunk);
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
