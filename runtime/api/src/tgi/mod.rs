//! The routes of Text Generation Inference.

mod reply;
mod request;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use shardwright_planner::Task;

use self::reply::Reply;
pub use self::reply::{Generated, GeneratedChunk};
pub use self::request::GenerateRequest;
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::response::Event;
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
    let prepared = admission::receive(&server, request, move |server, service, mut body, admitted| {
        service.check_task(Task::Generate)?;
        let (mut request, options) =
            body.read::<GenerateRequest>()?.parse(stream, &ModelInfo::of(service), &body.parser)?;
        (_, request.params.lora) = server.served_model(options.model.as_deref())?;
        // The reply keeps the prefix, and writes from a copy of it.
        admitted.memory.grow(2 * options.text_prefix.len())?;
        Ok((request.tokenize(service, admitted)?, Reply::new(options, service.text.vocabulary.clone())))
    });
    let (request, reply) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !reply.options.stream {
        let body = reply.whole(generation.whole().await?);
        return Ok(match stream {
            None => response::json(&[body], pool, generation),
            Some(_) => response::json(&body, pool, generation),
        });
    }
    let mut text = String::new();
    let chunks = generation.streamed(move |next, usage| match next {
        Ok(output) => {
            output.and_then(|output| reply.chunk(&output, &mut text, usage)).iter().map(Event::data).collect()
        }
        Err(error) => vec![Event::data(&error.for_tgi())],
    });
    Ok(response::events(chunks, pool.clone()))
}
