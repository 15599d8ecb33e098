//! Anthropic's Messages API.

mod messages;
mod reply;
mod request;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use shardwright_planner::Task;

use self::reply::Reply;
pub use self::reply::{MessageEvent, MessageReply, TokenCount};
pub use self::request::{CountTokensRequest, MessagesRequest};
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::response::Event;
use crate::server::Server;
use crate::{admission, response, tokenize};

pub async fn messages(State(server): State<Arc<Server>>, request: Request) -> Response {
    answer(server, request).await.unwrap_or_else(ApiError::into_anthropic_response)
}

pub async fn count_tokens(State(server): State<Arc<Server>>, request: Request) -> Response {
    let counted = admission::receive(&server, request, |server, service, mut body, admitted| {
        service.check_task(Task::Generate)?;
        let (chat, model) = body.read::<CountTokensRequest>()?.parse(&body.parser)?;
        server.served_model(model.as_deref())?;
        let conversation = chat.into_conversation(&ModelInfo::of(service), &body.parser)?;
        let input_tokens = tokenize::count_chat(conversation, service, &admitted.memory)?;
        Ok(response::json(&TokenCount { input_tokens }, &server.pools.long_replies, ()))
    });
    counted.await.unwrap_or_else(ApiError::into_anthropic_response)
}

async fn answer(server: Arc<Server>, request: Request) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, |server, service, mut body, admitted| {
        service.check_task(Task::Generate)?;
        let (mut request, options) = body.read::<MessagesRequest>()?.parse(&ModelInfo::of(service), &body.parser)?;
        let (name, lora) = server.served_model(options.model.as_deref())?;
        request.params.lora = lora;
        let reply = Reply::new(&admitted.id, name, options.max_tokens);
        Ok((request.tokenize(service, admitted)?, reply, options.stream))
    });
    let (request, mut reply, is_streamed) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !is_streamed {
        let output = generation.whole().await?.pop().unwrap_or_default();
        return Ok(response::json(&reply.whole(output, generation.usage), pool, generation));
    }
    let events = generation.streamed(move |next, usage| match next {
        Ok(Some(output)) => reply.events(output, usage).iter().map(|event| Event::named(event.into(), event)).collect(),
        Ok(None) => Vec::new(),
        Err(error) => vec![Event::named("error", &error.for_anthropic())],
    });
    Ok(response::events(events, pool.clone()))
}
