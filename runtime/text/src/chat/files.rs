//! Finds a model's chat templates and special tokens among its files, with transformers' precedence.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};
use shardwright_loader::ModelFiles;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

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

pub async fn templates(files: &ModelFiles) -> Result<Sources> {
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

/// The text of each named special token, such as `bos_token` or `image_token`.
pub async fn special_tokens(files: &ModelFiles) -> Result<Map<String, Value>> {
    let (config, map) = (files.json(TOKENIZER_CONFIG).await?, files.json("special_tokens_map.json").await?);
    // The later file wins. transformers prefers the map only for a config from before `added_tokens_decoder`.
    let order = if config.get("added_tokens_decoder").is_some() { [&map, &config] } else { [&config, &map] };
    let mut tokens = Map::new();
    for file in order {
        let named = file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        for (name, token) in named.chain(file["extra_special_tokens"].as_object().into_iter().flatten()) {
            // A token is written as a string, or as an object with its `content`.
            match token.as_str().or(token["content"].as_str()) {
                Some(text) => tokens.insert(name.clone(), text.into()),
                None => tokens.remove(name),
            };
        }
    }
    Ok(tokens)
}
