//! Chooses among greedy decoding, sampling and a beam search, and applies an encoder-decoder model's generation config.

use shardwright_engine::{BeamSearchParams, EarlyStopping, Sampling, SamplingParams};
use shardwright_text::TargetLanguage;

use crate::defaults::SamplingDefaults;
use crate::encoder_input::EncoderDecoderOptions;
use crate::error::ApiError;
use crate::generation_config::{BeamFields, EncoderDecoderFields, GenerationConfig};
use crate::request::{ModelInfo, SamplingOptions};

pub const ONLY_FOR_ENCODER_DECODER: &str = "is not supported: it is only for an encoder-decoder model";

pub struct Decoding {
    asked: GenerationConfig,
    /// It may have one beam, which is greedy.
    pub beams: Option<BeamSearchParams>,
    /// Whether the request or the checkpoint asks for sampling. Only an encoder-decoder model must be asked.
    pub samples: bool,
}

impl Decoding {
    /// `implies_sampling` is what the request's sampling parameters say, if anything. A temperature of 0 says no.
    pub fn new(asked: GenerationConfig, implies_sampling: Option<bool>, model: &ModelInfo) -> Result<Self, ApiError> {
        let GenerationConfig(beams, fields, _) = &asked;
        let Some(GenerationConfig(default_beams, defaults, _)) = &model.defaults.encoder_decoder else {
            if let Some(param) = fields.first_given() {
                return Err(ApiError::invalid(param, ONLY_FOR_ENCODER_DECODER));
            }
            return Ok(Self { beams: beam_search(beams, &BeamFields::default(), true)?, samples: true, asked });
        };
        fields.check(model.text)?;
        let samples = fields.do_sample.or(implies_sampling).or(defaults.do_sample).unwrap_or(false);
        let beams = beam_search(beams, default_beams, samples)?;
        if beams.is_some() && fields.do_sample == Some(true) {
            return Err(ApiError::invalid("do_sample", "is not supported in a beam search"));
        }
        Ok(Self { asked, beams, samples: samples && beams.is_none() })
    }

    /// The model's defaults are for sampling, which a search would refuse.
    pub fn sampling_defaults<'a>(&self, model: &ModelInfo<'a>) -> &'a SamplingDefaults {
        if self.beams.is_some() { SamplingDefaults::none() } else { &model.defaults.sampling }
    }

    pub fn apply(self, options: &mut SamplingOptions, model: &ModelInfo) -> Result<(), ApiError> {
        let GenerationConfig(beams, fields, lengths) = self.asked;
        let is_default_search = self.beams.is_some() && beams.num_beams.is_none() && !beams.is_search;
        if let Some(GenerationConfig(_, defaults, default_lengths)) = &model.defaults.encoder_decoder {
            let params = &mut options.params;
            if is_default_search || (self.beams.is_none() && !self.samples) {
                params.sampling = Sampling { temperature: 0.0, ..Sampling::default() };
            }
            let ngram_size = lengths.no_repeat_ngram_size.or(default_lengths.no_repeat_ngram_size);
            params.no_repeat_ngram_size = ngram_size.map_or(0, |size| size.0);
            params.min_tokens = lengths.min_new_tokens.or(default_lengths.min_new_tokens).map_or(0, |count| count.0);
            options.encoder_decoder = Some(encoder_decoder(fields, defaults, params, model)?);
        }
        self.beams.map_or(Ok(()), |beams| search(&mut options.params, beams, is_default_search))
    }
}

/// The checkpoint's beams give way to sampling, and the request's own do not.
fn beam_search(asked: &BeamFields, defaults: &BeamFields, samples: bool) -> Result<Option<BeamSearchParams>, ApiError> {
    let width = asked.num_beams.or(defaults.num_beams.filter(|_| asked.is_search || !samples));
    let width = width.map_or(1, |count| count.0);
    if width == 1 && !asked.is_search {
        return match asked.length_penalty {
            Some(penalty) if penalty.0 != 1.0 => Err(ApiError::invalid("length_penalty", "needs a beam search")),
            _ => Ok(None),
        };
    }
    let stopping = asked.early_stopping.or(defaults.early_stopping);
    Ok(Some(BeamSearchParams {
        width,
        length_penalty: asked.length_penalty.or(defaults.length_penalty).map_or(1.0, |penalty| penalty.0),
        stopping: stopping.map_or(EarlyStopping::IfUnlikelyToImprove, |own| own.0),
    }))
}

/// Turns sampling into a search.
fn search(params: &mut SamplingParams, beams: BeamSearchParams, is_default: bool) -> Result<(), ApiError> {
    let SamplingParams { sampling, penalties, .. } = params;
    let in_use = [
        ("temperature", sampling.temperature != 0.0 && sampling.temperature != 1.0),
        ("top_p", sampling.top_p != 1.0),
        ("top_k", sampling.top_k != 0),
        ("min_p", sampling.min_p != 0.0),
        ("typical_p", sampling.typical_p != 1.0),
        ("repetition_penalty", penalties.repetition != 1.0),
        ("presence_penalty", penalties.presence != 0.0),
        ("frequency_penalty", penalties.frequency != 0.0),
    ];
    if let Some((name, _)) = in_use.into_iter().find(|(_, is_used)| *is_used) {
        let advice = if is_default { ", which is this model's default; set `num_beams` to 1" } else { "" };
        return Err(ApiError::invalid(name, format!("is not supported in a beam search{advice}")));
    }
    // A single beam is a greedy search.
    (params.sampling.temperature, params.beams) = (0.0, Some(beams).filter(|beams| beams.width > 1));
    Ok(())
}

/// Sets the parameters that only an encoder-decoder model has.
fn encoder_decoder(
    asked: EncoderDecoderFields,
    defaults: &EncoderDecoderFields,
    params: &mut SamplingParams,
    model: &ModelInfo,
) -> Result<EncoderDecoderOptions, ApiError> {
    params.forced_first_token = asked.forced_bos_token_id.or(defaults.forced_bos_token_id).and_then(|token| token.0);
    params.forced_last_token = asked.forced_eos_token_id.or(defaults.forced_eos_token_id).and_then(|token| token.0);
    let ngram_size = asked.encoder_no_repeat_ngram_size.or(defaults.encoder_no_repeat_ngram_size);
    params.encoder_no_repeat_ngram_size = ngram_size.map_or(0, |size| size.0);
    params.renormalizes_logits = asked.renormalize_logits.or(defaults.renormalize_logits).unwrap_or(false);
    let words = asked.bad_words_ids.as_ref().or(defaults.bad_words_ids.as_ref()).into_iter().flat_map(|all| &all.0);
    // As in transformers, an end token cannot be banned in this way.
    let is_end = |word: &Vec<u32>| matches!(word[..], [only] if model.text.end_tokens.contains(&only));
    params.bad_words.extend(words.map(|word| word.0.clone()).filter(|word| !is_end(word)));

    let start = asked.decoder_start_token_id.or(defaults.decoder_start_token_id);
    let chooses_tokens = asked.forced_bos_token_id.is_some() || asked.decoder_start_token_id.is_some();
    let mut options = EncoderDecoderOptions {
        decoder_start: start.ok_or_else(|| ApiError::invalid("decoder_start_token_id", "is required"))?,
        needs_text: asked.src_lang.is_some().then_some("src_lang"),
        src_lang: asked.src_lang.or_else(|| defaults.src_lang.clone()),
        tgt_lang: asked.tgt_lang.clone().or_else(|| defaults.tgt_lang.clone().filter(|_| !chooses_tokens)),
        lacks_target: false,
    };
    let Some(languages) = model.text.languages() else { return Ok(options) };
    let start = languages.target(&model.text.vocabulary.token_str(options.decoder_start));
    let starts_with_language = matches!(start, Ok(TargetLanguage::DecoderStart(_)));
    if options.tgt_lang.is_none() && params.forced_first_token.is_none() && !starts_with_language && !chooses_tokens {
        options.tgt_lang = languages.default_target().map(str::to_owned);
        options.lacks_target = options.tgt_lang.is_none();
    }
    let conflict = |param| Err(ApiError::invalid(param, "cannot be used with `tgt_lang`, which sets it"));
    let target = options.tgt_lang.as_deref().map(|code| languages.target(code)).transpose();
    match target.map_err(|error| ApiError::invalid("tgt_lang", error))? {
        Some(TargetLanguage::FirstToken(token)) => match asked.forced_bos_token_id {
            Some(other) if other.0 != Some(token) => return conflict("forced_bos_token_id"),
            _ => params.forced_first_token = Some(token),
        },
        Some(TargetLanguage::DecoderStart(token)) => match asked.decoder_start_token_id {
            Some(other) if other != token => return conflict("decoder_start_token_id"),
            _ => options.decoder_start = token,
        },
        Some(TargetLanguage::InInput) => options.needs_text = options.needs_text.or(asked.tgt_lang.map(|_| "tgt_lang")),
        None => {}
    }
    Ok(options)
}
