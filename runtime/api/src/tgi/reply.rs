//! The JSON of TGI's replies and stream chunks.

use std::sync::Arc;

use serde_json::{Value, json};

use super::request::Wants;
use crate::generation::{Piece, Spoken, Usage};
use shardwright_engine::FinishReason;
use shardwright_text::Text;

pub struct Reply {
    pub wants: Wants,
    text: Arc<Text>,
    /// The last chunk of a stream repeats all of the text.
    streamed: String,
}

impl Reply {
    pub fn new(wants: Wants, text: Arc<Text>) -> Self {
        Self { streamed: wants.lead.clone(), wants, text }
    }

    pub fn whole(&self, mut samples: Vec<Piece>) -> Value {
        samples.sort_by(|a, b| b.mean_log_probability().total_cmp(&a.mean_log_probability()));
        let mut described = samples.iter().map(|sample| {
            let mut body = json!({"generated_text": self.wants.lead.clone() + &sample.content()});
            if self.wants.details {
                body["details"] = self.details(sample);
            }
            body
        });
        let mut best = described.next().unwrap_or_default();
        if self.wants.details && samples.len() > 1 {
            let flatten = |mut other: Value| {
                other["details"]["generated_text"] = other["generated_text"].take();
                other["details"].take()
            };
            best["details"]["best_of_sequences"] = described.map(flatten).collect();
        }
        best
    }

    pub fn chunk(&mut self, piece: &Piece, usage: Usage) -> Option<Value> {
        let spoken = piece.tokens.first()?;
        self.streamed += &piece.content();
        let details = piece.finish.filter(|_| self.wants.details).map(|finish| {
            json!({
                "finish_reason": reason(finish), "generated_tokens": usage.completion_tokens,
                "input_length": usage.prompt_tokens, "seed": self.wants.seed,
            })
        });
        let mut chunk = json!({
            "index": usage.completion_tokens, "token": self.spoken(spoken),
            "generated_text": piece.finish.map(|_| &self.streamed), "details": details,
        });
        if self.wants.top_tokens {
            chunk["top_tokens"] = self.alternatives(spoken);
        }
        Some(chunk)
    }

    fn details(&self, sample: &Piece) -> Value {
        let prefill = sample.start.iter().filter(|_| self.wants.prefill).flat_map(|start| {
            let logprobs = [None].into_iter().chain(start.scores.iter().map(|token| Some(token.log_probability)));
            let spelling = |id: &u32| self.text.vocabulary.spelling(*id);
            let entry = move |(id, logprob)| json!({"id": id, "text": spelling(id), "logprob": logprob});
            start.prompt.tokens.iter().zip(logprobs).map(entry)
        });
        let mut details = json!({
            "finish_reason": sample.finish.map(reason),
            "generated_tokens": sample.tokens.len(),
            "seed": self.wants.seed.map(|seed| seed.wrapping_add(sample.choice as u64)),
            "prefill": Vec::from_iter(prefill),
            "tokens": Vec::from_iter(sample.tokens.iter().map(|spoken| self.spoken(spoken))),
        });
        if self.wants.top_tokens {
            details["top_tokens"] = sample.tokens.iter().map(|spoken| self.alternatives(spoken)).collect();
        }
        details
    }

    fn spoken(&self, Spoken { token, text }: &Spoken) -> Value {
        self.token(token.id, text, token.log_probability)
    }

    fn alternatives(&self, spoken: &Spoken) -> Value {
        let describe = |&(id, logprob)| self.token(id, &self.text.vocabulary.spelling(id), logprob);
        spoken.token.alternatives.iter().map(describe).collect()
    }

    fn token(&self, id: u32, text: &str, logprob: f32) -> Value {
        let special = self.text.vocabulary.special(id);
        json!({"id": id, "text": special.unwrap_or(text), "logprob": logprob, "special": special.is_some()})
    }
}

fn reason(finish: FinishReason) -> &'static str {
    match finish {
        FinishReason::EndToken | FinishReason::GrammarComplete => "eos_token",
        FinishReason::StopString => "stop_sequence",
        FinishReason::Length => "length",
    }
}
