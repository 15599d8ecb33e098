//! Finds a model's chat templates among its files, with transformers' precedence.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use shardwright_loader::ModelFiles;

use crate::tokenizer::Settings;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// For a BlenderBot whose files have no template: two spaces between turns, and one more before the user's.
const BLENDERBOT_TEMPLATE: &str = "{% for turn in messages %}{{ '' if loop.first else '  ' }}\
    {{ ' ' if turn.role == 'user' else '' }}{{ turn.content }}{% endfor %}{{ eos_token }}";

pub struct Source {
    /// Where it came from, for error messages.
    pub origin: &'static str,
    pub text: String,
}

#[derive(Default)]
pub struct Sources {
    pub default: Option<Source>,
    pub tool_use: Option<Source>,
}

pub async fn templates(files: &ModelFiles, settings: &Settings) -> Result<Sources> {
    if let Some(text) = files.text(TEMPLATE).await? {
        let tool_use =
            if files.is_known_to_have(TOOL_TEMPLATE).await? { files.text(TOOL_TEMPLATE).await? } else { None };
        let tool_use = tool_use.map(|text| Source { origin: TOOL_TEMPLATE, text });
        return Ok(Sources { default: Some(Source { origin: TEMPLATE, text }), tool_use });
    }
    let mut sources = from_file(files, TOKENIZER_CONFIG).await?;
    // transformers reads this file only for a multimodal model's processor. For text, the tokenizer's is right.
    if sources.is_none() && files.is_known_to_have(PROCESSOR_TEMPLATE).await? {
        sources = from_file(files, PROCESSOR_TEMPLATE).await?;
    }
    if sources.is_none() && matches!(settings.model["model_type"].as_str(), Some("blenderbot" | "blenderbot-small")) {
        let default = Source { origin: "BlenderBot's default template", text: BLENDERBOT_TEMPLATE.into() };
        return Ok(Sources { default: Some(default), tool_use: None });
    }
    Ok(sources.unwrap_or_default())
}

async fn from_file(files: &ModelFiles, origin: &'static str) -> Result<Option<Sources>> {
    from_setting(&files.json(origin).await?["chat_template"], origin).context(origin)
}

fn from_setting(setting: &Value, origin: &'static str) -> Result<Option<Sources>> {
    let named = |name: &str| {
        let template = match setting {
            Value::Array(entries) => &entries.iter().find(|entry| entry["name"] == name)?["template"],
            Value::String(_) if name == "default" => setting,
            _ => &setting[name],
        };
        Some(Source { origin, text: template.as_str()?.into() })
    };
    match setting {
        Value::Null => Ok(None),
        Value::Bool(_) | Value::Number(_) => bail!("`chat_template` must be a string, or a list of named templates"),
        _ => Ok(Some(Sources { default: named("default"), tool_use: named("tool_use") })),
    }
}
