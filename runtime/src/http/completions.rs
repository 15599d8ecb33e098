//! `/v1/completions` and `/v1/chat/completions`.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use shardwright_planner::Plan;

use super::generation::Generation;
use super::reply::Reply;
use super::request::{Api, Input, Request};
use super::{ApiError, MAX_BODY_BYTES, Server};
use crate::engine::Settings;
use crate::text::{Decoder, StopFilter, Text};

type Body = Result<Bytes, BytesRejection>;

pub async fn text(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    complete(&server, Api::Text, body).await
}

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    complete(&server, Api::Chat, body).await
}

async fn complete(server: &Server, api: Api, body: Body) -> Result<Response, ApiError> {
    let body = body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            ApiError::new(status, format!("the body is over {MAX_BODY_BYTES} bytes"))
        }
        status => ApiError::new(status, rejection.body_text()),
    })?;
    let service = server.ready_service()?;
    let full = || ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly");
    let seat = service.engine.seat().ok_or_else(full)?;

    // A long prompt takes a while to tokenize, and the probes share these threads.
    let text = service.text.clone();
    let prepare = move || {
        let request = Request::parse(api, &body)?;
        Ok((tokenize(&request.input, &text)?, request, seat))
    };
    let (prompt, request, seat) = tokio::task::spawn_blocking(prepare).await.map_err(ApiError::internal)??;
    let model = served_name(server, request.model.as_deref())?;
    let max_tokens = room_to_generate(api, &request, &prompt, &service.plan)?;

    let settings = Settings { max_tokens, sampling: request.sampling, ignore_eos: request.ignore_eos };
    let generation = Generation {
        events: service.engine.generate(seat, prompt.clone(), settings),
        decoder: Decoder::new(service.text.clone(), if api == Api::Text { &prompt } else { &[] }),
        stops: StopFilter::new(request.stop),
    };
    let reply = Reply::new(api, request.wants, model, prompt, service.text.clone());
    Ok(if request.wants.stream {
        streamed(generation, reply)
    } else {
        Json(reply.whole(&generation.whole().await?)).into_response()
    })
}

fn served_name<'a>(server: &'a Server, asked: Option<&str>) -> Result<&'a String, ApiError> {
    server.model_names.iter().find(|name| asked.is_none_or(|asked| asked == *name)).ok_or_else(|| {
        let (asked, served) = (asked.unwrap_or_default(), server.model_names.join(", "));
        ApiError::new(StatusCode::NOT_FOUND, format!("the model `{asked}` is not served here; use one of: {served}"))
            .with_code("model_not_found")
    })
}

fn tokenize(input: &Input, text: &Text) -> Result<Vec<u32>, ApiError> {
    match input {
        Input::Tokens(tokens) => Ok(tokens.clone()),
        Input::Text(prompt) => text.encode(prompt).map_err(|error| ApiError::invalid("prompt", error)),
        Input::Messages(messages) => text.encode_chat(messages).map_err(|error| ApiError::invalid("messages", error)),
    }
}

/// Checks the prompt against the model, and returns how many tokens may follow it.
fn room_to_generate(api: Api, request: &Request, prompt: &[u32], plan: &Plan) -> Result<usize, ApiError> {
    let param = if api == Api::Chat { "messages" } else { "prompt" };
    let (context, vocab, length) = (plan.max_context_tokens() as usize, plan.model().vocab, prompt.len());
    if prompt.is_empty() {
        return Err(ApiError::invalid(param, "is empty"));
    }
    if let Some(token) = prompt.iter().find(|token| u64::from(**token) >= vocab) {
        return Err(ApiError::invalid(param, format!("token {token} is outside the model's vocabulary of {vocab}")));
    }
    let (room, least) = (context.saturating_sub(length), request.max_tokens.unwrap_or(1));
    if least > room {
        let problem = format!("{length} tokens, and {least} more to generate, exceed the context of {context} tokens");
        return Err(ApiError::invalid(param, problem).with_code("context_length_exceeded"));
    }
    Ok(request.max_tokens.unwrap_or(request.default_max_tokens).min(room))
}

fn streamed(generation: Generation, reply: Reply) -> Response {
    let chunks = stream::unfold(Some((generation, reply)), async |state| {
        let (mut generation, mut reply) = state?;
        Some(match generation.next().await {
            Ok(piece) if piece.finish.is_none() => (vec![reply.chunk(&piece)], Some((generation, reply))),
            Ok(last) => ([reply.chunk(&last)].into_iter().chain(reply.usage_chunk()).collect(), None),
            Err(error) => (vec![error.body()], None),
        })
    });
    let data = chunks.flat_map(stream::iter).map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
    Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}
