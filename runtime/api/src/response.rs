//! Sends JSON as a response or as server-sent events, no faster than the client reads it.

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;

use crate::json_writer::Json;
use crate::pools::Pool;

/// A server-sent event.
pub struct Event(Json);

impl Event {
    pub fn data(data: &impl Serialize) -> Self {
        Self(Json::of(data).between("data: ".into(), "\n\n"))
    }

    pub fn named(name: &str, data: &impl Serialize) -> Self {
        Self(Json::of(data).between(format!("event: {name}\ndata: "), "\n\n"))
    }

    /// The end of a stream of completions.
    pub fn done() -> Self {
        Self(Json::raw("data: [DONE]\n\n"))
    }
}

/// `held` is dropped when the reply has been written. A long reply is made in `pool`.
pub fn json(reply: &impl Serialize, pool: &Pool, held: impl Send + 'static) -> Response {
    let mut json = Json::of(reply);
    let first = json.next_chunk();
    let body = if json.is_done() {
        Body::from(first)
    } else {
        Body::from_stream(chunks(first, json, pool.clone()).map(move |chunk| (chunk, &held).0))
    };
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn events(events: impl Stream<Item = Event> + Send + 'static, pool: Pool) -> Response {
    let write = move |Event(mut json)| chunks(json.next_chunk(), json, pool.clone());
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(events.flat_map(write))).into_response()
}

fn chunks(first: Vec<u8>, rest: Json, pool: Pool) -> impl Stream<Item = std::io::Result<Vec<u8>>> {
    let rest = stream::try_unfold((rest, pool), async |(mut json, pool)| {
        if json.is_done() {
            return Ok(None);
        }
        let (chunk, json) = pool.run(move || (json.next_chunk(), json)).await.or(Err(std::io::ErrorKind::Other))?;
        Ok(Some((chunk, (json, pool))))
    });
    stream::iter([Ok(first)]).chain(rest)
}
