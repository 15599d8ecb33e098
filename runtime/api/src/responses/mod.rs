//! OpenAI's Responses API. Nothing is stored, so each request brings the whole conversation.

mod input;
mod items;
mod reply;
mod request;
mod tools;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use shardwright_planner::Task;

use self::reply::{Reply, Settings};
pub use self::reply::{ResponseEvent, ResponseObject};
pub use self::request::ResponsesRequest;
use crate::error::ApiError;
use crate::request::ModelInfo;
use crate::response::Event;
use crate::server::Server;
use crate::{admission, response};

pub async fn create(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    let prepared = admission::receive(&server, request, |server, service, mut body, admitted| {
        service.check_task(Task::Generate)?;
        let settings = Settings::of(&body, &admitted.memory)?;
        let (mut request, options) = body.read::<ResponsesRequest>()?.parse(&ModelInfo::of(service), &body.parser)?;
        let ((name, lora), sampling) = (server.served_model(options.model.as_deref())?, request.params.sampling);
        request.params.lora = lora;
        admitted.memory.grow(options.tools.memory())?;
        let reply = Reply::new(&admitted.id, name, settings, sampling, options.tools);
        Ok((request.tokenize(service, admitted)?, reply, options.stream))
    });
    let (request, mut reply, is_streamed) = prepared.await?;
    let (mut generation, pool) = (request.submit(&server).await?, &server.pools.long_replies);
    if !is_streamed {
        let output = generation.whole().await?.pop().unwrap_or_default();
        return Ok(response::json(&reply.whole(output, generation.usage), pool, generation));
    }
    let events = generation.streamed(move |next, usage| {
        let events = next.transpose().map(|output| reply.events(output, usage)).unwrap_or_default();
        events.iter().map(|event| Event::named(event.name(), event)).collect()
    });
    Ok(response::events(events, pool.clone()))
}
