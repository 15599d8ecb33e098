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
use crate::admission::{self, block_in_place_if};
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::server::Server;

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
    let submitted = admission::receive(server, request, move |server, service, fields, admitted| {
        let (request, options) = parse(fields, stream, &ModelInfo::of(service))?;
        Ok((request.submit(server, service, admitted)?, Reply::new(options, service.text.clone())))
    });
    let (mut generation, mut reply) = submitted.await?;
    if !reply.options.stream {
        let samples = generation.whole().await?;
        return Ok(block_in_place_if(samples.iter().any(|sample| sample.is_long()), || {
            let body = reply.whole(samples);
            Json(if stream.is_none() { json!([body]) } else { body }).into_response()
        }));
    }
    Ok(generation.streamed(move |next, usage| match next {
        Ok(output) => {
            output.iter().flat_map(|output| reply.chunk(output, usage)).map(|chunk| chunk.to_string()).collect()
        }
        Err(error) => vec![error.tgi_body().to_string()],
    }))
}
