//! Between text and tokens, by the model's own tokenizer and chat template.

mod decoder;
mod stop;
mod template;

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tokenizers::Tokenizer;

pub use self::decoder::Decoder;
pub use self::stop::StopFilter;
use self::template::ChatTemplate;
use crate::model::Source;

pub struct Text {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    /// Every id that any of the model's files calls an end of sequence.
    pub end_tokens: BTreeSet<u32>,
}

impl Text {
    pub async fn load(source: &Source) -> Result<Self> {
        let path = source.require("tokenizer.json").await?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        // Settings left over from training would cut or pad prompts without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let settings = source.json("tokenizer_config.json").await?;
        let special_tokens = source.json("special_tokens_map.json").await?;
        let special = |name: &str| token_text(&settings[name]).or(token_text(&special_tokens[name]));

        let mut end_tokens = BTreeSet::from_iter(special("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        for file in ["config.json", "generation_config.json"] {
            let ids = token_ids(&source.json(file).await?["eos_token_id"]);
            end_tokens
                .extend(ids.with_context(|| format!("{file}: `eos_token_id` must be a token id or a list of them"))?);
        }

        let template =
            source.text("chat_template.jinja").await?.or_else(|| default_template(&settings["chat_template"]));
        let variables = ["bos_token", "eos_token", "unk_token", "pad_token"].map(|name| (name, special(name)));
        let template = template.map(|template| ChatTemplate::new(&template, &variables)).transpose()?;
        Ok(Self { tokenizer, template, end_tokens })
    }

    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        self.tokenize(prompt, true)
    }

    pub fn encode_chat(&self, messages: &[Value]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().context("this model has no chat template; use /v1/completions")?;
        // The template writes the special tokens itself, so adding them would give two.
        self.tokenize(&template.render(messages)?, false)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(|error| anyhow!("cannot decode the output: {error}"))
    }

    /// One token by itself, even a special one.
    pub fn spelling(&self, token: u32) -> String {
        self.tokenizer.decode(&[token], false).unwrap_or_default()
    }

    fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))?.get_ids().to_vec())
    }
}

/// A special token is written as a string, or as an object with its `content`.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn token_ids(ids: &Value) -> Option<Vec<u32>> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    match ids {
        Value::Null => Some(Vec::new()),
        Value::Array(ids) => ids.iter().map(id).collect(),
        one => Some(vec![id(one)?]),
    }
}

/// The setting is a template, or a list of named ones.
fn default_template(setting: &Value) -> Option<String> {
    let named = || setting.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    setting.as_str().or_else(named).map(str::to_owned)
}
