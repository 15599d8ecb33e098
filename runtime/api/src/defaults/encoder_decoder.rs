//! Reads an encoder-decoder model's generation config, as transformers does.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use shardwright_text::TextProcessor;

use crate::body;
use crate::generation_config::GenerationConfig;

/// The fields that are read beside those for sampling and `max_new_tokens`.
pub const FIELDS: [&str; 14] = [
    "do_sample",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "bad_words_ids",
    "renormalize_logits",
    "src_lang",
    "tgt_lang",
];

/// Fields that change transformers' output and that we lack, each with any number that turns it off.
const UNSUPPORTED: [(&str, Option<f64>); 21] = [
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("diversity_penalty", Some(0.0)),
    ("dola_layers", None),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("guidance_scale", Some(1.0)),
    ("max_time", None),
    ("num_beam_groups", Some(1.0)),
    ("num_return_sequences", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("token_healing", None),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
];

/// Gives each setting one name. `min_length` and `max_length` count the decoder's start token, and give way to
/// `min_new_tokens` and `max_new_tokens`.
pub fn normalize(config: &mut Map<String, Value>) {
    for (total, new) in [("min_length", "min_new_tokens"), ("max_length", "max_new_tokens")] {
        if let Some(length) = config.shift_remove(total)
            && config.get(new).is_none_or(Value::is_null)
        {
            config.insert(new.into(), length.as_u64().map_or(length, |tokens| tokens.saturating_sub(1).into()));
        }
    }
    if let Some(Value::Array(tokens)) = config.get("forced_eos_token_id")
        && let [only] = &tokens[..]
    {
        config.insert("forced_eos_token_id".into(), only.clone());
    }
    // The first BART checkpoints say it in this way.
    if config.get("force_bos_token_to_be_generated") == Some(&Value::Bool(true))
        && let Some(token) = config.get("bos_token_id")
    {
        config.insert("forced_bos_token_id".into(), token.clone());
    }
}

pub fn check(name: &str, value: &Value, text: &TextProcessor) -> Result<()> {
    let GenerationConfig(_, fields, _) = body::read("", Map::from_iter([(name.into(), value.clone())]).into())?;
    Ok(fields.check(text)?)
}

/// `defaults` have passed [`check`].
pub fn read(defaults: &Map<String, Value>) -> Result<GenerationConfig> {
    let own = FIELDS.iter().filter_map(|name| Some((name.to_string(), defaults.get(*name)?.clone())));
    let config: GenerationConfig = body::read("", own.collect()).context("the generation config")?;
    ensure!(
        config.1.decoder_start_token_id.is_some(),
        "the model's files give no valid `decoder_start_token_id`; set it with --override-generation-config"
    );
    Ok(config)
}

/// `config` is the checkpoint's whole generation config, and `defaults` is what has been kept.
pub fn warn_of_differences(config: &Map<String, Value>, defaults: &Map<String, Value>) {
    for (name, off) in UNSUPPORTED {
        let is_on = |value: &&Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Number(number) => number.as_f64() != off,
            _ => true,
        };
        if config.get(name).filter(is_on).is_some() {
            tracing::warn!(
                "the generation config's `{name}` is not supported, so output may differ from transformers'"
            );
        }
    }
    let number = |name: &str| defaults.get(name).and_then(Value::as_f64).unwrap_or(1.0);
    if number("num_beams") > 1.0 && defaults.get("do_sample") == Some(&Value::Bool(true)) {
        tracing::warn!("the generation config asks to sample beams, which is not supported; one sequence is sampled");
    } else if number("num_beams") > 1.0 && number("repetition_penalty") != 1.0 {
        tracing::warn!(
            "the generation config's `repetition_penalty` is not supported in a beam search, so output may differ \
             from transformers'"
        );
    }
}
