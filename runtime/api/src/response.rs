//! Sends JSON as a response or as server-sent events, no faster than the client reads it.

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};

use crate::json_writer::{Json, JsonWriter};
use crate::pools::Pool;

/// `held` is dropped when the reply has been written. A long reply is made in `pool`.
pub fn json(json: Json, pool: &Pool, held: impl Send + 'static) -> Response {
    let mut writer = JsonWriter::new([json]);
    let first = writer.next_chunk();
    let body = if writer.is_done() {
        Body::from(first)
    } else {
        Body::from_stream(chunks(first, writer, pool.clone()).map(move |chunk| (chunk, &held).0))
    };
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

pub fn events(data: impl Stream<Item = Json> + Send + 'static, pool: Pool) -> Response {
    let event = move |data| {
        let mut writer = JsonWriter::new([Json::Raw("data: "), data, Json::Raw("\n\n")]);
        chunks(writer.next_chunk(), writer, pool.clone())
    };
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(data.flat_map(event))).into_response()
}

fn chunks(first: Vec<u8>, rest: JsonWriter, pool: Pool) -> impl Stream<Item = std::io::Result<Vec<u8>>> {
    let rest = stream::try_unfold((rest, pool), async |(mut writer, pool)| {
        if writer.is_done() {
            return Ok(None);
        }
        let (chunk, writer) =
            pool.run(move || (writer.next_chunk(), writer)).await.or(Err(std::io::ErrorKind::Other))?;
        Ok(Some((chunk, (writer, pool))))
    });
    stream::iter([Ok(first)]).chain(rest)
}
