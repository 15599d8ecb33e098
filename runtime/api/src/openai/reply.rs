//! The JSON of OpenAI's replies and stream chunks.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::logprobs;
use super::request::{Api, Wants};
use crate::generation::{Piece, Usage};
use shardwright_engine::FinishReason;
use shardwright_text::{Part, Text};

/// Mistral's templates refuse any other length when a call is sent back.
const CALL_ID_LETTERS: usize = 9;

pub struct Reply {
    pub wants: Wants,
    text: Arc<Text>,
    /// The fields that every chunk repeats.
    envelope: Value,
    sent: HashMap<usize, Sent>,
}

/// How far one choice has got.
#[derive(Default)]
struct Sent {
    characters: usize,
    calls: usize,
}

impl Reply {
    pub fn new(wants: Wants, id: &str, model: &str, text: Arc<Text>) -> Self {
        let (prefix, object) = match (wants.api, wants.stream) {
            (Api::Text, _) => ("cmpl", "text_completion"),
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let (id, created) = (format!("{prefix}-{id}"), chrono::Utc::now().timestamp());
        let envelope = json!({"id": id, "object": object, "created": created, "model": model});
        Self { wants, text, envelope, sent: HashMap::new() }
    }

    pub fn whole(mut self, mut choices: Vec<Piece>, usage: Usage) -> Value {
        let Wants { n, best_of, .. } = self.wants;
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

    pub fn chunk(&mut self, piece: &Piece, usage: Usage) -> Value {
        let choice = self.choice(piece.choice, piece);
        self.body(vec![choice], self.wants.usage_in_each_chunk.then_some(usage))
    }

    /// What follows the last piece of a stream, if it was asked for.
    pub fn usage_chunk(&self, usage: Usage) -> Option<Value> {
        self.wants.usage_at_the_end.then(|| self.body(Vec::new(), Some(usage)))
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

    fn choice(&mut self, index: usize, piece: &Piece) -> Value {
        let (wants, vocabulary, sent) = (self.wants, &self.text.vocabulary, self.sent.entry(index).or_default());
        let (mut choice, prompt) = (json!({"index": index}), piece.start.as_ref().map(|start| &start.prompt));
        if wants.api == Api::Chat {
            choice[if wants.stream { "delta" } else { "message" }] = message(piece, sent, wants);
            choice["logprobs"] = wants.logprobs.then(|| logprobs::of_chat(piece, vocabulary)).into();
        } else {
            let echo = prompt.and_then(|prompt| prompt.echo.as_ref()).map_or("", |echo| &echo.text);
            choice["text"] = (echo.to_owned() + &piece.content()).into();
            choice["logprobs"] =
                wants.logprobs.then(|| logprobs::of_text(piece, &mut sent.characters, vocabulary)).into();
        }
        let reason = |finish| match finish {
            FinishReason::Length => "length",
            _ if sent.calls > 0 => "tool_calls",
            _ => "stop",
        };
        choice["finish_reason"] = piece.finish.map(reason).into();
        if wants.token_ids {
            choice["token_ids"] = piece.tokens.iter().map(|spoken| spoken.token.id).collect();
            if let Some(prompt) = prompt {
                choice["prompt_token_ids"] = json!(prompt.tokens);
            }
        }
        choice
    }
}

/// A whole message, or what a chunk adds to one.
fn message(piece: &Piece, sent: &mut Sent, wants: Wants) -> Value {
    // Each call's number, its name if it starts here, and its arguments.
    let mut calls: Vec<(usize, Option<&str>, String)> = Vec::new();
    for part in &piece.parts {
        match (part, calls.last_mut()) {
            (Part::Content(_), _) => {}
            (Part::Call(name), _) => {
                calls.push((sent.calls, Some(name), String::new()));
                sent.calls += 1;
            }
            (Part::Arguments(more), Some((.., arguments))) => *arguments += more,
            (Part::Arguments(more), None) => calls.push((sent.calls - 1, None, more.clone())),
        }
    }
    calls.retain(|(number, ..)| wants.parallel_calls || *number == 0);
    let call = |(number, name, arguments): &(usize, Option<&str>, String)| {
        let mut call = json!({"function": {"arguments": arguments}});
        if let Some(name) = name {
            call["id"] =
                std::iter::repeat_with(fastrand::alphanumeric).take(CALL_ID_LETTERS).collect::<String>().into();
            (call["type"], call["function"]["name"]) = (json!("function"), json!(name));
        }
        if wants.stream {
            call["index"] = json!(number);
        }
        call
    };

    let mut message = if piece.start.is_some() { json!({"role": "assistant"}) } else { json!({}) };
    message["content"] = Some(piece.content()).filter(|content| !content.is_empty() || sent.calls == 0).into();
    if !calls.is_empty() {
        message["tool_calls"] = calls.iter().map(call).collect();
    }
    message
}
