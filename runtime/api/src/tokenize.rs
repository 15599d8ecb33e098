//! `/tokenize` and `/detokenize`, as vLLM has them. A body with `inputs` gets TGI's answer.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::fields::Fields;
use super::prompt::check_vocabulary;
use super::{ApiError, Server, Service, intake, openai};

pub async fn tokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    intake::receive(server, request, |server, service, fields, _seat| {
        let answer = if fields.has("inputs") { as_tgi(service, fields) } else { as_vllm(server, service, fields) };
        Ok(Json(answer?).into_response())
    })
    .await
}

pub async fn detokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    intake::receive(server, request, |server, service, mut fields, _seat| {
        server.served_name(fields.take::<String>("model")?.as_deref())?;
        let tokens: Vec<u32> = fields.require("tokens")?;
        fields.finish()?;
        check_vocabulary("tokens", tokens.iter().copied(), service.text.vocabulary.size)?;
        let prompt = service.text.decode(&tokens).map_err(|error| ApiError::invalid("tokens", error))?;
        Ok(Json(json!({"prompt": prompt})).into_response())
    })
    .await
}

fn as_vllm(server: &Server, Service { text, plan, .. }: &Service, mut fields: Fields) -> Result<Value, ApiError> {
    server.served_name(fields.take::<String>("model")?.as_deref())?;
    let is_chat = fields.has("messages");
    let words = if is_chat {
        let conversation = openai::conversation(&mut fields)?;
        text.chat().and_then(|chat| chat.render(conversation)).map_err(|error| ApiError::invalid("messages", error))?
    } else {
        fields.require("prompt")?
    };
    let (add_special_tokens, spelt) =
        (fields.take("add_special_tokens")?.unwrap_or(!is_chat), fields.flag("return_token_strs")?);
    fields.finish()?;
    let tokens = text.encode(&words, add_special_tokens).map_err(|error| ApiError::invalid("prompt", error))?;
    let spellings: Option<Vec<_>> =
        spelt.then(|| tokens.iter().map(|token| text.vocabulary.spelling(*token)).collect());
    let context = plan.max_context_tokens();
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": spellings}))
}

fn as_tgi(service: &Service, mut fields: Fields) -> Result<Value, ApiError> {
    let words: String = fields.require("inputs")?;
    // Clients send the body that they would send to `/generate`.
    fields.nested("parameters")?.refuse_the_rest(|name, _| name != "truncate")?;
    fields.finish()?;
    let spans = service.text.encode_with_spans(&words, true).map_err(|error| ApiError::invalid("inputs", error))?;
    let letters: Vec<char> = words.chars().collect();
    let describe = |(id, span): (u32, std::ops::Range<usize>)| {
        let text = String::from_iter(letters.get(span.clone()).unwrap_or_default());
        json!({"id": id, "text": text, "start": span.start, "stop": span.end})
    };
    Ok(spans.into_iter().map(describe).collect())
}
