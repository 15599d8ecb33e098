//! The JSON of OpenAI's replies and stream chunks.

use std::sync::Arc;

use serde_json::{Value, json};

use super::generation::{Piece, Token};
use super::request::{Api, Wants};
use crate::text::Text;

pub struct Reply {
    api: Api,
    wants: Wants,
    text: Arc<Text>,
    /// The fields that every chunk repeats.
    envelope: Value,
    prompt: Vec<u32>,
    sent_tokens: usize,
}

impl Reply {
    pub fn new(api: Api, wants: Wants, model: &str, prompt: Vec<u32>, text: Arc<Text>) -> Self {
        let (prefix, object) = match (api, wants.stream) {
            (Api::Text, _) => ("cmpl", "text_completion"),
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let id = format!("{prefix}-{:032x}", fastrand::u128(..));
        let envelope = json!({"id": id, "object": object, "created": chrono::Utc::now().timestamp(), "model": model});
        Self { api, wants, text, envelope, prompt, sent_tokens: 0 }
    }

    pub fn whole(mut self, piece: &Piece) -> Value {
        let mut body = self.chunk(piece);
        body["usage"] = self.usage();
        body
    }

    pub fn chunk(&mut self, piece: &Piece) -> Value {
        let is_first = self.sent_tokens == 0;
        self.sent_tokens += piece.tokens.len();
        let mut choice = json!({"index": 0});
        match (self.api, self.wants.stream) {
            (Api::Text, _) => choice["text"] = json!(piece.text),
            (Api::Chat, false) => choice["message"] = json!({"role": "assistant", "content": piece.text}),
            (Api::Chat, true) if is_first => choice["delta"] = json!({"role": "assistant", "content": piece.text}),
            (Api::Chat, true) => choice["delta"] = json!({"content": piece.text}),
        }
        choice["logprobs"] = if self.wants.logprobs { self.logprobs(&piece.tokens) } else { Value::Null };
        choice["finish_reason"] = json!(piece.finish);
        if self.wants.token_ids {
            choice["token_ids"] = piece.tokens.iter().map(|token| token.id).collect();
            if is_first {
                choice["prompt_token_ids"] = json!(self.prompt);
            }
        }
        self.with_choices(vec![choice])
    }

    /// What follows the last piece of a stream, if it was asked for.
    pub fn usage_chunk(&self) -> Option<Value> {
        self.wants.usage_in_stream.then(|| {
            let mut body = self.with_choices(Vec::new());
            body["usage"] = self.usage();
            body
        })
    }

    fn with_choices(&self, choices: Vec<Value>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] = choices.into();
        body
    }

    fn usage(&self) -> Value {
        let (prompt, completion) = (self.prompt.len(), self.sent_tokens);
        json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
    }

    fn logprobs(&self, tokens: &[Token]) -> Value {
        let (spellings, logprobs): (Vec<String>, Vec<f32>) =
            tokens.iter().map(|token| (self.text.spelling(token.id), token.log_probability)).unzip();
        if self.api == Api::Text {
            return json!({"tokens": spellings, "token_logprobs": logprobs, "top_logprobs": null});
        }
        let entry = |(token, logprob): (&String, f32)| {
            // A part of a character has no spelling from which its bytes could be told.
            let bytes = Some(token.as_bytes()).filter(|_| !token.contains('\u{fffd}'));
            json!({"token": token, "logprob": logprob, "bytes": bytes, "top_logprobs": []})
        };
        json!({"content": spellings.iter().zip(logprobs).map(entry).collect::<Vec<_>>()})
    }
}
