//! The fields of transformers' generation config that a checkpoint and a request may both set. Each has its limits
//! here, once.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardwright_engine::EarlyStopping;
use shardwright_text::TextProcessor;

use crate::body::{Count, List, number};
use crate::error::ApiError;
use crate::limits;
use crate::token_ids::check_vocabulary;

number!(LengthPenalty, -5.0..=5.0);

#[derive(Default, Deserialize)]
pub struct GenerationConfig(pub BeamFields, pub EncoderDecoderFields, pub LengthFields);

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct BeamFields {
    /// Asks for a beam search, as in transformers.
    pub num_beams: Option<Count<1, { limits::BEAMS }>>,
    pub length_penalty: Option<LengthPenalty>,
    #[schemars(with = "Option<Value>", extend("enum" = [true, false, "never", null]))]
    pub early_stopping: Option<Stopping>,
    /// vLLM's `use_beam_search`, which is a search even with one beam.
    #[serde(skip)]
    pub is_search: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Stopping(pub EarlyStopping);

impl TryFrom<Value> for Stopping {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Bool(false) => Ok(Self(EarlyStopping::IfUnlikelyToImprove)),
            Value::Bool(true) => Ok(Self(EarlyStopping::AtOnce)),
            never if never == "never" => Ok(Self(EarlyStopping::IfUnableToImprove)),
            _ => Err(r#"must be true, false or "never""#),
        }
    }
}

/// Only an encoder-decoder model takes these.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct EncoderDecoderFields {
    /// For an encoder-decoder model, as in transformers. A sampling parameter implies it.
    pub do_sample: Option<bool>,
    /// For a multilingual encoder-decoder model: the prompt's language, by the tokenizer's code.
    pub src_lang: Option<String>,
    /// For a multilingual encoder-decoder model: the output's language, by the tokenizer's code.
    pub tgt_lang: Option<String>,
    /// For an encoder-decoder model, as in transformers.
    pub decoder_start_token_id: Option<u32>,
    /// For an encoder-decoder model: the first token of the output, or -1 to force none.
    pub forced_bos_token_id: Option<ForcedToken>,
    /// For an encoder-decoder model: the last token of an output that reaches its limit, or -1 to force none.
    pub forced_eos_token_id: Option<ForcedToken>,
    /// For an encoder-decoder model: the output repeats no run of so many of the prompt's tokens.
    pub encoder_no_repeat_ngram_size: Option<Count<0, { limits::NGRAM_TOKENS }>>,
    /// For an encoder-decoder model: runs of tokens that the output may not have.
    pub bad_words_ids: Option<List<List<u32, { limits::NGRAM_TOKENS }>, { limits::BAD_WORDS }>>,
    /// For an encoder-decoder model, as in transformers.
    pub renormalize_logits: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
#[schemars(inline, extend("minimum" = -1))]
pub struct ForcedToken(pub Option<u32>);

impl TryFrom<i64> for ForcedToken {
    type Error = &'static str;

    fn try_from(id: i64) -> Result<Self, Self::Error> {
        (id != -1).then(|| u32::try_from(id).or(Err("must be a token id, or -1 for none"))).transpose().map(Self)
    }
}

/// OpenAI's routes have these among their sampling parameters, for any model.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct LengthFields {
    pub no_repeat_ngram_size: Option<Count<0, { limits::NGRAM_TOKENS }>>,
    /// `min_tokens` is the same.
    #[serde(alias = "min_tokens")]
    pub min_new_tokens: Option<Count<0>>,
}

impl GenerationConfig {
    /// The name of a field that is set.
    pub fn first_given(&self) -> Option<&'static str> {
        let Self(beams, fields, lengths) = self;
        let others = [
            ("num_beams", beams.num_beams.is_some()),
            ("length_penalty", beams.length_penalty.is_some()),
            ("early_stopping", beams.early_stopping.is_some()),
            ("no_repeat_ngram_size", lengths.no_repeat_ngram_size.is_some()),
            ("min_new_tokens", lengths.min_new_tokens.is_some()),
        ];
        first_true(others).or(fields.first_given())
    }
}

impl EncoderDecoderFields {
    /// The name of a field that is set.
    pub fn first_given(&self) -> Option<&'static str> {
        first_true([
            ("do_sample", self.do_sample.is_some()),
            ("src_lang", self.src_lang.is_some()),
            ("tgt_lang", self.tgt_lang.is_some()),
            ("decoder_start_token_id", self.decoder_start_token_id.is_some()),
            ("forced_bos_token_id", self.forced_bos_token_id.is_some()),
            ("forced_eos_token_id", self.forced_eos_token_id.is_some()),
            ("encoder_no_repeat_ngram_size", self.encoder_no_repeat_ngram_size.is_some()),
            ("bad_words_ids", self.bad_words_ids.is_some()),
            ("renormalize_logits", self.renormalize_logits.is_some()),
        ])
    }

    /// Refuses a token or a language that the model lacks.
    pub fn check(&self, text: &TextProcessor) -> Result<(), ApiError> {
        let words = self.bad_words_ids.iter().flat_map(|words| &words.0);
        if words.clone().any(|word| word.0.is_empty()) {
            return Err(ApiError::invalid("bad_words_ids", "must not have an empty list"));
        }
        let highest_tokens = [
            ("decoder_start_token_id", self.decoder_start_token_id),
            ("forced_bos_token_id", self.forced_bos_token_id.and_then(|token| token.0)),
            ("forced_eos_token_id", self.forced_eos_token_id.and_then(|token| token.0)),
            ("bad_words_ids", words.flat_map(|word| &word.0).copied().max()),
        ];
        for (param, token) in highest_tokens {
            check_vocabulary(param, token.into_iter(), text.vocabulary.size)?;
        }
        for (param, code) in [("src_lang", &self.src_lang), ("tgt_lang", &self.tgt_lang)] {
            let Some(code) = code else { continue };
            let languages =
                text.languages().ok_or_else(|| ApiError::invalid(param, "is only for a multilingual model"))?;
            languages.check(code).map_err(|error| ApiError::invalid(param, error))?;
        }
        Ok(())
    }
}

fn first_true<const N: usize>(all: [(&'static str, bool); N]) -> Option<&'static str> {
    all.into_iter().find_map(|(name, is_true)| is_true.then_some(name))
}
