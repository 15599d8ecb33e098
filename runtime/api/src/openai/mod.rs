//! OpenAI's routes, with the extra parameters of vLLM.

mod logprobs;
mod messages;
mod reply;
mod request;
mod settings;
mod tools;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub use self::messages::conversation;
use self::reply::Reply;
pub use self::request::{Api, parse};
use super::intake::{self, aside_if};
use super::order::Model;
use super::{ApiError, Server};

pub async fn text(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Text, request).await
}

pub async fn chat(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete(server, Api::Chat, request).await
}

async fn complete(server: Arc<Server>, api: Api, request: Request) -> Result<Response, ApiError> {
    let placed = intake::receive(server, request, move |server, service, mut fields, ticket| {
        let name = server.served_name(fields.take::<String>("model")?.as_deref())?;
        let (order, wants) = parse(api, fields, &Model::of(service))?;
        let reply = Reply::new(wants, &ticket.id, name, service.text.clone());
        Ok((order.place(server, service, ticket)?, reply))
    });
    let (mut generation, mut reply) = placed.await?;
    if !reply.wants.stream {
        let choices = generation.whole().await?;
        let is_long = choices.len() > 8 || choices.iter().any(|choice| choice.is_long());
        return Ok(aside_if(is_long, || Json(reply.whole(choices, generation.usage)).into_response()));
    }
    Ok(generation.streamed(move |next, usage| match next {
        Ok(Some(piece)) => vec![aside_if(piece.is_long(), || reply.chunk(&piece, usage).to_string())],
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
