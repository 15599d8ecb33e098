//! What a runtime that knows only plan version 1 can run, and how it holds a model.

use serde_json::Value;

use crate::config::ModelConfig;
use crate::fields::Fields;
use crate::json::parse_config;
use crate::models::family_of;

const FAMILIES: [&str; 9] =
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "gemma3", "gemma3_text"];
const QUANT_METHODS: [&str; 4] = ["awq", "gptq", "fp8", "compressed-tensors"];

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
        let method = config.get("quantization_config").map_or(&Value::Null, |settings| &settings["quant_method"]);
        let is_known = self.scheme.is_some() && QUANT_METHODS.iter().any(|known| method == known);
        (self.is_prequantized() && !is_known).then(|| "this checkpoint's quantised format".to_owned())
    }
}
