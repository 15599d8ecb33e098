//! OpenAI's text and chat completions, with the extra parameters of vLLM.

mod choices;
mod conversation;
mod logprobs;
mod message;
mod models;
mod reply;
mod request;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde::de::DeserializeOwned;
use shardwright_planner::Task;

pub use self::conversation::{ConversationFields, ToolMode};
pub use self::models::{Model, ModelList, model, models};
pub use self::reply::{ChatContent, Completion, CompletionTokensDetails, TextContent};
use self::reply::{Content, Reply};
use self::request::Parsed;
pub use self::request::{ChatCompletionRequest, CompletionRequest, Labels};
use crate::body::JsonParser;
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::response::Event;
use crate::server::Server;
use crate::{admission, response};

pub async fn text(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete::<_, TextContent>(server, request, CompletionRequest::parse).await
}

pub async fn chat(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    complete::<_, ChatContent>(server, request, ChatCompletionRequest::parse).await
}

async fn complete<B: DeserializeOwned + 'static, C: Content + Send>(
    server: Arc<Server>,
    request: Request,
    parse: fn(B, &ModelInfo, &JsonParser) -> Result<Parsed, ApiError>,
) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, move |server, service, mut body, admitted| {
        service.check_task(Task::Generate)?;
        let Parsed { mut request, options, model, id } = parse(body.read()?, &ModelInfo::of(service), &body.parser)?;
        let (id, (name, lora)) = (id.unwrap_or_else(|| admitted.id.clone()), server.served_model(model.as_deref())?);
        request.params.lora = lora;
        Ok((request.tokenize(service, admitted)?, Reply::new(options, id, name, service.text.vocabulary.clone())))
    });
    let (request, mut reply) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !reply.format.options.stream {
        let choices = generation.whole().await?;
        return Ok(response::json(&reply.whole::<C>(choices, generation.usage), pool, generation));
    }
    let events = generation.streamed(move |next, usage| match next {
        Ok(Some(output)) => vec![Event::data(&reply.chunk::<C>(output, usage))],
        Ok(None) => reply.usage_chunk::<C>(usage).iter().map(Event::data).chain([Event::done()]).collect(),
        Err(error) => vec![Event::data(&error.for_openai()), Event::done()],
    });
    Ok(response::events(events, pool.clone()))
}
