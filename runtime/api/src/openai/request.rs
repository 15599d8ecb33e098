//! The body of a completion, validated into an order.

use serde_json::{Value, json};

use super::messages::conversation;
use super::{settings, tools};
use crate::constraint::Asked;
use crate::fields::Fields;
use crate::order::{Length, Model, Order};
use crate::prompt::{Encoding, Input};
use crate::{ApiError, limits};
use shardwright_engine::SamplingParams;
use shardwright_text::StopFilter;

/// OpenAI's default for text completions. Chat runs to the end of the context.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Text,
    Chat,
}

/// What the reply should look like.
#[derive(Clone, Copy, Debug)]
pub struct Wants {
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

pub fn parse(api: Api, mut fields: Fields, model: &Model) -> Result<(Order, Wants), ApiError> {
    let (is_chat, parallel_calls) = (api == Api::Chat, fields.take("parallel_tool_calls")?.unwrap_or(true));
    let (mut grammar, mut calls) = (Asked::in_openai(&mut fields)?, None);
    let inputs = if is_chat {
        let mut conversation = conversation(&mut fields)?;
        calls = tools::choose(&mut fields, &mut conversation.tools, &mut grammar, parallel_calls, model)?;
        vec![Input::Chat(conversation)]
    } else {
        prompts(&mut fields)?
    };
    let encoding = Encoding {
        param: if is_chat { "messages" } else { "prompt" },
        // A template writes the special tokens itself, so adding them would give two.
        add_special_tokens: fields.take("add_special_tokens")?.unwrap_or(!is_chat),
        truncate: fields.count("truncate_prompt_tokens", 1..=usize::MAX)?,
        echo: !is_chat && fields.flag("echo")?,
    };

    let n = fields.count("n", 1..=limits::CHOICES)?.unwrap_or(1);
    let best_of = fields.count("best_of", n..=limits::CHOICES)?.unwrap_or(n);
    let alternatives = alternatives(api, &mut fields)?;
    let settings = SamplingParams {
        alternatives: alternatives.unwrap_or(0),
        prompt_logprobs: encoding.echo && alternatives.is_some(),
        ..settings::parse(&mut fields, n, best_of, model)?
    };
    let is_search = settings.beams.is_some();
    if let Some(Asked { param, .. }) = grammar.as_ref().filter(|_| is_search) {
        return Err(ApiError::invalid(param, "is not supported in a beam search"));
    }
    let least_tokens = settings.min_tokens.max(usize::from(!encoding.echo || is_search));
    let [new_name, old_name] =
        ["max_completion_tokens", "max_tokens"].map(|name| fields.count(name, least_tokens..=usize::MAX));
    let by_default = Length::Default(if is_chat { usize::MAX } else { DEFAULT_TEXT_TOKENS.max(least_tokens) });

    let mut options = fields.nested("stream_options")?;
    let wants = Wants {
        api,
        stream: fields.flag("stream")?,
        usage_at_the_end: options.flag("include_usage")?,
        usage_in_each_chunk: options.flag("continuous_usage_stats")?,
        logprobs: alternatives.is_some(),
        token_ids: fields.flag("return_token_ids")?,
        parallel_calls,
        n,
        best_of: if is_search { n } else { best_of },
    };
    if wants.stream && wants.best_of > n {
        return Err(ApiError::invalid("best_of", "cannot be streamed unless it equals `n`"));
    }
    let order = Order {
        inputs,
        encoding,
        choices: wants.best_of,
        length: new_name?.or(old_name?).map_or(by_default, Length::Asked),
        seed: fields.seed()?,
        settings,
        grammar,
        stops: StopFilter::new(fields.stops()?, fields.flag("include_stop_str_in_output")?),
        skip_special_tokens: fields.take("skip_special_tokens")?.unwrap_or(true),
        calls,
    };
    options.refuse_the_rest(changes_nothing)?;
    fields.refuse_the_rest(changes_nothing)?;
    Ok((order, wants))
}

fn changes_nothing(name: &str, value: &Value) -> bool {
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

/// How many of the likeliest tokens to list beside the chosen one, if log-probabilities are wanted at all.
fn alternatives(api: Api, fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    if api == Api::Text {
        return fields.count("logprobs", 0..=limits::ALTERNATIVES);
    }
    match (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=limits::ALTERNATIVES)?.unwrap_or(0)) {
        (false, 1..) => Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => Ok(wanted.then_some(count)),
    }
}
