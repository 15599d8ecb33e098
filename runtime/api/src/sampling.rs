//! The sampling parameters that all of OpenAI's and Anthropic's routes take: OpenAI's own, and vLLM's.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use shardwright_engine::{Penalties, Sampling, SamplingParams, TokenBitmask, bitmask_of};
use shardwright_text::{StopFilter, bad_word_tokens};

use crate::body::{Count, Ignored, List, StringOr, number};
use crate::decoding::Decoding;
use crate::error::ApiError;
use crate::generation_config::{BeamFields, EncoderDecoderFields, GenerationConfig, LengthFields};
use crate::limits;
use crate::request::{ModelInfo, SamplingOptions};
use crate::token_ids::check_vocabulary;

number!(Temperature, 0.0..=2.0);
number!(Probability, 0.0..=1.0);
number!(Penalty, -2.0..=2.0);
number!(RepetitionPenalty, 0.01..=100.0);
number!(Bias, -100.0..=100.0);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct SamplingFields {
    pub temperature: Option<Temperature>,
    pub top_p: Option<Probability>,
    /// Up to 1024. 0, -1 and the size of the vocabulary set no limit.
    top_k: Option<i64>,
    min_p: Option<Probability>,
    seed: Option<i128>,
    presence_penalty: Option<Penalty>,
    frequency_penalty: Option<Penalty>,
    repetition_penalty: Option<RepetitionPenalty>,
    /// By token id.
    logit_bias: Option<BTreeMap<String, Bias>>,
    no_repeat_ngram_size: Option<Count<0, { limits::NGRAM_TOKENS }>>,
    /// Words that the output may not have, with or without a space before them.
    bad_words: Option<List<String, { limits::BAD_WORDS }>>,
    /// The output has only these tokens.
    allowed_token_ids: Option<Vec<u32>>,
    pub stop: Option<Stops>,
    stop_token_ids: Option<List<u32, { limits::STOP_TOKENS }>>,
    include_stop_str_in_output: Option<bool>,
    ignore_eos: Option<bool>,
    min_tokens: Option<Count<0>>,
    /// True by default.
    skip_special_tokens: Option<bool>,
    /// A request with a lower number runs first. 0 by default.
    priority: Option<i64>,
    /// Requests share cached prefixes only if their salts are equal.
    cache_salt: Option<String>,
    /// Has no effect, as in vLLM with a tokenizer.json.
    #[serde(rename = "spaces_between_special_tokens")]
    _spaces: Ignored,
}

impl SamplingFields {
    /// For a route that has no other parameters for decoding.
    pub fn check(self, model: &ModelInfo) -> Result<SamplingOptions, ApiError> {
        let decoding = self.decoding(BeamFields::default(), EncoderDecoderFields::default(), false, model)?;
        self.check_with(decoding, model)
    }

    /// `compares_samples` is whether the request asks for the best of several.
    pub fn decoding(
        &self,
        beams: BeamFields,
        fields: EncoderDecoderFields,
        compares_samples: bool,
        model: &ModelInfo,
    ) -> Result<Decoding, ApiError> {
        let has_filter = self.top_p.is_some_and(|own| own.0 < 1.0)
            || self.top_k.is_some_and(|count| count > 0)
            || self.min_p.is_some_and(|own| own.0 > 0.0);
        let implies_sampling =
            self.temperature.map(|own| own.0 > 0.0).or((has_filter || compares_samples).then_some(true));
        let lengths = LengthFields { no_repeat_ngram_size: self.no_repeat_ngram_size, min_new_tokens: self.min_tokens };
        Decoding::new(GenerationConfig(beams, fields, lengths), implies_sampling, model)
    }

    pub fn check_with(self, decoding: Decoding, model: &ModelInfo) -> Result<SamplingOptions, ApiError> {
        let (vocabulary, defaults) = (model.text.vocabulary.size, decoding.sampling_defaults(model));
        let stop_tokens = self.stop_token_ids.unwrap_or_default().0;
        check_vocabulary("stop_token_ids", stop_tokens.iter().copied(), vocabulary)?;
        let own_ends = (self.ignore_eos != Some(true)).then_some(&model.text.end_tokens);
        let cache_salt = self.cache_salt.unwrap_or_default();
        if cache_salt.len() > limits::CACHE_SALT_BYTES {
            return Err(ApiError::invalid("cache_salt", format!("may have up to {} bytes", limits::CACHE_SALT_BYTES)));
        }
        let params = SamplingParams {
            sampling: Sampling {
                temperature: self.temperature.map(|own| own.0).or(defaults.get("temperature")).unwrap_or(1.0),
                top_p: self.top_p.map(|own| own.0).or(defaults.get("top_p")).unwrap_or(1.0),
                top_k: top_k("top_k", self.top_k.or(defaults.get("top_k").map(|count| count as i64)), vocabulary)?,
                min_p: self.min_p.map(|own| own.0).or(defaults.get("min_p")).unwrap_or(0.0),
                ..Sampling::default()
            },
            penalties: Penalties {
                repetition: self
                    .repetition_penalty
                    .map(|own| own.0)
                    .or(defaults.get("repetition_penalty"))
                    .unwrap_or(1.0),
                presence: self.presence_penalty.map(|own| own.0).or(defaults.get("presence_penalty")).unwrap_or(0.0),
                frequency: self.frequency_penalty.map(|own| own.0).or(defaults.get("frequency_penalty")).unwrap_or(0.0),
                bias: bias(self.logit_bias.unwrap_or_default(), vocabulary)?,
            },
            no_repeat_ngram_size: self.no_repeat_ngram_size.map_or(0, |size| size.0),
            bad_words: bad_words(&self.bad_words.unwrap_or_default().0, model)?,
            allowed_tokens: self.allowed_token_ids.map(|tokens| bitmask(&tokens, vocabulary)).transpose()?,
            end_tokens: own_ends.into_iter().flatten().chain(&stop_tokens).copied().collect(),
            min_tokens: self.min_tokens.map_or(0, |count| count.0),
            priority: self.priority.unwrap_or(0),
            cache_salt,
            ..SamplingParams::default()
        };
        let includes_stop = self.include_stop_str_in_output.unwrap_or(false);
        let mut options = SamplingOptions {
            asked_min_tokens: params.min_tokens,
            params,
            seed: seed(self.seed),
            stops: StopFilter::new(self.stop.unwrap_or_default().0, includes_stop),
            stop_tokens,
            includes_stop_token: includes_stop,
            skip_special_tokens: self.skip_special_tokens.unwrap_or(true),
            encoder_decoder: None,
        };
        decoding.apply(&mut options, model).map(|()| options)
    }
}

/// One stop string or several, of up to 1024 bytes each.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(try_from = "StringOr<Vec<String>>")]
#[schemars(inline, extend("maxItems" = limits::STOPS))]
pub struct Stops(pub Vec<String>);

impl TryFrom<StringOr<Vec<String>>> for Stops {
    type Error = String;

    fn try_from(stops: StringOr<Vec<String>>) -> Result<Self, String> {
        let (stops, most, bytes) = (stops.into_list(|one| one), limits::STOPS, limits::STOP_BYTES);
        if stops.len() > most || stops.iter().any(|stop| stop.len() > bytes) {
            return Err(format!("must be a string, or up to {most} strings, of up to {bytes} bytes"));
        }
        Ok(Self(stops))
    }
}

pub fn seed(given: Option<i128>) -> u64 {
    given.map_or_else(|| fastrand::u64(..), |seed| seed as u64)
}

/// Returns 0 for no limit, which clients write as 0, -1, or the vocabulary's size or more.
pub fn top_k(param: &str, given: Option<i64>, vocabulary: usize) -> Result<usize, ApiError> {
    match given.unwrap_or(0) {
        off if off == -1 || off >= vocabulary as i64 => Ok(0),
        count if (0..=limits::TOP_K as i64).contains(&count) => Ok(count as usize),
        _ => Err(ApiError::invalid(param, format!("must be from 1 to {}, or 0 or -1 for no limit", limits::TOP_K))),
    }
}

fn bias(biases: BTreeMap<String, Bias>, vocabulary: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    let by_id: Option<Vec<_>> = biases.iter().map(|(token, bias)| Some((token.parse().ok()?, bias.0))).collect();
    let refuse = || ApiError::invalid("logit_bias", format!("must map up to {} token ids to numbers", limits::BIASES));
    let biases = by_id.filter(|all| all.len() <= limits::BIASES).ok_or_else(refuse)?;
    check_vocabulary("logit_bias", biases.iter().map(|(token, _)| *token), vocabulary).map(|()| biases)
}

fn bad_words(words: &[String], model: &ModelInfo) -> Result<Vec<Vec<u32>>, ApiError> {
    if let Some(at) = words.iter().position(|word| !(1..=limits::BAD_WORD_BYTES).contains(&word.len())) {
        let problem = format!("must have 1 to {} bytes", limits::BAD_WORD_BYTES);
        return Err(ApiError::invalid(&format!("bad_words[{at}]"), problem));
    }
    bad_word_tokens(&model.text.vocabulary, words).map_err(|error| ApiError::invalid("bad_words", error))
}

fn bitmask(tokens: &[u32], vocabulary: usize) -> Result<TokenBitmask, ApiError> {
    if tokens.is_empty() {
        return Err(ApiError::invalid("allowed_token_ids", "must not be empty"));
    }
    check_vocabulary("allowed_token_ids", tokens.iter().copied(), vocabulary)?;
    Ok(bitmask_of(tokens, vocabulary).into())
}
