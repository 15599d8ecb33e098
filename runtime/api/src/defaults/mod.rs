//! What a request gets when it leaves a parameter out.

mod encoder_decoder;

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use shardwright_text::TextProcessor;

use crate::generation_config::GenerationConfig;
use crate::limits;

/// The fields of generation_config.json that vLLM reads.
const RANGES: [(&str, RangeInclusive<f64>); 8] = [
    ("temperature", 0.0..=100.0),
    ("top_p", 0.0..=1.0),
    ("top_k", -1.0..=limits::TOP_K as f64),
    ("min_p", 0.0..=1.0),
    ("repetition_penalty", 0.01..=100.0),
    ("presence_penalty", -2.0..=2.0),
    ("frequency_penalty", -2.0..=2.0),
    ("max_new_tokens", 1.0..=u32::MAX as f64),
];

pub struct RequestDefaults {
    pub(crate) sampling: SamplingDefaults,
    /// Set if the model is an encoder-decoder.
    pub(crate) encoder_decoder: Option<GenerationConfig>,
    pub(crate) chat_template_kwargs: Map<String, Value>,
}

/// Numbers within their [`RANGES`]. An encoder-decoder model's other defaults are here too, for `/info`.
#[derive(Default)]
pub struct SamplingDefaults(pub Map<String, Value>);

impl RequestDefaults {
    /// `generation_config` is null if there is none. A bad value in it gets only a warning, since the file is seldom the
    /// user's to mend. One in `overrides` is an error.
    pub fn new(
        generation_config: &Value,
        overrides: Map<String, Value>,
        chat_template_kwargs: Map<String, Value>,
    ) -> Result<Self> {
        let sampling = merge(RANGES.iter().map(|(name, _)| *name), generation_config.as_object(), overrides, check)?;
        Ok(Self { sampling: SamplingDefaults(sampling), encoder_decoder: None, chat_template_kwargs })
    }

    /// Like [`Self::new`], and also reads what transformers' `generate` does about beams, lengths and forced tokens.
    pub fn of_encoder_decoder(
        mut generation_config: Map<String, Value>,
        mut overrides: Map<String, Value>,
        chat_template_kwargs: Map<String, Value>,
        text: &TextProcessor,
    ) -> Result<Self> {
        encoder_decoder::normalize(&mut generation_config);
        encoder_decoder::normalize(&mut overrides);
        let check = |name: &str, value: &Value| {
            if encoder_decoder::FIELDS.contains(&name) {
                encoder_decoder::check(name, value, text)
            } else {
                check(name, value)
            }
        };
        let names = RANGES.iter().map(|(name, _)| *name).chain(encoder_decoder::FIELDS);
        let defaults = merge(names, Some(&generation_config), overrides, check)?;
        encoder_decoder::warn_of_differences(&generation_config, &defaults);
        let encoder_decoder = Some(encoder_decoder::read(&defaults)?);
        Ok(Self { sampling: SamplingDefaults(defaults), encoder_decoder, chat_template_kwargs })
    }
}

impl SamplingDefaults {
    pub fn none() -> &'static Self {
        static NONE: LazyLock<SamplingDefaults> = LazyLock::new(SamplingDefaults::default);
        &NONE
    }

    pub fn get(&self, name: &str) -> Option<f32> {
        Some(self.0.get(name)?.as_f64()? as f32)
    }
}

/// The valid fields of `config` that have one of the `names`, with the `overrides` in their place.
fn merge<'a>(
    names: impl Iterator<Item = &'a str>,
    config: Option<&Map<String, Value>>,
    overrides: Map<String, Value>,
    check: impl Fn(&str, &Value) -> Result<()>,
) -> Result<Map<String, Value>> {
    let mut defaults = Map::new();
    for (name, value) in names.filter_map(|name| Some((name, config?.get(name)?))) {
        match check(name, value) {
            Ok(()) => _ = defaults.insert(name.into(), value.clone()),
            Err(error) => tracing::warn!("leaving out a default of generation_config.json: {error}"),
        }
    }
    overrides.iter().try_for_each(|(name, value)| check(name, value)).context("--override-generation-config")?;
    defaults.extend(overrides);
    defaults.retain(|_, value| !value.is_null());
    Ok(defaults)
}

fn check(name: &str, value: &Value) -> Result<()> {
    let (_, range) =
        RANGES.iter().find(|(own, _)| *own == name).with_context(|| format!("`{name}` is not supported"))?;
    let is_valid = value.is_null() || value.as_f64().is_some_and(|number| range.contains(&number));
    anyhow::ensure!(is_valid, "`{name}` must be a number from {} to {}, not {value}", range.start(), range.end());
    Ok(())
}
