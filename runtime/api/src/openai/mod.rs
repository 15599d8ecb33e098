//! OpenAI's routes, with the extra parameters of vLLM.

mod logprobs;
mod messages;
mod reply;
mod request;
mod sampling_params;
mod tools;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use serde_json::{Value, json};

pub use self::messages::conversation;
use self::reply::Reply;
pub use self::request::{Api, parse};
use crate::error::ApiError;
use crate::json_writer::Json;
use crate::request::ModelInfo;
use crate::server::Server;
use crate::{admission, response};

pub async fn text(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Text, request).await
}

pub async fn chat(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Chat, request).await
}

async fn complete(server: Arc<Server>, api: Api, request: Request) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, move |server, service, mut fields, admitted| {
        let name = server.served_name(fields.take::<String>("model")?.as_deref())?;
        let (request, options) = parse(api, fields, &ModelInfo::of(service))?;
        let reply = Reply::new(options, &admitted.id, name, service.text.vocabulary.clone());
        Ok((request.tokenize(service, admitted)?, reply))
    });
    let (request, mut reply) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !reply.options.stream {
        let choices = generation.whole().await?;
        return Ok(response::json(reply.whole(choices, generation.usage), pool, generation));
    }
    let done = || Json::Raw("[DONE]");
    let chunks = generation.streamed(move |next, usage| match next {
        Ok(Some(output)) => vec![reply.chunk(output, usage)],
        Ok(None) => reply.usage_chunk(usage).into_iter().chain([done()]).collect(),
        Err(error) => vec![error.body().into(), done()],
    });
    Ok(response::events(chunks, pool.clone()))
}

pub async fn models(State(server): State<Arc<Server>>) -> axum::Json<Value> {
    let all: Vec<Value> = server.model_names.iter().map(|name| describe(&server, name)).collect();
    axum::Json(json!({"object": "list", "data": all}))
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<axum::Json<Value>, ApiError> {
    Ok(axum::Json(describe(&server, server.served_name(Some(&name))?)))
}

fn describe(server: &Server, name: &str) -> Value {
    let context = server.service.get().map(|service| service.plan.max_context_tokens());
    json!({
        "id": name, "object": "model", "created": server.started, "owned_by": "shardwright", "max_model_len": context,
    })
}
