//! Loads a model's tokenizer, chat template and end-of-sequence tokens, and converts between text and tokens.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use shardwright_engine::{Reservation, allocator};
use shardwright_loader::ModelFiles;
use tokenizers::Tokenizer;

use crate::chat::{self, Chat};
use crate::encoder::{Encoder, Encoding, Wanted};
use crate::grammar::{GrammarCompiler, GrammarSource, Matcher};
use crate::parser::{ReasoningFormat, ToolFormat};
use crate::vocabulary::Vocabulary;

/// What replaces the model's own template, and the formats that would be told from it.
#[derive(Default)]
pub struct TextConfig {
    pub chat_template: Option<String>,
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: Option<ReasoningFormat>,
}

pub struct TextProcessor {
    pub vocabulary: Arc<Vocabulary>,
    encoder: Encoder,
    chat: Option<Chat>,
    /// `None` if the template writes calls in a format that we cannot parse.
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: ReasoningFormat,
    compiler: GrammarCompiler,
    /// The end-of-sequence ids from the tokenizer's config, config.json and generation_config.json together.
    pub end_tokens: BTreeSet<u32>,
    /// The bytes that the tokenizer and the grammars' index of it hold.
    pub memory: usize,
}

impl TextProcessor {
    /// `size` is the model's vocabulary size, which may be padded beyond the tokenizer's.
    pub async fn load(files: &ModelFiles, size: usize, config: &TextConfig) -> Result<Self> {
        let json = files.require_text("tokenizer.json").await?;
        let (vocabulary, usage) = allocator::measure(|| tokenizer(&json).map(|own| Vocabulary::new(own, size)));
        let vocabulary = vocabulary.map_err(|error| anyhow!("cannot use tokenizer.json: {error}"))?;
        let tokenizer = &vocabulary.tokenizer;

        let special_tokens = chat::special_tokens(files).await?;
        let eos_token = special_tokens.get("eos_token").and_then(Value::as_str);
        let mut end_tokens = BTreeSet::from_iter(eos_token.and_then(|token| tokenizer.token_to_id(token)));
        for file in ["config.json", "generation_config.json"] {
            let ids = token_ids(&files.json(file).await?["eos_token_id"]);
            end_tokens
                .extend(ids.with_context(|| format!("{file}: `eos_token_id` must be a token id or a list of them"))?);
        }
        end_tokens.retain(|token| (*token as usize) < size);

        let chat = Chat::load(files, config.chat_template.as_deref(), config.tool_format).await?;
        let source = chat.as_ref().map_or("", Chat::source);
        let inlined = chat.as_ref().filter(|chat| chat.inlines_calls()).map(|_| ToolFormat::Hermes);
        let tool_format = config.tool_format.or(inlined).or_else(|| ToolFormat::of_template(source));
        let reasoning_format = config.reasoning_format.unwrap_or_else(|| ReasoningFormat::of_template(source));
        let (compiler, index_usage) = allocator::measure(|| GrammarCompiler::new(&vocabulary, &end_tokens));
        Ok(Self {
            encoder: Encoder::new(tokenizer)?,
            vocabulary: Arc::new(vocabulary),
            chat,
            tool_format,
            reasoning_format,
            compiler,
            end_tokens,
            memory: usage.kept.unsigned_abs() + index_usage.kept.unsigned_abs(),
        })
    }

    pub fn chat(&self) -> Result<&Chat> {
        self.chat.as_ref().context("this model has no chat template; use /v1/completions")
    }

    pub fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        wanted: Wanted,
        memory: &Reservation,
    ) -> Result<Encoding> {
        self.encoder.encode(&self.vocabulary.tokenizer, text, add_special_tokens, wanted, memory)
    }

    /// The source must have passed its [trial](crate::TrialLimits::trial).
    pub fn compile(&self, source: &GrammarSource) -> Result<Matcher> {
        self.compiler.compile(source)
    }
}

fn tokenizer(json: &str) -> tokenizers::Result<Tokenizer> {
    // The crate panics on some damage, such as a bad `precompiled_charsmap`.
    let mut tokenizer: Tokenizer = std::panic::catch_unwind(|| json.parse()).or(Err("it is damaged"))??;
    // tokenizer.json may keep settings from training that would silently truncate or pad prompts.
    tokenizer.with_padding(None).with_truncation(None)?;
    // Each thread has a cache of words, which long words would fill with 80 MB.
    let mut model = tokenizer.get_model().clone();
    model.resize_cache(0);
    tokenizer.with_model(model);
    Ok(tokenizer)
}

fn token_ids(ids: &Value) -> Option<Vec<u32>> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    match ids {
        Value::Null => Some(Vec::new()),
        Value::Array(ids) => ids.iter().map(id).collect(),
        one => Some(vec![id(one)?]),
    }
}
