//! vLLM's `/tokenize` and `/detokenize`. A `/tokenize` body with `inputs` is answered in TGI's format.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::prompt::check_vocabulary;
use crate::server::{Server, Service};
use crate::{admission, openai};

pub async fn tokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(server, request, |server, service, fields, _admitted| {
        let answer = if fields.has("inputs") { as_tgi(service, fields) } else { as_vllm(server, service, fields) };
        Ok(Json(answer?).into_response())
    })
    .await
}

pub async fn detokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(server, request, |server, service, mut fields, _admitted| {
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
    let prompt_text = if is_chat {
        let conversation = openai::conversation(&mut fields)?;
        text.chat().and_then(|chat| chat.render(conversation)).map_err(|error| ApiError::invalid("messages", error))?
    } else {
        fields.require("prompt")?
    };
    let (add_special_tokens, wants_token_strs) =
        (fields.take("add_special_tokens")?.unwrap_or(!is_chat), fields.flag("return_token_strs")?);
    fields.finish()?;
    let tokens = text.encode(&prompt_text, add_special_tokens).map_err(|error| ApiError::invalid("prompt", error))?;
    let token_strs: Option<Vec<_>> =
        wants_token_strs.then(|| tokens.iter().map(|token| text.vocabulary.token_str(*token)).collect());
    let context = plan.max_context_tokens();
    Ok(json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens, "token_strs": token_strs}))
}

fn as_tgi(service: &Service, mut fields: Fields) -> Result<Value, ApiError> {
    let prompt_text: String = fields.require("inputs")?;
    // Clients send the same body as to `/generate`. Only `truncate` would change the result.
    fields.nested("parameters")?.refuse_unknown(|name, _| name != "truncate")?;
    fields.finish()?;
    let spans =
        service.text.encode_with_spans(&prompt_text, true).map_err(|error| ApiError::invalid("inputs", error))?;
    let characters: Vec<char> = prompt_text.chars().collect();
    let describe = |(id, span): (u32, std::ops::Range<usize>)| {
        let text = String::from_iter(characters.get(span.clone()).unwrap_or_default());
        json!({"id": id, "text": text, "start": span.start, "stop": span.end})
    };
    Ok(spans.into_iter().map(describe).collect())
}
