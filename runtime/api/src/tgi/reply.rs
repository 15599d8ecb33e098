//! The JSON of TGI's replies and stream chunks.

use std::sync::Arc;

use serde_json::{Value, json};
use shardwright_engine::FinishReason;
use shardwright_text::TextProcessor;

use super::request::ReplyOptions;
use crate::generation::{CompletionOutput, DecodedToken, Usage};

pub struct Reply {
    pub options: ReplyOptions,
    text: Arc<TextProcessor>,
    /// The text so far, because the last chunk of a stream repeats all of it.
    streamed: String,
}

impl Reply {
    pub fn new(options: ReplyOptions, text: Arc<TextProcessor>) -> Self {
        Self { streamed: options.text_prefix.clone(), options, text }
    }

    pub fn whole(&self, mut samples: Vec<CompletionOutput>) -> Value {
        samples.sort_by(|a, b| b.mean_log_probability().total_cmp(&a.mean_log_probability()));
        let mut described = samples.iter().map(|sample| {
            let mut body = json!({"generated_text": self.options.text_prefix.clone() + &sample.content()});
            if self.options.details {
                body["details"] = self.details(sample);
            }
            body
        });
        let mut best = described.next().unwrap_or_default();
        if self.options.details && samples.len() > 1 {
            let flatten = |mut other: Value| {
                other["details"]["generated_text"] = other["generated_text"].take();
                other["details"].take()
            };
            best["details"]["best_of_sequences"] = described.map(flatten).collect();
        }
        best
    }

    pub fn chunk(&mut self, output: &CompletionOutput, usage: Usage) -> Option<Value> {
        let decoded = output.tokens.first()?;
        self.streamed += &output.content();
        let details = output.finish.filter(|_| self.options.details).map(|finish| {
            json!({
                "finish_reason": reason(finish), "generated_tokens": usage.completion_tokens,
                "input_length": usage.prompt_tokens, "seed": self.options.seed,
            })
        });
        let mut chunk = json!({
            "index": usage.completion_tokens, "token": self.decoded(decoded),
            "generated_text": output.finish.map(|_| &self.streamed), "details": details,
        });
        if self.options.top_tokens {
            chunk["top_tokens"] = self.alternatives(decoded);
        }
        Some(chunk)
    }

    fn details(&self, sample: &CompletionOutput) -> Value {
        let prefill = sample.prefill_output.iter().filter(|_| self.options.prefill).flat_map(|prefill_output| {
            let logprobs = [None]
                .into_iter()
                .chain(prefill_output.prompt_logprobs.iter().map(|token| Some(token.log_probability)));
            let token_str = |id: &u32| self.text.vocabulary.token_str(*id);
            let entry = move |(id, logprob)| json!({"id": id, "text": token_str(id), "logprob": logprob});
            prefill_output.prompt.tokens.iter().zip(logprobs).map(entry)
        });
        let mut details = json!({
            "finish_reason": sample.finish.map(reason),
            "generated_tokens": sample.tokens.len(),
            "seed": self.options.seed.map(|seed| seed.wrapping_add(sample.choice as u64)),
            "prefill": Vec::from_iter(prefill),
            "tokens": Vec::from_iter(sample.tokens.iter().map(|decoded| self.decoded(decoded))),
        });
        if self.options.top_tokens {
            details["top_tokens"] = sample.tokens.iter().map(|decoded| self.alternatives(decoded)).collect();
        }
        details
    }

    fn decoded(&self, DecodedToken { token, text }: &DecodedToken) -> Value {
        self.token(token.id, text, token.log_probability)
    }

    fn alternatives(&self, decoded: &DecodedToken) -> Value {
        let describe = |&(id, logprob)| self.token(id, &self.text.vocabulary.token_str(id), logprob);
        decoded.token.alternatives.iter().map(describe).collect()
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
