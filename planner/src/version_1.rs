//! What a runtime that knows only plan version 1 can run, and how it holds a model.

use serde_json::{Value, json};

use crate::config::ModelConfig;
use crate::fields::Fields;
use crate::json::parse_config;
use crate::models::family_of;

const FAMILIES: [&str; 9] =
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3", "gemma3_text"];

impl ModelConfig {
    /// Every layer keeps every token, and every rank a slice of every expert.
    #[doc(hidden)]
    pub fn by_plan_version_1(self) -> Self {
        Self { sliding: None, is_of_version_1: true, ..self }
    }

    /// Names the family or the format, if such a runtime lacks it.
    #[doc(hidden)]
    pub fn newer_than_plan_version_1(&self) -> Option<String> {
        let config = parse_config(&self.json.0).ok()?;
        let family = family_of(&Fields::new(&config)).ok()?.model_type;
        if !FAMILIES.contains(&family) {
            return Some(format!("the family {family}"));
        }
        let settings = config.get("quantization_config").unwrap_or(&Value::Null);
        let is_known = self.scheme.is_some() && self.quantizes_every_layer() && are_known(settings);
        (self.is_prequantized() && !is_known).then(|| "this checkpoint's quantised format".to_owned())
    }

    fn quantizes_every_layer(&self) -> bool {
        let layers = self.spec.layers();
        layers.kinds.iter().zip(&layers.formats).all(|(layer, formats)| {
            layer.parameters().all(|parameter| parameter.stays_at_16_bits() || formats.of(parameter).is_some())
        })
    }
}

/// Such a runtime takes one setting for all layers, and only in these words.
fn are_known(settings: &Value) -> bool {
    let is_absent_or = |value: &Value, known: Value| value.is_null() || *value == known;
    match settings["quant_method"].as_str() {
        Some("awq") => true,
        Some("gptq") => is_absent_or(&settings["dynamic"], json!({})),
        Some("fp8") => is_absent_or(&settings["fmt"], json!("e4m3")),
        Some("compressed-tensors") => settings["config_groups"].as_object().is_some_and(|groups| {
            groups.len() == 1 && groups.values().all(|group| is_absent_or(&group["targets"], json!(["Linear"])))
        }),
        _ => false,
    }
}
