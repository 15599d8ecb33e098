//! Between text and tokens, by the model's own tokenizer and chat template.

mod chat;
mod decoder;
#[cfg(test)]
mod fuzz;
mod grammar;
mod stop;
mod template;
mod tools;
mod vocabulary;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tokenizers::{Encoding, Tokenizer};

pub use self::chat::{Chat, Conversation};
pub use self::decoder::{Decoder, Specials};
use self::grammar::Compiler;
pub use self::grammar::{Constraint, Matcher};
pub use self::stop::StopFilter;
pub use self::tools::{CallParser, Function, Part, ToolFormat};
pub use self::vocabulary::Vocabulary;
use shardwright_loader::ModelFiles;

pub struct Text {
    pub vocabulary: Vocabulary,
    chat: Option<Chat>,
    compiler: Compiler,
    /// Every id that any of the model's files calls an end of sequence.
    pub end_tokens: BTreeSet<u32>,
}

impl Text {
    /// `size` is the model's vocabulary, which may be padded beyond the tokenizer's.
    pub async fn load(files: &ModelFiles, size: usize, tool_format: Option<ToolFormat>) -> Result<Self> {
        let path = files.require("tokenizer.json").await?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        // Settings left over from training would cut or pad prompts without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let settings = files.json("tokenizer_config.json").await?;
        let special_tokens = files.json("special_tokens_map.json").await?;
        let special = |name: &str| token_text(&settings[name]).or(token_text(&special_tokens[name]));

        let mut end_tokens = BTreeSet::from_iter(special("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        for file in ["config.json", "generation_config.json"] {
            let ids = token_ids(&files.json(file).await?["eos_token_id"]);
            end_tokens
                .extend(ids.with_context(|| format!("{file}: `eos_token_id` must be a token id or a list of them"))?);
        }
        end_tokens.retain(|token| (*token as usize) < size);

        let named = |name| named_template(&settings["chat_template"], name);
        let template = files.text("chat_template.jinja").await?;
        let template = template.as_deref().or(settings["chat_template"].as_str()).or(named("default"));
        let variables = ["bos_token", "eos_token", "unk_token", "pad_token"].map(|name| (name, special(name)));
        let chat =
            template.map(|template| Chat::new(template, named("tool_use"), &variables, tool_format)).transpose()?;
        Ok(Self { vocabulary: Vocabulary::new(tokenizer, size), chat, compiler: Compiler::default(), end_tokens })
    }

    pub fn chat(&self) -> Result<&Chat> {
        self.chat.as_ref().context("this model has no chat template; use /v1/completions")
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(encoded(self.vocabulary.tokenizer.encode_fast(text, add_special_tokens))?.get_ids().to_vec())
    }

    /// Also gives the characters of `text` that each token covers.
    pub fn encode_with_spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<(u32, Range<usize>)>> {
        let encoding = encoded(self.vocabulary.tokenizer.encode_char_offsets(text, add_special_tokens))?;
        Ok(encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .map(|(id, (start, end))| (*id, *start..*end))
            .collect())
    }

    /// Special tokens are spelt out.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.vocabulary.tokenizer.decode(tokens, false).map_err(|error| anyhow!("cannot decode the tokens: {error}"))
    }

    pub fn compile(&self, constraint: &Constraint) -> Result<Matcher> {
        self.compiler.compile(constraint, &self.vocabulary, &self.end_tokens)
    }
}

fn encoded(encoding: tokenizers::Result<Encoding>) -> Result<Encoding> {
    encoding.map_err(|error| anyhow!("cannot tokenize the prompt: {error}"))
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
fn named_template<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    setting.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}
