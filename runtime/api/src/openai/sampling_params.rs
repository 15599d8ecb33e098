//! Parses OpenAI's and vLLM's sampling parameters.

use std::collections::BTreeMap;

use serde_json::Value;
use shardwright_engine::{BeamSearchParams, EarlyStopping, Penalties, Sampling, SamplingParams};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::limits;
use crate::prompt::check_vocabulary;
use crate::request::ModelInfo;

pub fn parse(fields: &mut Fields, n: usize, best_of: usize, model: &ModelInfo) -> Result<SamplingParams, ApiError> {
    let stop_tokens: Vec<u32> = fields.list("stop_token_ids", limits::STOP_TOKENS)?;
    check_vocabulary("stop_token_ids", stop_tokens.iter().copied(), model.vocabulary)?;
    let own_ends = (!fields.flag("ignore_eos")?).then_some(model.end_tokens);
    let mut params = SamplingParams {
        sampling: Sampling {
            temperature: fields.within("temperature", 0.0..=2.0)?.unwrap_or(1.0),
            top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(1.0),
            top_k: fields.top_k(model.vocabulary)?,
            min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(0.0),
        },
        penalties: Penalties {
            repetition: fields.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
            presence: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            bias: bias(fields, model)?,
        },
        no_repeat_ngram_size: fields.count("no_repeat_ngram_size", 0..=limits::NGRAM_TOKENS)?.unwrap_or(0),
        end_tokens: own_ends.into_iter().flatten().copied().chain(stop_tokens).collect(),
        min_tokens: fields.count("min_tokens", 0..=usize::MAX)?.unwrap_or(0),
        cache_salt: fields.take("cache_salt")?.unwrap_or_default(),
        ..SamplingParams::default()
    };
    if params.cache_salt.len() > limits::CACHE_SALT_BYTES {
        return Err(fields.invalid("cache_salt", format!("may have up to {} bytes", limits::CACHE_SALT_BYTES)));
    }
    if let Some(beams) = beams(fields, n, best_of)? {
        refuse_sampling(&params)?;
        // A single beam is a greedy search.
        (params.sampling.temperature, params.beams) = (0.0, Some(beams).filter(|beams| beams.width > 1));
    }
    Ok(params)
}

fn bias(fields: &mut Fields, model: &ModelInfo) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases: BTreeMap<String, f32> = fields.take("logit_bias")?.unwrap_or_default();
    let valid = |(token, bias): (&String, &f32)| Some((token.parse().ok()?, *bias)).filter(|_| bias.abs() <= 100.0);
    let biases: Option<Vec<(u32, f32)>> = biases.iter().map(valid).collect();
    let problem = || format!("must map up to {} token ids to numbers from -100 to 100", limits::BIASES);
    let biases =
        biases.filter(|all| all.len() <= limits::BIASES).ok_or_else(|| fields.invalid("logit_bias", problem()))?;
    check_vocabulary("logit_bias", biases.iter().map(|(token, _)| *token), model.vocabulary).map(|()| biases)
}

/// Beam search is requested by `num_beams` as in transformers, or by `use_beam_search` and `best_of` as in vLLM.
fn beams(fields: &mut Fields, n: usize, best_of: usize) -> Result<Option<BeamSearchParams>, ApiError> {
    let (is_asked, count) = (fields.flag("use_beam_search")?, fields.count("num_beams", 1..=limits::BEAMS)?);
    let length_penalty = fields.within("length_penalty", -5.0..=5.0)?.unwrap_or(1.0);
    let stopping = match fields.take("early_stopping")? {
        None | Some(Value::Bool(false)) => EarlyStopping::IfUnlikelyToImprove,
        Some(Value::Bool(true)) => EarlyStopping::AtOnce,
        Some(never) if never == "never" => EarlyStopping::IfUnableToImprove,
        Some(_) => return Err(fields.invalid("early_stopping", r#"must be true, false or "never""#)),
    };
    match count.filter(|count| *count > 1).or(is_asked.then_some(best_of)) {
        Some(width) if width < n => Err(fields.invalid("num_beams", format!("must be at least `n`, which is {n}"))),
        Some(width) if width > limits::BEAMS => {
            Err(fields.invalid("use_beam_search", format!("may have up to {} beams", limits::BEAMS)))
        }
        Some(width) => Ok(Some(BeamSearchParams { width, length_penalty, stopping })),
        None if length_penalty != 1.0 => Err(fields.invalid("length_penalty", "needs a beam search")),
        None => Ok(None),
    }
}

fn refuse_sampling(SamplingParams { sampling, penalties, .. }: &SamplingParams) -> Result<(), ApiError> {
    let in_use = [
        ("temperature", sampling.temperature != 0.0 && sampling.temperature != 1.0),
        ("top_p", sampling.top_p != 1.0),
        ("top_k", sampling.top_k != 0),
        ("min_p", sampling.min_p != 0.0),
        ("repetition_penalty", penalties.repetition != 1.0),
        ("presence_penalty", penalties.presence != 0.0),
        ("frequency_penalty", penalties.frequency != 0.0),
    ];
    let first = in_use.into_iter().find(|(_, is_used)| *is_used);
    first.map_or(Ok(()), |(name, _)| Err(ApiError::invalid(name, "is not supported in a beam search")))
}
