//! The routes of Text Generation Inference.

mod reply;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use self::reply::Reply;
pub use self::request::parse;
use super::intake::{self, aside_if};
use super::order::Model;
use super::{ApiError, Server};

pub async fn whole(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, Some(false)).await.unwrap_or_else(ApiError::into_tgi_response)
}

pub async fn streamed(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, Some(true)).await.unwrap_or_else(ApiError::into_tgi_response)
}

/// `huggingface_hub` posts to the root, where the body says whether to stream, and a whole reply is in a list.
pub async fn either(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, None).await.unwrap_or_else(ApiError::into_tgi_response)
}

async fn generate(server: Arc<Server>, request: Request, stream: Option<bool>) -> Result<Response, ApiError> {
    let placed = intake::receive(server, request, move |server, service, fields, ticket| {
        let (order, wants) = parse(fields, stream, &Model::of(service))?;
        Ok((order.place(server, service, ticket)?, Reply::new(wants, service.text.clone())))
    });
    let (mut generation, mut reply) = placed.await?;
    if !reply.wants.stream {
        let samples = generation.whole().await?;
        return Ok(aside_if(samples.iter().any(|sample| sample.is_long()), || {
            let body = reply.whole(samples);
            Json(if stream.is_none() { json!([body]) } else { body }).into_response()
        }));
    }
    Ok(generation.streamed(move |next, usage| match next {
        Ok(piece) => piece.iter().flat_map(|piece| reply.chunk(piece, usage)).map(|chunk| chunk.to_string()).collect(),
        Err(error) => vec![error.tgi_body().to_string()],
    }))
}
