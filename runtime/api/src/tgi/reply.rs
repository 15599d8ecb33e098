//! TGI's replies and stream chunks.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use shardwright_engine::FinishReason;
use shardwright_text::Vocabulary;

use super::request::ReplyOptions;
use crate::choice::{CompletionOutput, DecodedToken};
use crate::generation::Usage;
use crate::json_writer::{Array, Text};

#[derive(Serialize, JsonSchema)]
pub struct Generated {
    generated_text: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, JsonSchema)]
struct Details {
    #[serde(flatten)]
    best: SequenceDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Array<OtherSequence>>,
}

#[derive(Serialize, JsonSchema)]
struct OtherSequence {
    generated_text: Text,
    #[serde(flatten)]
    details: SequenceDetails,
}

#[derive(Serialize, JsonSchema)]
struct SequenceDetails {
    finish_reason: Option<TgiFinishReason>,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: Array<PrefillToken>,
    tokens: Array<TgiToken>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Array<Vec<TgiToken>>>,
}

/// The last chunk has `generated_text`, and `details` if they were asked for.
#[derive(Serialize, JsonSchema)]
pub struct GeneratedChunk {
    index: usize,
    token: TgiToken,
    generated_text: Option<Text>,
    details: Option<StreamDetails>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<TgiToken>>,
}

#[derive(Serialize, JsonSchema)]
struct StreamDetails {
    finish_reason: TgiFinishReason,
    generated_tokens: usize,
    input_length: usize,
    seed: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
struct TgiToken {
    id: u32,
    text: String,
    logprob: f64,
    special: bool,
}

#[derive(Serialize, JsonSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TgiFinishReason {
    EosToken,
    StopSequence,
    Length,
}

pub struct Reply {
    pub options: ReplyOptions,
    vocabulary: Arc<Vocabulary>,
}

impl Reply {
    pub fn new(options: ReplyOptions, vocabulary: Arc<Vocabulary>) -> Arc<Self> {
        Arc::new(Self { options, vocabulary })
    }

    pub fn whole(self: Arc<Self>, mut samples: Vec<CompletionOutput>) -> Generated {
        samples.sort_by(|a, b| b.mean_log_probability.total_cmp(&a.mean_log_probability));
        let mut samples = samples.into_iter().map(Arc::new);
        let best = samples.next().unwrap_or_default();
        let generated_text = self.generated_text(&best.content());
        let details = self.options.details.then(|| {
            let (best, has_others) = (self.details(&best), samples.len() > 0);
            let others = samples.map(move |other| OtherSequence {
                generated_text: self.generated_text(&other.content()),
                details: self.details(&other),
            });
            Details { best, best_of_sequences: has_others.then(|| Array::new(others)) }
        });
        Generated { generated_text, details }
    }

    /// `text` collects the output, because the last chunk of a stream repeats all of it.
    pub fn chunk(&self, output: &CompletionOutput, text: &mut String, usage: Usage) -> Option<GeneratedChunk> {
        let decoded = output.tokens.first()?;
        *text += &output.content();
        let details = output.finish.filter(|_| self.options.details).map(|finish| StreamDetails {
            finish_reason: finish.into(),
            generated_tokens: usage.completion_tokens,
            input_length: usage.prompt_tokens,
            seed: self.options.seed,
        });
        Some(GeneratedChunk {
            index: usage.completion_tokens,
            token: self.decoded(decoded),
            generated_text: output.finish.map(|_| self.generated_text(text)),
            details,
            top_tokens: self.options.top_tokens.then(|| self.alternatives(decoded)),
        })
    }

    fn generated_text(&self, output: &str) -> Text {
        [&self.options.text_prefix, output].concat().into()
    }

    fn details(self: &Arc<Self>, sample: &Arc<CompletionOutput>) -> SequenceDetails {
        let prefill_output = sample.prefill_output.as_ref().filter(|_| self.options.prefill);
        let prompt = (0..prefill_output.map_or(0, |own| own.prompt.tokens.len())).filter_map({
            let (reply, sample) = (self.clone(), sample.clone());
            move |at| {
                let (id, scored) = sample.prefill_output.as_ref()?.token(at);
                let logprob = scored.map(|token| token.log_probability.into());
                Some(PrefillToken { id, text: reply.vocabulary.token_str(id), logprob })
            }
        });
        SequenceDetails {
            finish_reason: sample.finish.map(Into::into),
            generated_tokens: sample.tokens.len(),
            seed: self.options.seed.map(|seed| seed.wrapping_add(sample.choice as u64)),
            prefill: Array::new(prompt),
            tokens: self.for_each_token(sample, Self::decoded),
            top_tokens: self.options.top_tokens.then(|| self.for_each_token(sample, Self::alternatives)),
        }
    }

    fn for_each_token<T: Serialize + 'static>(
        self: &Arc<Self>,
        sample: &Arc<CompletionOutput>,
        entry: fn(&Self, &DecodedToken) -> T,
    ) -> Array<T> {
        let (reply, sample) = (self.clone(), sample.clone());
        Array::new((0..sample.tokens.len()).map(move |at| entry(&reply, &sample.tokens[at])))
    }

    fn decoded(&self, DecodedToken { token, text }: &DecodedToken) -> TgiToken {
        self.token(token.id, text, token.log_probability)
    }

    fn alternatives(&self, decoded: &DecodedToken) -> Vec<TgiToken> {
        let describe = |&(id, logprob)| self.token(id, &self.vocabulary.token_str(id), logprob);
        decoded.token.alternatives.iter().map(describe).collect()
    }

    fn token(&self, id: u32, text: &str, logprob: f32) -> TgiToken {
        let special = self.vocabulary.special(id);
        TgiToken { id, text: special.unwrap_or(text).into(), logprob: logprob.into(), special: special.is_some() }
    }
}

impl From<FinishReason> for TgiFinishReason {
    fn from(finish: FinishReason) -> Self {
        match finish {
            FinishReason::EndToken | FinishReason::GrammarComplete => Self::EosToken,
            FinishReason::StopString => Self::StopSequence,
            FinishReason::Length => Self::Length,
        }
    }
}
