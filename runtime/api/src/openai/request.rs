//! Parses the body of a text or chat completion into a `GenerationRequest`.

use serde_json::{Value, json};
use shardwright_engine::SamplingParams;
use shardwright_text::StopFilter;

use super::messages::conversation;
use super::{sampling_params, tools};
use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::limits;
use crate::prompt::{Input, TokenizeParams};
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};

/// OpenAI's default `max_tokens` for text completions. For chat, the default is the rest of the context.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Text,
    Chat,
}

/// The options that affect only how the reply is formatted.
#[derive(Clone, Copy, Debug)]
pub struct ReplyOptions {
    pub api: Api,
    pub stream: bool,
    pub usage_at_the_end: bool,
    pub usage_in_each_chunk: bool,
    pub logprobs: bool,
    pub token_ids: bool,
    pub parallel_calls: bool,
    /// Of each prompt's `best_of` samples, the likeliest `n` are returned.
    pub n: usize,
    pub best_of: usize,
}

pub fn parse(api: Api, mut fields: Fields, model: &ModelInfo) -> Result<(GenerationRequest, ReplyOptions), ApiError> {
    let (is_chat, parallel_calls) = (api == Api::Chat, fields.take("parallel_tool_calls")?.unwrap_or(true));
    let (mut grammar, mut calls) = (StructuredOutput::in_openai(&mut fields)?, None);
    let inputs = if is_chat {
        let mut conversation = conversation(&mut fields)?;
        calls = tools::choose(&mut fields, &mut conversation.tools, &mut grammar, parallel_calls, model)?;
        vec![Input::Chat(conversation)]
    } else {
        prompts(&mut fields)?
    };
    let tokenize_params = TokenizeParams {
        param: if is_chat { "messages" } else { "prompt" },
        // A chat template writes the special tokens itself, so adding them would duplicate them.
        add_special_tokens: fields.take("add_special_tokens")?.unwrap_or(!is_chat),
        truncate: fields.count("truncate_prompt_tokens", 1..=usize::MAX)?,
        echo: !is_chat && fields.flag("echo")?,
    };

    let n = fields.count("n", 1..=limits::CHOICES)?.unwrap_or(1);
    let best_of = fields.count("best_of", n..=limits::CHOICES)?.unwrap_or(n);
    let alternatives = alternatives(api, &mut fields)?;
    let params = SamplingParams {
        alternatives: alternatives.unwrap_or(0),
        prompt_logprobs: tokenize_params.echo && alternatives.is_some(),
        ..sampling_params::parse(&mut fields, n, best_of, model)?
    };
    let is_search = params.beams.is_some();
    if let Some(StructuredOutput { param, .. }) = grammar.as_ref().filter(|_| is_search) {
        return Err(ApiError::invalid(param, "is not supported in a beam search"));
    }
    let least_tokens = params.min_tokens.max(usize::from(!tokenize_params.echo || is_search));
    let [new_name, old_name] =
        ["max_completion_tokens", "max_tokens"].map(|name| fields.count(name, least_tokens..=usize::MAX));
    let by_default = MaxTokens::Default(if is_chat { usize::MAX } else { DEFAULT_TEXT_TOKENS.max(least_tokens) });

    let mut stream_options = fields.nested("stream_options")?;
    let options = ReplyOptions {
        api,
        stream: fields.flag("stream")?,
        usage_at_the_end: stream_options.flag("include_usage")?,
        usage_in_each_chunk: stream_options.flag("continuous_usage_stats")?,
        logprobs: alternatives.is_some(),
        token_ids: fields.flag("return_token_ids")?,
        parallel_calls,
        n,
        best_of: if is_search { n } else { best_of },
    };
    if options.stream && options.best_of > n {
        return Err(ApiError::invalid("best_of", "cannot be streamed unless it equals `n`"));
    }
    let request = GenerationRequest {
        inputs,
        tokenize_params,
        choices: options.best_of,
        max_tokens: new_name?.or(old_name?).map_or(by_default, MaxTokens::Explicit),
        seed: fields.seed()?,
        params,
        grammar,
        stops: StopFilter::new(fields.stops()?, fields.flag("include_stop_str_in_output")?),
        skip_special_tokens: fields.take("skip_special_tokens")?.unwrap_or(true),
        calls,
        keeps_tokens: !options.stream && (options.logprobs || options.token_ids || options.best_of > n),
    };
    stream_options.refuse_unknown(is_no_op)?;
    fields.refuse_unknown(is_no_op)?;
    Ok((request, options))
}

fn is_no_op(name: &str, value: &Value) -> bool {
    match name {
        "user" | "metadata" | "store" | "service_tier" | "safety_identifier" | "include_obfuscation" => true,
        "prompt_cache_key" | "prompt_cache_retention" | "prediction" => true,
        "echo" => *value == false,
        "suffix" => *value == "",
        "modalities" => *value == json!(["text"]),
        "bad_words" | "functions" => *value == json!([]),
        "priority" => *value == 0,
        _ => false,
    }
}

fn prompts(fields: &mut Fields) -> Result<Vec<Input>, ApiError> {
    let one = |prompt: Value| match prompt {
        Value::String(text) => Some(Input::Text(text)),
        tokens => serde_json::from_value(tokens).ok().map(Input::Tokens),
    };
    let inputs = match fields.require("prompt")? {
        Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => {
            several.into_iter().map(one).collect()
        }
        prompt => one(prompt).map(|input| vec![input]),
    };
    inputs.ok_or_else(|| ApiError::invalid("prompt", "must be a string or a list of token ids, or a list of either"))
}

/// The number of top log-probabilities to return for each token, or `None` for no log-probabilities.
fn alternatives(api: Api, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    if api == Api::Text {
        return fields.count("logprobs", 0..=limits::TOP_LOGPROBS);
    }
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0)) {
        (false, 1..) => Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => Ok(wanted.then_some(count)),
    }
}
