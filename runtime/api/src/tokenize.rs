//! vLLM's `/tokenize` and `/detokenize`. A `/tokenize` body with `inputs` is answered in TGI's format.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shardwright_engine::Reservation;
use shardwright_text::{Conversation, Encoding, InputOptions, Span, Wanted};

use crate::body::{Body, merged};
use crate::chat::ThinkingFields;
use crate::error::ApiError;
use crate::json_writer::{Array, Text};
use crate::openai::ConversationFields;
use crate::prompt::render_chat;
use crate::request::ModelInfo;
use crate::server::{Server, Service};
use crate::token_ids::check_vocabulary;
use crate::{admission, response};

const ALL: Wanted = Wanted::First(usize::MAX);
/// Decoding copies the text in a few passes. Its string for each token takes the place of the parsed JSON.
const DECODING_PER_BYTE: usize = 8;

#[derive(JsonSchema)]
#[schemars(untagged)]
pub enum TokenizeRequest {
    Text(TokenizeText),
    Chat(Box<TokenizeChat>),
    Tgi(TokenizeInputs),
}

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
pub struct TokenizeText(PromptField, TokenizeFields);

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
pub struct TokenizeChat(ConversationFields, ThinkingFields, TokenizeFields);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct PromptField {
    prompt: String,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct TokenizeFields {
    model: Option<String>,
    /// By default true, and for chat false.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenizeInputs {
    inputs: String,
    /// Not one of TGI's. The gateway routes by it.
    model: Option<String>,
    /// Clients send the same as to `/generate`. Only `truncate` would change the result, and it is refused.
    parameters: Option<Map<String, Value>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Tokenized {
    Vllm { count: usize, max_model_len: u64, tokens: Array<u32>, token_strs: Option<Array<String>> },
    Tgi(Array<TokenSpan>),
}

#[derive(Serialize, JsonSchema)]
pub struct TokenSpan {
    id: u32,
    text: String,
    start: u32,
    stop: u32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DetokenizeRequest {
    model: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    /// Special tokens are included.
    prompt: Text,
}

impl TokenizeRequest {
    fn read(body: &mut Body) -> Result<Self, ApiError> {
        match (body.get("inputs"), body.get("messages")) {
            (Some(_), _) => body.read().map(Self::Tgi),
            (_, Some(_)) => body.read().map(Self::Chat),
            _ => body.read().map(Self::Text),
        }
    }
}

pub async fn tokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(&server, request, |server, service, mut body, admitted| {
        let memory = &admitted.memory;
        let answer = match TokenizeRequest::read(&mut body)? {
            TokenizeRequest::Text(TokenizeText(PromptField { prompt }, fields)) => {
                let encoding = service.text.encode(&prompt, fields.add_special_tokens.unwrap_or(true), ALL, memory);
                as_vllm(encoding.map_err(|error| ApiError::in_param("prompt", error))?, fields, server, service)
            }
            TokenizeRequest::Chat(chat) => {
                let TokenizeChat(conversation, thinking, fields) = *chat;
                let chat =
                    conversation.into_chat(thinking)?.into_conversation(&ModelInfo::of(service), &body.parser)?;
                let encoding = encode_chat(chat, fields.add_special_tokens.unwrap_or(false), service, memory)?;
                as_vllm(encoding, fields, server, service)
            }
            TokenizeRequest::Tgi(request) => {
                server.served_model(request.model.as_deref())?;
                as_tgi(request, service, memory)
            }
        };
        Ok(response::json(&answer?, &server.pools.long_replies, admitted))
    })
    .await
}

pub async fn detokenize(State(server): State<Arc<Server>>, request: Request) -> Result<Response, ApiError> {
    admission::receive(&server, request, |server, service, mut body, admitted| {
        let (DetokenizeRequest { model, tokens }, vocabulary) = (body.read()?, &service.text.vocabulary);
        server.served_model(model.as_deref())?;
        check_vocabulary("tokens", tokens.iter().copied(), vocabulary.size)?;
        let bytes: usize = tokens.iter().map(|token| vocabulary.bytes(*token).len()).sum();
        let decoding = admitted.memory.scratch(bytes * DECODING_PER_BYTE)?;
        let prompt = vocabulary.decode(&tokens).map_err(|error| ApiError::invalid("tokens", error))?;
        drop(decoding);
        admitted.memory.grow(prompt.len())?;
        Ok(response::json(&Detokenized { prompt: prompt.into() }, &server.pools.long_replies, admitted))
    })
    .await
}

/// How many tokens the model would read.
pub fn count_chat(conversation: Conversation, service: &Service, memory: &Reservation) -> Result<usize, ApiError> {
    if !service.plan.model().is_encoder_decoder() {
        return Ok(encode_chat(conversation, false, service, memory)?.spans.len());
    }
    let refuse = |error| ApiError::in_param("messages", error);
    let (prompt, _memory) = render_chat(conversation, "messages", &service.text, memory)?;
    let max_tokens = service.plan.max_context_tokens() as usize;
    let options =
        InputOptions { src_lang: None, tgt_lang: None, add_special_tokens: true, max_tokens, counts_excess: true };
    Ok(service.text.encode_chat_input(&prompt, options, memory).map_err(refuse)?.length)
}

/// All of a chat's tokens, however long it is.
fn encode_chat(
    conversation: Conversation,
    add_special_tokens: bool,
    service: &Service,
    memory: &Reservation,
) -> Result<Encoding, ApiError> {
    let refuse = |error| ApiError::in_param("messages", error);
    let (prompt, _memory) = render_chat(conversation, "messages", &service.text, memory)?;
    service.text.encode(&prompt, add_special_tokens, ALL, memory).map_err(refuse)
}

fn as_vllm(
    encoding: Encoding,
    fields: TokenizeFields,
    server: &Server,
    service: &Service,
) -> Result<Tokenized, ApiError> {
    server.served_model(fields.model.as_deref())?;
    let (count, encoding, vocabulary) = (encoding.spans.len(), Arc::new(encoding), service.text.vocabulary.clone());
    let tokens = (0..count).map(move |at| encoding.spans[at].token);
    let token_strs = tokens.clone().map(move |token| vocabulary.token_str(token));
    Ok(Tokenized::Vllm {
        count,
        max_model_len: service.plan.max_context_tokens(),
        tokens: Array::new(tokens),
        token_strs: (fields.return_token_strs == Some(true)).then(|| Array::new(token_strs)),
    })
}

fn as_tgi(request: TokenizeInputs, service: &Service, memory: &Reservation) -> Result<Tokenized, ApiError> {
    if request.parameters.is_some_and(|given| given.get("truncate").is_some_and(|kept| !kept.is_null())) {
        return Err(ApiError::invalid("parameters.truncate", "is not supported"));
    }
    let encoding = service.text.encode(&request.inputs, true, ALL, memory);
    let encoding = Arc::new(encoding.map_err(|error| ApiError::in_param("inputs", error))?);
    memory.grow(request.inputs.len() * size_of::<char>())?;
    let all: Vec<char> = request.inputs.chars().collect();
    Ok(Tokenized::Tgi(Array::new((0..encoding.spans.len()).map(move |at| {
        let Span { token, characters } = &encoding.spans[at];
        let text = String::from_iter(all.get(characters.start as usize..characters.end as usize).unwrap_or_default());
        TokenSpan { id: *token, text, start: characters.start, stop: characters.end }
    }))))
}
