//! How a chat becomes a prompt, and how the model's reply is read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The values of the runtime's `--tool-call-parser`. One of its tests compares the two lists.
#[rustfmt::skip]
pub(crate) const TOOL_CALL_PARSERS: &[&str] = &[
    "apertus", "apriel", "cohere_command3", "cohere_command4", "cohere_command_r", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "firefunction", "functionary_v31", "functionary_v32", "functiongemma", "gemma4",
    "gigachat3", "glm45", "glm47", "granite", "granite4", "harmony", "hermes", "internlm", "kimi_k2", "lfm2",
    "llama3_json", "llama4_json", "llama4_pythonic", "longcat", "minimax", "minimax_m2", "mirothinker", "mistral",
    "olmo3", "openai", "phi4_mini_json", "pythonic", "qwen3_coder", "qwen3_json", "qwen3_xml", "seed_oss", "step3",
    "step3p5",
];
/// Likewise for `--reasoning-parser`.
#[rustfmt::skip]
pub(crate) const REASONING_PARSERS: &[&str] = &[
    "apertus", "apriel", "cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3", "deepseek_v4",
    "functionary_v32", "gemma4", "glm45", "glm47", "granite", "harmony", "kimi_k2", "minimax_m2", "mistral",
    "nemotron_v3", "none", "olmo3", "openai_gptoss", "qwen3", "seed_oss", "step3", "step3p5", "think",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = json!([{
    "rule": "has(self.inline) != has(self.configMapKeyRef)",
    "message": "give exactly one of inline and configMapKeyRef",
}])))]
#[serde(rename_all = "camelCase")]
pub struct ChatTemplate {
    /// The template's Jinja source, of up to 64 KiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 65536), pattern(r"^[^\x00]*$"), extend("x-kubernetes-validations" = json!([
        {
            "rule": "self.contains('{{') || self.contains('{%')",
            "message": "give the Jinja source itself, not the name of a file",
        },
        {"rule": "size(bytes(self)) <= 65536", "message": "the limit is 64 KiB"},
    ])))]
    pub inline: Option<String>,

    /// A ConfigMap's key that holds the source, of up to 127 KiB. A pod reads it when it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map_key_ref: Option<ConfigMapKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ConfigMapKey {
    /// A ConfigMap in the resource's namespace.
    #[schemars(pattern(r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"), length(max = 253))]
    pub name: String,

    /// The key within it.
    #[schemars(pattern(r"^[A-Za-z0-9._-]+$"), length(max = 253))]
    pub key: String,
}
