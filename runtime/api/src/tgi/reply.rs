//! The JSON of TGI's replies and stream chunks.

use std::sync::Arc;

use serde_json::{Value, json};
use shardwright_engine::FinishReason;
use shardwright_text::Vocabulary;

use super::request::ReplyOptions;
use crate::generation::{CompletionOutput, DecodedToken, Usage};
use crate::json_writer::{Json, Object};

pub struct Reply {
    pub options: ReplyOptions,
    vocabulary: Arc<Vocabulary>,
}

impl Reply {
    pub fn new(options: ReplyOptions, vocabulary: Arc<Vocabulary>) -> Arc<Self> {
        Arc::new(Self { options, vocabulary })
    }

    pub fn whole(self: Arc<Self>, mut samples: Vec<CompletionOutput>) -> Object {
        samples.sort_by(|a, b| b.mean_log_probability().total_cmp(&a.mean_log_probability()));
        let mut samples = samples.into_iter().map(Arc::new);
        let best = samples.next().unwrap_or_default();
        let body = Object::default().with("generated_text", self.generated_text(&best.content()));
        if !self.options.details {
            return body;
        }
        let (details, has_others) = (self.details(&best), samples.len() > 0);
        let others = samples
            .map(move |other| self.details(&other).with("generated_text", self.generated_text(&other.content())));
        body.with("details", details.with_some("best_of_sequences", has_others.then(|| Json::array(others))))
    }

    /// `text` collects the output, because the last chunk of a stream repeats all of it.
    pub fn chunk(&self, output: &CompletionOutput, text: &mut String, usage: Usage) -> Option<Json> {
        let decoded = output.tokens.first()?;
        *text += &output.content();
        let details = output.finish.filter(|_| self.options.details).map(|finish| {
            json!({
                "finish_reason": reason(finish), "generated_tokens": usage.completion_tokens,
                "input_length": usage.prompt_tokens, "seed": self.options.seed,
            })
        });
        let chunk = Object::default()
            .with("index", usage.completion_tokens)
            .with("token", self.decoded(decoded))
            .with("generated_text", output.finish.map(|_| self.generated_text(text)))
            .with("details", details)
            .with_some("top_tokens", self.options.top_tokens.then(|| self.alternatives(decoded)));
        Some(chunk.into())
    }

    fn generated_text(&self, output: &str) -> String {
        [&self.options.text_prefix, output].concat()
    }

    fn details(self: &Arc<Self>, sample: &Arc<CompletionOutput>) -> Object {
        let list = |length: usize, entry: fn(&Self, &CompletionOutput, usize) -> Value| {
            let (reply, sample) = (self.clone(), sample.clone());
            Json::array((0..length).map(move |at| entry(&reply, &sample, at)))
        };
        let prefill_output = sample.prefill_output.as_ref().filter(|_| self.options.prefill);
        let (prefill, generated) = (prefill_output.map_or(0, |own| own.prompt.tokens.len()), sample.tokens.len());
        let top_tokens = || list(generated, |reply, sample, at| reply.alternatives(&sample.tokens[at]));
        Object::default()
            .with("finish_reason", sample.finish.map(reason))
            .with("generated_tokens", generated)
            .with("seed", self.options.seed.map(|seed| seed.wrapping_add(sample.choice as u64)))
            .with("prefill", list(prefill, Self::prompt_token))
            .with("tokens", list(generated, |reply, sample, at| reply.decoded(&sample.tokens[at])))
            .with_some("top_tokens", self.options.top_tokens.then(top_tokens))
    }

    fn prompt_token(&self, sample: &CompletionOutput, at: usize) -> Value {
        let Some(prefill_output) = &sample.prefill_output else { return Value::Null };
        let (id, scored) = prefill_output.token(at);
        json!({"id": id, "text": self.vocabulary.token_str(id), "logprob": scored.map(|token| token.log_probability)})
    }

    fn decoded(&self, DecodedToken { token, text }: &DecodedToken) -> Value {
        self.token(token.id, text, token.log_probability)
    }

    fn alternatives(&self, decoded: &DecodedToken) -> Value {
        let describe = |&(id, logprob)| self.token(id, &self.vocabulary.token_str(id), logprob);
        decoded.token.alternatives.iter().map(describe).collect()
    }

    fn token(&self, id: u32, text: &str, logprob: f32) -> Value {
        let special = self.vocabulary.special(id);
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
