//! The JSON of OpenAI's replies and stream chunks.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use shardwright_engine::FinishReason;
use shardwright_text::{Delta, TextProcessor};

use super::logprobs;
use super::request::{Api, ReplyOptions};
use crate::generation::{CompletionOutput, Usage};

/// Mistral's templates reject an id of any other length when the client sends the call back.
const CALL_ID_LETTERS: usize = 9;

pub struct Reply {
    pub options: ReplyOptions,
    text: Arc<TextProcessor>,
    /// The fields that every chunk repeats.
    envelope: Value,
    sent: HashMap<usize, Sent>,
}

/// How much of one choice has been sent.
#[derive(Default)]
struct Sent {
    characters: usize,
    calls: usize,
}

impl Reply {
    pub fn new(options: ReplyOptions, id: &str, model: &str, text: Arc<TextProcessor>) -> Self {
        let (prefix, object) = match (options.api, options.stream) {
            (Api::Text, _) => ("cmpl", "text_completion"),
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let (id, created) = (format!("{prefix}-{id}"), chrono::Utc::now().timestamp());
        let envelope = json!({"id": id, "object": object, "created": created, "model": model});
        Self { options, text, envelope, sent: HashMap::new() }
    }

    pub fn whole(mut self, mut choices: Vec<CompletionOutput>, usage: Usage) -> Value {
        let ReplyOptions { n, best_of, .. } = self.options;
        let mut kept = Vec::new();
        for samples in choices.chunks_mut(best_of) {
            if best_of > n {
                samples.sort_by(|a, b| b.mean_log_probability().total_cmp(&a.mean_log_probability()));
            }
            for sample in &samples[..n] {
                kept.push(self.choice(kept.len(), sample));
            }
        }
        self.body(kept, Some(usage))
    }

    pub fn chunk(&mut self, output: &CompletionOutput, usage: Usage) -> Value {
        let choice = self.choice(output.choice, output);
        self.body(vec![choice], self.options.usage_in_each_chunk.then_some(usage))
    }

    /// The stream's final chunk, if `include_usage` was set.
    pub fn usage_chunk(&self, usage: Usage) -> Option<Value> {
        self.options.usage_at_the_end.then(|| self.body(Vec::new(), Some(usage)))
    }

    fn body(&self, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] = choices.into();
        if let Some(Usage { prompt_tokens, cached_tokens, completion_tokens }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            });
        }
        body
    }

    fn choice(&mut self, index: usize, output: &CompletionOutput) -> Value {
        let (options, vocabulary, sent) = (self.options, &self.text.vocabulary, self.sent.entry(index).or_default());
        let (mut choice, prompt) =
            (json!({"index": index}), output.prefill_output.as_ref().map(|prefill_output| &prefill_output.prompt));
        if options.api == Api::Chat {
            choice[if options.stream { "delta" } else { "message" }] = message(output, sent, options);
            choice["logprobs"] = options.logprobs.then(|| logprobs::of_chat(output, vocabulary)).into();
        } else {
            let echo = prompt.and_then(|prompt| prompt.echo.as_ref()).map_or("", |echo| &echo.text);
            choice["text"] = (echo.to_owned() + &output.content()).into();
            choice["logprobs"] =
                options.logprobs.then(|| logprobs::of_text(output, &mut sent.characters, vocabulary)).into();
        }
        let reason = |finish| match finish {
            FinishReason::Length => "length",
            _ if sent.calls > 0 => "tool_calls",
            _ => "stop",
        };
        choice["finish_reason"] = output.finish.map(reason).into();
        if options.token_ids {
            choice["token_ids"] = output.tokens.iter().map(|decoded| decoded.token.id).collect();
            if let Some(prompt) = prompt {
                choice["prompt_token_ids"] = json!(prompt.tokens);
            }
        }
        choice
    }
}

/// Builds a chat reply's `message`, or a stream chunk's `delta`.
fn message(output: &CompletionOutput, sent: &mut Sent, options: ReplyOptions) -> Value {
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

    let mut message = if output.prefill_output.is_some() { json!({"role": "assistant"}) } else { json!({}) };
    message["content"] = Some(output.content()).filter(|content| !content.is_empty() || sent.calls == 0).into();
    if !calls.is_empty() {
        message["tool_calls"] = calls.iter().map(call).collect();
    }
    message
}
