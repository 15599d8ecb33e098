//! The JSON of OpenAI's replies and stream chunks.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use shardwright_engine::FinishReason;
use shardwright_text::{Delta, Vocabulary};

use super::logprobs;
use super::request::{Api, ReplyOptions};
use crate::generation::{CompletionOutput, Usage};
use crate::json_writer::{Json, Object};

/// Mistral's templates reject an id of any other length when the client sends the call back.
const CALL_ID_LETTERS: usize = 9;

pub struct Reply {
    pub options: ReplyOptions,
    vocabulary: Arc<Vocabulary>,
    /// The fields that every chunk repeats.
    envelope: [(&'static str, Value); 4],
    sent: HashMap<usize, Sent>,
}

/// How much of one choice has been sent.
#[derive(Default)]
struct Sent {
    characters: usize,
    calls: usize,
}

impl Reply {
    pub fn new(options: ReplyOptions, id: &str, model: &str, vocabulary: Arc<Vocabulary>) -> Self {
        let (prefix, object) = match (options.api, options.stream) {
            (Api::Text, _) => ("cmpl", "text_completion"),
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let (id, created) = (format!("{prefix}-{id}"), chrono::Utc::now().timestamp());
        let envelope =
            [("id", json!(id)), ("object", json!(object)), ("created", json!(created)), ("model", json!(model))];
        Self { options, vocabulary, envelope, sent: HashMap::new() }
    }

    pub fn whole(self, mut samples: Vec<CompletionOutput>, usage: Usage) -> Json {
        let (options @ ReplyOptions { n, best_of, .. }, vocabulary) = (self.options, self.vocabulary.clone());
        for of_one_prompt in samples.chunks_mut(best_of).filter(|_| best_of > n) {
            of_one_prompt.sort_by(|a, b| b.mean_log_probability().total_cmp(&a.mean_log_probability()));
        }
        let kept = samples.into_iter().enumerate().filter(move |(at, _)| at % best_of < n).map(|(_, sample)| sample);
        let format = move |(index, sample)| choice(index, sample, &mut Sent::default(), options, &vocabulary);
        self.body(kept.enumerate().map(format), Some(usage))
    }

    pub fn chunk(&mut self, output: CompletionOutput, usage: Usage) -> Json {
        let (index, options) = (output.choice, self.options);
        let choice = choice(index, output, self.sent.entry(index).or_default(), options, &self.vocabulary);
        self.body([choice].into_iter(), options.usage_in_each_chunk.then_some(usage))
    }

    /// The stream's final chunk, if `include_usage` was set.
    pub fn usage_chunk(&self, usage: Usage) -> Option<Json> {
        self.options.usage_at_the_end.then(|| self.body(std::iter::empty(), Some(usage)))
    }

    fn body(&self, choices: impl Iterator<Item = Object> + Send + 'static, usage: Option<Usage>) -> Json {
        let usage = usage.map(|Usage { prompt_tokens, cached_tokens, completion_tokens }| {
            json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            })
        });
        let body = self.envelope.iter().fold(Object::default(), |body, (name, value)| body.with(name, value.clone()));
        body.with("choices", Json::array(choices)).with_some("usage", usage).into()
    }
}

fn choice(
    index: usize,
    output: CompletionOutput,
    sent: &mut Sent,
    options: ReplyOptions,
    vocabulary: &Arc<Vocabulary>,
) -> Object {
    let (choice, output) = (Object::default().with("index", index), Arc::new(output));
    let choice = if options.api == Api::Chat {
        choice
            .with(if options.stream { "delta" } else { "message" }, message(&output, sent, options))
            .with("logprobs", Json::or_null(options.logprobs.then(|| logprobs::of_chat(&output, vocabulary))))
    } else {
        let logprobs = options.logprobs.then(|| logprobs::of_text(&output, &mut sent.characters, vocabulary));
        let echo = output.echo().map_or("", |(_, echo)| &echo.text);
        choice.with("text", echo.to_owned() + &output.content()).with("logprobs", Json::or_null(logprobs))
    };
    let reason = |finish| match finish {
        FinishReason::Length => "length",
        _ if sent.calls > 0 => "tool_calls",
        _ => "stop",
    };
    let choice = choice.with("finish_reason", output.finish.map(reason));
    if !options.token_ids {
        return choice;
    }
    let prompt = output.prefill_output.as_ref().map(|prefill_output| prefill_output.prompt.clone());
    let prompt_ids = prompt.map(|prompt| Json::array((0..prompt.tokens.len()).map(move |at| prompt.tokens[at])));
    let ids = (0..output.tokens.len()).map(move |at| output.tokens[at].token.id);
    choice.with("token_ids", Json::array(ids)).with_some("prompt_token_ids", prompt_ids)
}

/// Builds a chat reply's `message`, or a stream chunk's `delta`.
fn message(output: &CompletionOutput, sent: &mut Sent, options: ReplyOptions) -> Object {
    // Each call's index, its name if the call starts in this output, and its arguments.
    let mut calls: Vec<(usize, Option<&str>, String)> = Vec::new();
    for delta in &output.deltas {
        match (delta, calls.last_mut()) {
            (Delta::Content(_), _) => {}
            (Delta::Call(name), _) => {
                calls.push((sent.calls, Some(name), String::new()));
                sent.calls += 1;
            }
            (Delta::Arguments(more), Some((.., arguments))) => *arguments += more,
            (Delta::Arguments(more), None) => calls.push((sent.calls - 1, None, more.clone())),
        }
    }
    calls.retain(|(number, ..)| options.parallel_calls || *number == 0);
    let call = |(number, name, arguments): &(usize, Option<&str>, String)| {
        let mut call = json!({"function": {"arguments": arguments}});
        if let Some(name) = name {
            call["id"] =
                std::iter::repeat_with(fastrand::alphanumeric).take(CALL_ID_LETTERS).collect::<String>().into();
            (call["type"], call["function"]["name"]) = (json!("function"), json!(name));
        }
        if options.stream {
            call["index"] = json!(number);
        }
        call
    };

    Object::default()
        .with_some("role", output.prefill_output.as_ref().map(|_| "assistant"))
        .with("content", Some(output.content()).filter(|content| !content.is_empty() || sent.calls == 0))
        .with_some("tool_calls", (!calls.is_empty()).then(|| Value::from_iter(calls.iter().map(call))))
}
