//! vLLM's `/tokenize` and `/detokenize`. A `/tokenize` body with `inputs` is answered in TGI's format.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::json;
use shardwright_engine::Reservation;
use shardwright_text::{Span, Wanted};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::json_writer::{Json, Object};
use crate::prompt::check_vocabulary;
use crate::server::{Server, Service};
use crate::{admission, openai, response};

const ALL: Wanted = Wanted::First(usize::MAX);
/// Decoding copies the text in a few passes. Its string for each token takes the place of the parsed JSON.
const DECODING_PER_BYTE: usize = 8;

pub async fn tokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(&server, request, |server, service, fields, admitted| {
        let memory = &admitted.memory;
        let answer = if fields.has("inputs") {
            as_tgi(service, fields, memory)
        } else {
            as_vllm(server, service, fields, memory)
        };
        Ok(response::json(answer?, &server.pools.long_replies, admitted))
    })
    .await
}

pub async fn detokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(&server, request, |server, service, mut fields, admitted| {
        server.served_name(fields.take::<String>("model")?.as_deref())?;
        let (tokens, vocabulary): (Vec<u32>, _) = (fields.require("tokens")?, &service.text.vocabulary);
        fields.finish()?;
        check_vocabulary("tokens", tokens.iter().copied(), vocabulary.size)?;
        let bytes: usize = tokens.iter().map(|token| vocabulary.bytes(*token).len()).sum();
        let decoding = admitted.memory.scratch(bytes * DECODING_PER_BYTE)?;
        let prompt = vocabulary.decode(&tokens).map_err(|error| ApiError::invalid("tokens", error))?;
        drop(decoding);
        admitted.memory.grow(prompt.len())?;
        Ok(response::json(Object::default().with("prompt", prompt).into(), &server.pools.long_replies, admitted))
    })
    .await
}

fn as_vllm(server: &Server, service: &Service, mut fields: Fields, memory: &Reservation) -> Result<Json, ApiError> {
    server.served_name(fields.take::<String>("model")?.as_deref())?;
    let (text, is_chat) = (&service.text, fields.has("messages"));
    let prompt_text = if is_chat {
        let conversation = openai::conversation(&mut fields)?;
        let rendered = text.chat().and_then(|chat| chat.render(conversation, memory));
        rendered.map_err(|error| ApiError::in_param("messages", error))?
    } else {
        fields.require("prompt")?
    };
    let (add_special_tokens, wants_token_strs) =
        (fields.take("add_special_tokens")?.unwrap_or(!is_chat), fields.flag("return_token_strs")?);
    fields.finish()?;
    let _memory = memory.scratch(prompt_text.len())?;
    let encoding = text.encode(&prompt_text, add_special_tokens, ALL, memory);
    let encoding = Arc::new(encoding.map_err(|error| ApiError::in_param("prompt", error))?);
    let (count, vocabulary) = (encoding.spans.len(), text.vocabulary.clone());
    let tokens = (0..count).map(move |at| encoding.spans[at].token);
    let token_strs =
        wants_token_strs.then(|| Json::array(tokens.clone().map(move |token| vocabulary.token_str(token))));
    let answer = Object::default().with("count", count).with("max_model_len", service.plan.max_context_tokens());
    Ok(answer.with("tokens", Json::array(tokens)).with("token_strs", Json::or_null(token_strs)).into())
}

fn as_tgi(service: &Service, mut fields: Fields, memory: &Reservation) -> Result<Json, ApiError> {
    let prompt_text: String = fields.require("inputs")?;
    // Clients send the same body as to `/generate`. Only `truncate` would change the result.
    fields.nested("parameters")?.refuse_unknown(|name, _| name != "truncate")?;
    fields.finish()?;
    let encoding = service.text.encode(&prompt_text, true, ALL, memory);
    let encoding = Arc::new(encoding.map_err(|error| ApiError::in_param("inputs", error))?);
    memory.grow(prompt_text.len() * size_of::<char>())?;
    let all: Vec<char> = prompt_text.chars().collect();
    Ok(Json::array((0..encoding.spans.len()).map(move |at| {
        let Span { token, characters } = &encoding.spans[at];
        let text = String::from_iter(all.get(characters.start as usize..characters.end as usize).unwrap_or_default());
        json!({"id": token, "text": text, "start": characters.start, "stop": characters.end})
    })))
}
