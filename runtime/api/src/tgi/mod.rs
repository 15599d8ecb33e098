//! The routes of Text Generation Inference.

mod reply;
mod request;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;

use self::reply::Reply;
pub use self::request::parse;
use crate::error::ApiError;
use crate::json_writer::Json;
use crate::request::ModelInfo;
use crate::server::Server;
use crate::{admission, response};

pub async fn whole(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, Some(false)).await.unwrap_or_else(ApiError::into_tgi_response)
}

pub async fn streamed(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, Some(true)).await.unwrap_or_else(ApiError::into_tgi_response)
}

/// `huggingface_hub` posts to `/`. There the body says whether to stream, and a reply that is not streamed is wrapped
/// in a list.
pub async fn either(State(server): State<Arc<Server>>, request: Request) -> Response {
    generate(server, request, None).await.unwrap_or_else(ApiError::into_tgi_response)
}

async fn generate(server: Arc<Server>, request: Request, stream: Option<bool>) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, move |_, service, fields, admitted| {
        let (request, options) = parse(fields, stream, &ModelInfo::of(service))?;
        // The reply keeps the prefix, and writes from a copy of it.
        admitted.memory.grow(2 * options.text_prefix.len())?;
        Ok((request.tokenize(service, admitted)?, Reply::new(options, service.text.vocabulary.clone())))
    });
    let (request, reply) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !reply.options.stream {
        let body = reply.whole(generation.whole().await?);
        let body = if stream.is_none() { Json::array([body].into_iter()) } else { body.into() };
        return Ok(response::json(body, pool, generation));
    }
    let mut text = String::new();
    let chunks = generation.streamed(move |next, usage| match next {
        Ok(output) => Vec::from_iter(output.and_then(|output| reply.chunk(&output, &mut text, usage))),
        Err(error) => vec![error.tgi_body().into()],
    });
    Ok(response::events(chunks, pool.clone()))
}
