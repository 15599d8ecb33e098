//! A request body, validated into a type. A parameter that we lack is refused by name, never ignored.

use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::ApiError;
use crate::engine::Sampling;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// OpenAI's default for text completions. Chat runs to the end of the context.
const DEFAULT_TEXT_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Text,
    Chat,
}

#[derive(Debug)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Messages(Vec<Value>),
}

#[derive(Debug)]
pub struct Request {
    pub model: Option<String>,
    pub input: Input,
    pub max_tokens: Option<usize>,
    /// The limit where `max_tokens` is unset, unless the context ends first.
    pub default_max_tokens: usize,
    pub sampling: Sampling,
    pub ignore_eos: bool,
    pub stop: Vec<String>,
    pub wants: Wants,
}

/// What the reply should look like.
#[derive(Clone, Copy, Debug)]
pub struct Wants {
    pub stream: bool,
    pub usage_in_stream: bool,
    pub logprobs: bool,
    pub token_ids: bool,
}

impl Request {
    pub fn parse(api: Api, body: &[u8]) -> Result<Self, ApiError> {
        let not_json =
            |error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a valid JSON object: {error}"));
        let mut fields =
            Fields(serde_json::from_slice(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body)).map_err(not_json)?);
        let mut stream_options = Fields(fields.take("stream_options")?.unwrap_or_default());
        let request = Self {
            model: fields.take("model")?,
            input: if api == Api::Chat { messages(&mut fields)? } else { prompt(&mut fields)? },
            max_tokens: fields.count("max_completion_tokens")?.or(fields.count("max_tokens")?),
            default_max_tokens: if api == Api::Chat { usize::MAX } else { DEFAULT_TEXT_TOKENS },
            sampling: Sampling {
                temperature: fields.within("temperature", 0.0..=2.0)?.unwrap_or(1.0),
                top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(1.0),
                seed: fields.take::<i128>("seed")?.map_or_else(|| fastrand::u64(..), |seed| seed as u64),
            },
            ignore_eos: fields.flag("ignore_eos")?,
            stop: stop(&mut fields)?,
            wants: Wants {
                stream: fields.flag("stream")?,
                usage_in_stream: stream_options.flag("include_usage")?,
                logprobs: if api == Api::Chat { fields.flag("logprobs")? } else { text_logprobs(&mut fields)? },
                token_ids: fields.flag("return_token_ids")?,
            },
        };
        stream_options.refuse_the_rest()?;
        fields.refuse_the_rest()?;
        Ok(request)
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.0.shift_remove(name).unwrap_or_default())
            .map_err(|error| ApiError::invalid(name, error))
    }

    fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ApiError> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "is required"))
    }

    fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    fn count(&mut self, name: &str) -> Result<Option<usize>, ApiError> {
        match self.take::<i64>(name)? {
            Some(count) if count < 1 => Err(ApiError::invalid(name, format!("must be at least 1, not {count}"))),
            count => Ok(count.map(|count| count as usize)),
        }
    }

    fn within(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(name, format!("must be from {} to {}, not {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    fn refuse_the_rest(self) -> Result<(), ApiError> {
        match self.0.iter().find(|(name, value)| !changes_nothing(name, value)) {
            Some((name, _)) => Err(ApiError::invalid(name, "is not supported")),
            None => Ok(()),
        }
    }
}

/// Clients send many parameters at their defaults, and some that only label the request.
fn changes_nothing(name: &str, value: &Value) -> bool {
    let number = value.as_f64();
    value.is_null()
        || match name {
            "user" | "metadata" | "store" | "service_tier" | "parallel_tool_calls" | "include_obfuscation" => true,
            "n" | "best_of" | "repetition_penalty" => number == Some(1.0),
            "presence_penalty" | "frequency_penalty" | "top_logprobs" | "min_p" => number == Some(0.0),
            "top_k" => number == Some(0.0) || number == Some(-1.0),
            "echo" => *value == false,
            "suffix" => *value == "",
            "logit_bias" => *value == json!({}),
            "tools" => *value == json!([]),
            "tool_choice" => *value == "none" || *value == "auto",
            "response_format" => *value == json!({"type": "text"}),
            _ => false,
        }
}

fn prompt(fields: &mut Fields) -> Result<Input, ApiError> {
    let mut prompt: Value = fields.require("prompt")?;
    if let Some([only]) = prompt.as_array_mut().map(Vec::as_mut_slice)
        && !only.is_number()
    {
        prompt = only.take();
    }
    match prompt {
        Value::String(text) => Ok(Input::Text(text)),
        other => serde_json::from_value(other)
            .map(Input::Tokens)
            .map_err(|_| ApiError::invalid("prompt", "must be one string, or one list of token ids")),
    }
}

fn messages(fields: &mut Fields) -> Result<Input, ApiError> {
    let mut messages: Vec<Value> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    for (index, message) in messages.iter_mut().enumerate() {
        let refuse = |field: &str, problem| ApiError::invalid(&format!("messages[{index}].{field}"), problem);
        if !message["role"].is_string() {
            return Err(refuse("role", "must be a string"));
        }
        let text = text_of(&message["content"])
            .ok_or_else(|| refuse("content", "must be a string, or a list of text parts"))?;
        message["content"] = text.into();
    }
    Ok(Input::Messages(messages))
}

fn text_of(content: &Value) -> Option<String> {
    let Value::Array(parts) = content else { return content.as_str().map(str::to_owned) };
    let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
    Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
}

fn stop(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let stops = match fields.take("stop")? {
        None => Some(Vec::new()),
        Some(Value::String(one)) => Some(vec![one]),
        Some(list) => serde_json::from_value::<Vec<String>>(list).ok(),
    };
    stops.filter(|stops| stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES)).ok_or_else(
        || {
            ApiError::invalid(
                "stop",
                format!("must be a string, or up to {MAX_STOPS} strings, of up to {MAX_STOP_BYTES} bytes"),
            )
        },
    )
}

/// Here `logprobs` counts the likeliest tokens to list beside the chosen one.
fn text_logprobs(fields: &mut Fields) -> Result<bool, ApiError> {
    match fields.take::<u32>("logprobs")? {
        Some(1..) => Err(ApiError::invalid("logprobs", "only 0, which gives the chosen token's, is supported")),
        count => Ok(count.is_some()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::{Api, Request};

    const NAMES: [&str; 12] = [
        "prompt",
        "messages",
        "role",
        "content",
        "max_tokens",
        "temperature",
        "top_p",
        "seed",
        "stop",
        "stream_options",
        "logprobs",
        "n",
    ];

    fn values() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (-3..3).prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            ".{0,4}".prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 12, 3, |inner| {
            let fields = prop::collection::vec((prop::sample::select(&NAMES[..]), inner.clone()), 0..3);
            prop_oneof![prop::collection::vec(inner, 0..3).prop_map(Value::from), fields.prop_map(Value::from_iter)]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_is_accepted_within_its_limits_or_refused_by_name(
            name in prop::sample::select(&NAMES[..]), value in values()
        ) {
            for (api, mut body) in [
                (Api::Text, json!({"prompt": "a"})),
                (Api::Chat, json!({"messages": [{"role": "user", "content": "a"}]}))
            ] {
                body[name] = value.clone();
                match Request::parse(api, body.to_string().as_bytes()) {
                    Ok(Request { sampling, max_tokens, .. }) => {
                        prop_assert!(
                            (0.0..=2.0).contains(&sampling.temperature) && sampling.top_p <= 1.0 && max_tokens != Some(0)
                        );
                    }
                    Err(error) => {
                        let param = error.body()["error"]["param"].as_str().unwrap().to_owned();
                        prop_assert!(param.starts_with(name) || name == "stream_options", "{param}");
                    }
                }
            }
        }
    }
}
