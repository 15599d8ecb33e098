//! Finds and parses the files that a tokenizer is built from.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardwright_loader::ModelFiles;

use super::sentencepiece::SentencePiece;
use super::settings::{Class, Settings};

pub const JSON: &str = "tokenizer.json";
pub const FAIRSEQ_MODEL: &str = "sentencepiece.bpe.model";
pub const LLAMA_MODEL: &str = "tokenizer.model";
pub const T5_MODEL: &str = "spiece.model";
pub const TIKTOKEN_MODEL: &str = "tiktoken.model";
pub const TEKKEN: &str = "tekken.json";
pub const SOURCE_MODEL: &str = "source.spm";
pub const TARGET_MODEL: &str = "target.spm";
pub const VOCABULARY: &str = "vocab.json";
pub const TARGET_VOCABULARY: &str = "target_vocab.json";
pub const MERGES: &str = "merges.txt";
pub const WORD_PIECES: &str = "vocab.txt";

pub enum TokenizerFiles {
    Json(String),
    /// The files of the tokenizer's class.
    Own(OwnFiles),
}

pub struct OwnFiles {
    contents: Vec<(&'static str, Vec<u8>)>,
    /// added_tokens.json, or null.
    pub added_tokens: Value,
}

impl TokenizerFiles {
    pub async fn read(files: &ModelFiles, settings: &mut Settings) -> Result<Self> {
        let names = own_names(settings);
        // transformers reads no tokenizer.json for these. One that is there was made for another library.
        let prefers_own = matches!(settings.class, Class::Marian | Class::M2m100 | Class::BlenderbotSmall);
        if !(prefers_own && files.has(names[0]).await?) {
            if let Some(json) = files.text(JSON).await? {
                return Ok(Self::Json(json));
            }
            let has_own = !names.is_empty() && files.has(names[0]).await?;
            if !has_own {
                let may_be_tekken = matches!(settings.class, Class::Llama | Class::Other);
                let lacking = names.first().map_or(JSON.into(), |first| format!("{JSON} or {first}"));
                ensure!(may_be_tekken && files.has(TEKKEN).await?, files.lack_of(&lacking));
                settings.class = Class::Tekken;
            }
        }
        if matches!(settings.class, Class::Llama | Class::Tekken) {
            settings.add_llama_defaults();
        }
        let mut contents = Vec::new();
        for name in own_names(settings) {
            let is_text = name.ends_with(".json") || name.ends_with(".txt");
            let bytes =
                if is_text { files.require_text(name).await?.into() } else { files.require_bytes(name).await? };
            contents.push((*name, bytes));
        }
        let added_tokens =
            if settings.lists_added_tokens() { Value::Null } else { files.json("added_tokens.json").await? };
        Ok(Self::Own(OwnFiles { contents, added_tokens }))
    }

    /// For error messages.
    pub fn names(&self) -> String {
        match self {
            Self::Json(_) => JSON.into(),
            Self::Own(own) => Vec::from_iter(own.contents.iter().map(|(name, _)| *name)).join(", "),
        }
    }
}

fn own_names(settings: &Settings) -> &'static [&'static str] {
    match settings.class {
        Class::Bert | Class::MpNet => &[WORD_PIECES],
        Class::Blenderbot | Class::BlenderbotSmall | Class::Roberta => &[MERGES, VOCABULARY],
        Class::Kimi => &[TIKTOKEN_MODEL],
        Class::Llama => &[LLAMA_MODEL],
        Class::M2m100 => &[FAIRSEQ_MODEL, VOCABULARY],
        Class::Marian if settings.flag("separate_vocabs") == Some(true) => {
            &[SOURCE_MODEL, TARGET_MODEL, VOCABULARY, TARGET_VOCABULARY]
        }
        Class::Marian => &[SOURCE_MODEL, TARGET_MODEL, VOCABULARY],
        Class::MBart | Class::MBart50 | Class::Nllb | Class::XlmRoberta => &[FAIRSEQ_MODEL],
        Class::T5 => &[T5_MODEL],
        Class::Tekken => &[TEKKEN],
        Class::Other => &[],
    }
}

impl OwnFiles {
    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        let found = self.contents.iter().find(|(own, _)| *own == name);
        found.map(|(_, bytes)| &bytes[..]).with_context(|| format!("there is no {name}"))
    }

    pub fn lines(&self, name: &str) -> Result<std::str::Lines<'_>> {
        Ok(str::from_utf8(self.bytes(name)?)?.lines())
    }

    pub fn sentencepiece(&self, name: &'static str) -> Result<SentencePiece> {
        let model = SentencePiece::parse(self.bytes(name)?);
        if self.contents.len() > 1 { model.context(name) } else { model }
    }

    pub fn vocabulary(&self, name: &str) -> Result<HashMap<String, u32>> {
        serde_json::from_slice(self.bytes(name)?).with_context(|| format!("{name} must map tokens to their ids"))
    }

    pub fn merges(&self) -> Result<Vec<(String, String)>> {
        let lines = self.lines(MERGES)?.zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
        let merge = |(line, number): (&str, usize)| match Vec::from_iter(line.split(' '))[..] {
            [left, right] if !left.is_empty() && !right.is_empty() => Ok((left.into(), right.into())),
            _ => bail!("line {number} of {MERGES} is not two tokens with a space between them"),
        };
        lines.map(merge).collect()
    }
}
