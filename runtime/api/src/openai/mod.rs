//! OpenAI's routes, with the extra parameters of vLLM.

mod logprobs;
mod messages;
mod reply;
mod request;
mod sampling_params;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub use self::messages::conversation;
use self::reply::Reply;
pub use self::request::{Api, parse};
use crate::admission::{self, block_in_place_if};
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::server::Server;

pub async fn text(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Text, request).await
}

pub async fn chat(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Chat, request).await
}

async fn complete(server: Arc<Server>, api: Api, request: Request) -> Result<Response, ApiError> {
    let submitted = admission::receive(server, request, move |server, service, mut fields, admitted| {
        let name = server.served_name(fields.take::<String>("model")?.as_deref())?;
        let (request, options) = parse(api, fields, &ModelInfo::of(service))?;
        let reply = Reply::new(options, &admitted.id, name, service.text.clone());
        Ok((request.submit(server, service, admitted)?, reply))
    });
    let (mut generation, mut reply) = submitted.await?;
    if !reply.options.stream {
        let choices = generation.whole().await?;
        let is_long = choices.len() > 8 || choices.iter().any(|choice| choice.is_long());
        return Ok(block_in_place_if(is_long, || Json(reply.whole(choices, generation.usage)).into_response()));
    }
    Ok(generation.streamed(move |next, usage| match next {
        Ok(Some(output)) => vec![block_in_place_if(output.is_long(), || reply.chunk(&output, usage).to_string())],
        Ok(None) => reply.usage_chunk(usage).iter().map(Value::to_string).chain(["[DONE]".into()]).collect(),
        Err(error) => vec![error.body().to_string(), "[DONE]".into()],
    }))
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let all: Vec<Value> = server.model_names.iter().map(|name| describe(&server, name)).collect();
    Json(json!({"object": "list", "data": all}))
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    Ok(Json(describe(&server, server.served_name(Some(&name))?)))
}

fn describe(server: &Server, name: &str) -> Value {
    let context = server.service.get().map(|service| service.plan.max_context_tokens());
    json!({
        "id": name, "object": "model", "created": server.started, "owned_by": "shardwright", "max_model_len": context,
    })
}
