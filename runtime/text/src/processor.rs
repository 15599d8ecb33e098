//! Loads a model's tokenizer, chat template and end-of-sequence tokens, and converts between text and tokens.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use shardwright_engine::{Reservation, allocator};
use shardwright_loader::ModelFiles;

use crate::chat::Chat;
use crate::encoder::{Encoder, Encoding, Wanted};
use crate::grammar::{GrammarCompiler, GrammarSource, Matcher};
use crate::input::{EncodedInput, InputEncoder, InputOptions, InputTemplate};
use crate::languages::Languages;
use crate::parser::{ReasoningFormat, ToolFormat};
use crate::tokenizer::{self, LoadedTokenizer, Settings, TokenizerFiles};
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
    input_template: InputTemplate,
    languages: Option<Languages>,
    /// The tokenizer's `model_max_length`, if it sets a limit.
    pub max_length: Option<usize>,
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
        let mut settings = Settings::load(files).await?;
        let tokenizer_files = TokenizerFiles::read(files, &mut settings).await?;
        let (loaded, usage) = allocator::measure(|| tokenizer::load(&tokenizer_files, &settings, size));
        let LoadedTokenizer { vocabulary, encoder, languages } = loaded?;
        let tokenizer = &vocabulary.tokenizer;

        let eos_token = settings.token("eos_token");
        let mut end_tokens = BTreeSet::from_iter(eos_token.and_then(|token| tokenizer.token_to_id(token)));
        for file in ["config.json", "generation_config.json"] {
            // A multimodal model's config may have them only for its text model.
            let (config, field) = (files.json(file).await?, "eos_token_id");
            let ids = token_ids(if config[field].is_null() { &config["text_config"][field] } else { &config[field] });
            end_tokens
                .extend(ids.with_context(|| format!("{file}: `eos_token_id` must be a token id or a list of them"))?);
        }
        end_tokens.retain(|token| (*token as usize) < size);

        let chat = Chat::with_settings(files, &settings, config.chat_template.as_deref(), config.tool_format).await?;
        let source = chat.as_ref().map_or("", Chat::source);
        let inlined = chat.as_ref().filter(|chat| chat.inlines_calls()).map(|_| ToolFormat::Hermes);
        let tool_format = config.tool_format.or(inlined).or_else(|| ToolFormat::of_template(source));
        let reasoning_format = config.reasoning_format.unwrap_or_else(|| ReasoningFormat::of_template(source));
        let (compiler, index_usage) = allocator::measure(|| match settings.obstacle_to_grammars() {
            Some(cause) => GrammarCompiler::refusing(cause),
            None => GrammarCompiler::new(&vocabulary, &end_tokens),
        });
        Ok(Self {
            input_template: InputTemplate::new(tokenizer, &encoder, &settings),
            encoder,
            languages,
            max_length: settings.max_length(),
            vocabulary: Arc::new(vocabulary),
            chat,
            tool_format,
            reasoning_format,
            compiler,
            end_tokens,
            memory: usage.kept.unsigned_abs() + index_usage.kept.unsigned_abs(),
        })
    }

    /// Refuses a draft model whose tokenizer gives some id another text. One that comes without a tokenizer passes.
    pub async fn check_same_vocabulary(&self, draft: &ModelFiles) -> Result<()> {
        if !draft.has("tokenizer.json").await? && !draft.has("tokenizer_config.json").await? {
            return Ok(());
        }
        let (ours, mut settings) = (&self.vocabulary, Settings::load(draft).await?);
        let files = TokenizerFiles::read(draft, &mut settings).await?;
        let theirs = tokenizer::load(&files, &settings, ours.size)?.vocabulary;
        // The models of one family give their reserved tokens different names.
        let mut plain = (0..ours.size as u32).filter(|token| !ours.is_added(*token) && !theirs.is_added(*token));
        plain.find(|token| ours.bytes(*token) != theirs.bytes(*token)).map_or(Ok(()), |token| {
            let [ours, theirs] = [&**ours, &theirs].map(|vocabulary| vocabulary.token_str(token));
            bail!("it has another vocabulary: its token {token} is {theirs:?}, and the model's is {ours:?}")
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

    /// The input of an encoder or an embedder, cut to `options.max_tokens`.
    pub fn encode_input(&self, text: &str, options: InputOptions, memory: &Reservation) -> Result<EncodedInput> {
        self.input_encoder(memory).single(text, options)
    }

    /// The same for a rendered chat, which keeps its end.
    pub fn encode_chat_input(&self, text: &str, options: InputOptions, memory: &Reservation) -> Result<EncodedInput> {
        self.input_encoder(memory).chat(text, options)
    }

    /// The input of a reranker, cut to `max_tokens` as by transformers' `longest_first`.
    pub fn encode_pair(
        &self,
        first: &str,
        second: &str,
        max_tokens: usize,
        memory: &Reservation,
    ) -> Result<EncodedInput> {
        self.input_encoder(memory).pair(first, second, max_tokens)
    }

    fn input_encoder<'a>(&'a self, memory: &'a Reservation) -> InputEncoder<'a> {
        let (template, tokenizer) = (&self.input_template, &self.vocabulary.tokenizer);
        InputEncoder { template, encoder: &self.encoder, tokenizer, languages: self.languages(), memory }
    }

    /// `None` unless the model is multilingual.
    pub fn languages(&self) -> Option<&Languages> {
        self.languages.as_ref()
    }

    /// The source must have passed its [trial](crate::TrialLimits::trial).
    pub fn compile(&self, source: &GrammarSource) -> Result<Matcher> {
        self.compiler.compile(source)
    }
}

fn token_ids(ids: &Value) -> Option<Vec<u32>> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    match ids {
        Value::Null => Some(Vec::new()),
        Value::Array(ids) => ids.iter().map(id).collect(),
        one => Some(vec![id(one)?]),
    }
}
