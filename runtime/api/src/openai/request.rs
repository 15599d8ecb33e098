//! The bodies of text and chat completions, and how each becomes a `GenerationRequest`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardwright_text::Framing;

use super::choices::{ChoiceFields, Choices};
use super::conversation::ConversationFields;
use crate::body::{Count, Ignored, JsonParser, merged};
use crate::chat::{ChatRequest, ThinkingFields};
use crate::constraint::StructuredOutputFields;
use crate::encoder_input::PROMPT_IS_NOT_DECODED;
use crate::error::ApiError;
use crate::generation_config::{BeamFields, EncoderDecoderFields};
use crate::limits;
use crate::prompt::Input;
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};
use crate::sampling::SamplingFields;

/// OpenAI's default `max_tokens` for text completions. For chat, the default is the rest of the context.
const DEFAULT_TEXT_TOKENS: usize = 16;

type TopLogprobs = Count<0, { limits::TOP_LOGPROBS }>;

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
#[expect(dead_code, reason = "nothing reads the labels")]
pub struct CompletionRequest(
    TextFields,
    CommonFields,
    SamplingFields,
    ChoiceFields,
    BeamFields,
    EncoderDecoderFields,
    StructuredOutputFields,
    Labels,
);

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
#[expect(dead_code, reason = "nothing reads the labels")]
pub struct ChatCompletionRequest(
    ConversationFields,
    ThinkingFields,
    ChatFields,
    CommonFields,
    SamplingFields,
    ChoiceFields,
    BeamFields,
    EncoderDecoderFields,
    StructuredOutputFields,
    Labels,
);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct TextFields {
    /// A string or a list of token ids, or a list of either.
    #[schemars(extend("type" = ["string", "array"]))]
    prompt: Value,
    /// With `logprobs`, the prompt has them too.
    echo: Option<bool>,
    logprobs: Option<TopLogprobs>,
    #[serde(rename = "parallel_tool_calls")]
    _parallel: Ignored,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct ChatFields {
    logprobs: Option<bool>,
    top_logprobs: Option<TopLogprobs>,
    /// Must be false.
    echo: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct CommonFields {
    model: Option<String>,
    /// By default 16. For chat or an encoder-decoder model, the checkpoint's limit or else the rest of the context. 0
    /// needs `echo`.
    max_tokens: Option<Count<0>>,
    /// Takes the place of `max_tokens`.
    max_completion_tokens: Option<Count<0>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// By default true, and for chat false.
    add_special_tokens: Option<bool>,
    /// Keeps so many tokens, from the end of the prompt, or from the start of a text for an encoder. -1 keeps as many as fit.
    truncate_prompt_tokens: Option<i64>,
    /// Scores each token of the prompt, with so many of the likeliest beside it.
    prompt_logprobs: Option<TopLogprobs>,
    return_token_ids: Option<bool>,
    /// Log-probabilities then spell a token as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
    /// Goes into the reply's `id`.
    request_id: Option<String>,
    /// Must be empty.
    suffix: Option<String>,
    /// Only `text`.
    modalities: Option<Vec<String>>,
    /// Must be empty. `tools` has taken its place.
    functions: Option<Vec<Value>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
    #[serde(rename = "include_obfuscation")]
    _obfuscation: Ignored,
}

/// These label a request, or are hints for OpenAI's own servers. None can change the output.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
#[expect(dead_code)]
pub struct Labels {
    user: Ignored,
    metadata: Ignored,
    client_metadata: Ignored,
    safety_identifier: Ignored,
    store: Ignored,
    service_tier: Ignored,
    include_obfuscation: Ignored,
    prediction: Ignored,
    prompt_cache_key: Ignored,
    prompt_cache_options: Ignored,
    prompt_cache_retention: Ignored,
}

/// The options that affect only how the reply is formatted.
#[derive(Clone, Copy)]
pub struct ReplyOptions {
    pub stream: bool,
    pub usage_at_the_end: bool,
    pub usage_in_each_chunk: bool,
    /// How many of the likeliest tokens are listed, if there are log-probabilities.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    /// TGI's client names this model, and needs every field in each chunk.
    pub is_for_tgi: bool,
    /// Of each prompt's `best_of` samples, the likeliest `n` are returned.
    pub n: usize,
    pub best_of: usize,
}

pub struct Parsed {
    pub request: GenerationRequest,
    pub options: ReplyOptions,
    pub model: Option<String>,
    pub id: Option<String>,
}

impl CompletionRequest {
    pub fn parse(self, model: &ModelInfo, parser: &JsonParser) -> Result<Parsed, ApiError> {
        let Self(text, common, sampling, choices, beams, encoder_decoder, structured, _) = self;
        let (choices, sampling) = choices.check(beams, encoder_decoder, sampling, model)?;
        let mut request = GenerationRequest::new("prompt", Input::list("prompt", text.prompt)?, sampling, model);
        let grammar =
            structured.constraint(parser)?.map(|own| own.grammar(&Framing::default(), &model.text.vocabulary));
        (request.grammar, request.tokenize_params.echo) = (grammar.transpose()?, text.echo.unwrap_or(false));
        if !model.is_encoder_decoder() {
            request.max_tokens = MaxTokens::Default(DEFAULT_TEXT_TOKENS);
        }
        common.apply(request, &choices, text.logprobs.map(|count| count.0), model)
    }
}

impl ChatCompletionRequest {
    pub fn parse(self, model: &ModelInfo, parser: &JsonParser) -> Result<Parsed, ApiError> {
        let Self(conversation, thinking, chat, common, sampling, choices, beams, encoder_decoder, structured, _) = self;
        refuse_if("echo", chat.echo == Some(true))?;
        let logprobs = match (chat.logprobs.unwrap_or(false), chat.top_logprobs.map_or(0, |count| count.0)) {
            (false, 1..) => return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
            (wanted, count) => wanted.then_some(count),
        };
        let (choices, sampling) = choices.check(beams, encoder_decoder, sampling, model)?;
        let mut chat = ChatRequest { format: structured.constraint(parser)?, ..conversation.into_chat(thinking)? };
        let tools = chat.tools.all.into_iter().enumerate().map(|(at, tool)| tool.check(&format!("tools[{at}]")));
        chat.tools.all = tools.collect::<Result<_, _>>()?;
        common.apply(chat.into_generation(sampling, model, parser)?, &choices, logprobs, model)
    }
}

impl CommonFields {
    fn apply(
        self,
        mut request: GenerationRequest,
        &Choices { n, best_of }: &Choices,
        logprobs: Option<usize>,
        model: &ModelInfo,
    ) -> Result<Parsed, ApiError> {
        refuse_if("suffix", self.suffix.is_some_and(|suffix| !suffix.is_empty()))?;
        refuse_if("modalities", self.modalities.is_some_and(|kinds| kinds != ["text"]))?;
        if self.functions.is_some_and(|functions| !functions.is_empty()) {
            return Err(ApiError::invalid("functions", "is not supported; use `tools`"));
        }
        let of_prompt = [("echo", request.tokenize_params.echo), ("prompt_logprobs", self.prompt_logprobs.is_some())];
        if let Some((param, _)) = of_prompt.into_iter().find(|(_, is_asked)| *is_asked && model.is_encoder_decoder()) {
            return Err(ApiError::invalid(param, PROMPT_IS_NOT_DECODED));
        }
        let stream_options = self.stream_options.unwrap_or_default();
        let options = ReplyOptions {
            stream: self.stream.unwrap_or(false),
            usage_at_the_end: stream_options.include_usage.unwrap_or(false),
            usage_in_each_chunk: stream_options.continuous_usage_stats.unwrap_or(false),
            logprobs,
            prompt_logprobs: self.prompt_logprobs.map(|count| count.0),
            token_ids: self.return_token_ids.unwrap_or(false),
            tokens_as_ids: self.return_tokens_as_token_ids.unwrap_or(false),
            is_for_tgi: self.model.as_deref() == Some("tgi"),
            n,
            best_of,
        };
        if options.stream && best_of > n {
            return Err(ApiError::invalid("best_of", "cannot be streamed unless it equals `n`"));
        }
        if options.stream && options.prompt_logprobs > Some(0) {
            return Err(ApiError::invalid("prompt_logprobs", "cannot be streamed"));
        }
        if self.request_id.as_ref().is_some_and(|id| id.len() > limits::REQUEST_ID_BYTES) {
            return Err(ApiError::invalid("request_id", format!("may have up to {} bytes", limits::REQUEST_ID_BYTES)));
        }
        request.choices = best_of;
        request.keeps_tokens = !options.stream && (logprobs.is_some() || options.token_ids || best_of > n);

        let (params, echo) = (&mut request.params, request.tokenize_params.echo);
        let of_prompt = options.prompt_logprobs.filter(|_| !options.stream).max(logprobs.filter(|_| echo));
        params.alternatives = logprobs.unwrap_or(0);
        (params.prompt_logprobs, params.prompt_alternatives) = (of_prompt.is_some(), of_prompt.unwrap_or(0));

        let given = [("max_completion_tokens", self.max_completion_tokens), ("max_tokens", self.max_tokens)];
        if let Some((param, tokens)) = given.into_iter().find_map(|(param, tokens)| Some((param, tokens?.0))) {
            request.set_max_tokens(param, MaxTokens::Explicit(tokens))?;
        }
        let tokenize_params = &mut request.tokenize_params;
        tokenize_params.add_special_tokens = self.add_special_tokens.unwrap_or(tokenize_params.add_special_tokens);
        match self.truncate_prompt_tokens {
            None => {}
            Some(-1) => request.truncate_to_fit(1, model),
            Some(kept @ 1..) => tokenize_params.truncate = Some(kept as usize),
            Some(_) => return Err(ApiError::invalid("truncate_prompt_tokens", "must be at least 1, or -1")),
        }
        Ok(Parsed { request, options, model: self.model, id: self.request_id })
    }
}

/// For a parameter that clients send at its default value, and whose other values we lack.
fn refuse_if(param: &str, is_in_use: bool) -> Result<(), ApiError> {
    if is_in_use { Err(ApiError::invalid(param, "is not supported")) } else { Ok(()) }
}
