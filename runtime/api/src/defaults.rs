//! What a request gets when it leaves a parameter out.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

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
    pub(crate) chat_template_kwargs: Map<String, Value>,
}

/// Numbers within their [`RANGES`].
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
        let mut sampling = Map::new();
        for (name, value) in RANGES.iter().filter_map(|(name, _)| Some((*name, generation_config.get(name)?))) {
            match check(name, value) {
                Ok(()) => _ = sampling.insert(name.into(), value.clone()),
                Err(error) => tracing::warn!("leaving out a default of generation_config.json: {error}"),
            }
        }
        overrides.iter().try_for_each(|(name, value)| check(name, value)).context("--override-generation-config")?;
        sampling.extend(overrides);
        sampling.retain(|_, value| !value.is_null());
        Ok(Self { sampling: SamplingDefaults(sampling), chat_template_kwargs })
    }
}

impl SamplingDefaults {
    pub fn get(&self, name: &str) -> Option<f32> {
        Some(self.0.get(name)?.as_f64()? as f32)
    }
}

fn check(name: &str, value: &Value) -> Result<()> {
    let (_, range) =
        RANGES.iter().find(|(own, _)| *own == name).with_context(|| format!("`{name}` is not supported"))?;
    let is_valid = value.is_null() || value.as_f64().is_some_and(|number| range.contains(&number));
    anyhow::ensure!(is_valid, "`{name}` must be a number from {} to {}, not {value}", range.start(), range.end());
    Ok(())
}
