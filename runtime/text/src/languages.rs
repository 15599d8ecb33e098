//! The languages of a multilingual translation model, and how the model is told of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

/// How many codes an error lists.
const LISTED_CODES: usize = 12;

/// How a model is told which language to write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TargetLanguage {
    /// The first generated token is forced to be this one: M2M-100, NLLB and mBART-50.
    FirstToken(u32),
    /// The decoder starts from this token: mBART-25.
    DecoderStart(u32),
    /// [`crate::TextProcessor::encode_input`] starts the input with a token such as `>>fra<<`: Marian.
    InInput,
}

pub struct Languages {
    /// The token of each code.
    pub(crate) tokens: BTreeMap<String, u32>,
    pub(crate) target: fn(u32) -> TargetLanguage,
    /// The token that the tokenizer's template has. `None` if the model is not told the source language.
    pub(crate) default_source: Option<u32>,
    pub(crate) default_target: Option<String>,
}

impl Languages {
    pub fn check(&self, code: &str) -> Result<()> {
        self.token(code).map(drop)
    }

    pub fn target(&self, code: &str) -> Result<TargetLanguage> {
        self.token(code).map(self.target)
    }

    /// The `tgt_lang` of tokenizer_config.json.
    pub fn default_target(&self) -> Option<&str> {
        self.default_target.as_deref()
    }

    pub(crate) fn token(&self, code: &str) -> Result<u32> {
        let in_any_case = || self.tokens.iter().find(|(own, _)| own.eq_ignore_ascii_case(code)).map(|(_, id)| id);
        self.tokens.get(code).or_else(in_any_case).copied().with_context(|| self.unknown(code))
    }

    /// Lists first the codes that start as this one does, as `fra_Latn` for `fr`.
    fn unknown(&self, code: &str) -> String {
        let (code, start) = (String::from_iter(code.chars().take(40)), String::from_iter(code.chars().take(2)));
        let mut known = Vec::from_iter(self.tokens.keys().map(String::as_str));
        known.sort_by_key(|own| !own.starts_with(&start.to_lowercase()));
        let more = known.len().saturating_sub(LISTED_CODES);
        let listed = known[..known.len() - more].join(", ");
        let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
        format!("this model has no language {code:?}; it has {listed}{rest}")
    }
}
