//! Loads a model's tokenizer, chat template and end-of-sequence tokens, and converts between text and tokens.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use shardwright_loader::ModelFiles;
use tokenizers::{Encoding, Tokenizer};

use crate::chat::Chat;
use crate::grammar::{Constraint, GrammarCompiler, Matcher};
use crate::tools::ToolFormat;
use crate::vocabulary::Vocabulary;

pub struct TextProcessor {
    pub vocabulary: Vocabulary,
    chat: Option<Chat>,
    compiler: GrammarCompiler,
    /// The end-of-sequence ids from the tokenizer's config, config.json and generation_config.json together.
    pub end_tokens: BTreeSet<u32>,
}

impl TextProcessor {
    /// `size` is the model's vocabulary size, which may be padded beyond the tokenizer's.
    pub async fn load(files: &ModelFiles, size: usize, tool_format: Option<ToolFormat>) -> Result<Self> {
        let path = files.require("tokenizer.json").await?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| anyhow!("cannot use {}: {error}", path.display()))?;
        // tokenizer.json may keep settings from training that would silently truncate or pad prompts.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;

        let tokenizer_config = files.json("tokenizer_config.json").await?;
        let special_tokens = files.json("special_tokens_map.json").await?;
        let special = |name: &str| token_text(&tokenizer_config[name]).or(token_text(&special_tokens[name]));

        let mut end_tokens = BTreeSet::from_iter(special("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        for file in ["config.json", "generation_config.json"] {
            let ids = token_ids(&files.json(file).await?["eos_token_id"]);
            end_tokens
                .extend(ids.with_context(|| format!("{file}: `eos_token_id` must be a token id or a list of them"))?);
        }
        end_tokens.retain(|token| (*token as usize) < size);

        let named = |name| named_template(&tokenizer_config["chat_template"], name);
        let template = files.text("chat_template.jinja").await?;
        let template = template.as_deref().or(tokenizer_config["chat_template"].as_str()).or(named("default"));
        let variables = ["bos_token", "eos_token", "unk_token", "pad_token"].map(|name| (name, special(name)));
        let chat =
            template.map(|template| Chat::new(template, named("tool_use"), &variables, tool_format)).transpose()?;
        Ok(Self {
            vocabulary: Vocabulary::new(tokenizer, size),
            chat,
            compiler: GrammarCompiler::default(),
            end_tokens,
        })
    }

    pub fn chat(&self) -> Result<&Chat> {
        self.chat.as_ref().context("this model has no chat template; use /v1/completions")
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(encoded(self.vocabulary.tokenizer.encode_fast(text, add_special_tokens))?.get_ids().to_vec())
    }

    /// Returns each token with the range of characters in `text` that it covers.
    pub fn encode_with_spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<(u32, Range<usize>)>> {
        let encoding = encoded(self.vocabulary.tokenizer.encode_char_offsets(text, add_special_tokens))?;
        Ok(encoding
            .get_ids()
            .iter()
            .zip(encoding.get_offsets())
            .map(|(id, (start, end))| (*id, *start..*end))
            .collect())
    }

    /// Special tokens are included in the text.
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

/// Finds a template when `chat_template` is a list of named templates.
fn named_template<'a>(setting: &'a Value, name: &str) -> Option<&'a str> {
    setting.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
}
