//! Looks up single tokens: their bytes, their display strings, and whether they are special.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use shardwright_engine::ThoughtMarkers;
use tokenizers::{AddedToken, Tokenizer};

use crate::cleanup::Cleanup;
use crate::segmenter::Segmenter;

pub struct Vocabulary {
    pub(super) tokenizer: Tokenizer,
    /// If there is one, it cuts the output's language into tokens, and `tokenizer` cannot.
    pub(super) segmenter: Option<Arc<Segmenter>>,
    pub(super) cleanup: Cleanup,
    added: HashMap<u32, AddedToken>,
    /// True for GPT-2's byte-level alphabet of 256 characters, and false for SentencePiece's notation.
    is_byte_level: bool,
    /// The model's vocabulary size, which may be padded beyond the tokenizer's.
    pub size: usize,
    /// An upper bound on the bytes of one token.
    pub longest_token: usize,
    /// The markers that were last asked for. A model has only one pair.
    pub(super) thought_markers: Mutex<Option<([String; 2], Arc<ThoughtMarkers>)>>,
}

impl Vocabulary {
    pub fn new(tokenizer: Tokenizer, size: usize) -> Self {
        let added = tokenizer.get_added_tokens_decoder().into_iter().collect();
        let decoder = serde_json::to_string(&tokenizer.get_decoder()).unwrap_or_default();
        let longest_token = tokenizer.get_vocab(true).keys().map(String::len).max().unwrap_or(1);
        Self {
            tokenizer,
            segmenter: None,
            cleanup: Cleanup::default(),
            added,
            is_byte_level: decoder.contains("\"ByteLevel\""),
            size,
            longest_token,
            thought_markers: Mutex::default(),
        }
    }

    /// Special tokens are included in the text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(self.cleanup.finish(self.decode_without_cleanup(tokens)?))
    }

    pub(super) fn decode_without_cleanup(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("cannot decode the tokens: {error}"))
    }

    /// Its text, if it is a special token.
    pub fn special(&self, token: u32) -> Option<&str> {
        self.added.get(&token).filter(|added| added.special).map(|added| added.content.as_str())
    }

    pub(super) fn special_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.added.keys().filter_map(|token| Some((*token, self.special(*token)?)))
    }

    pub(super) fn is_added(&self, token: u32) -> bool {
        self.added.contains_key(&token)
    }

    /// The token's bytes. An id in the vocabulary's padding has none.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        if let Some(added) = self.added.get(&token) {
            return added.content.clone().into_bytes();
        }
        let name = self.tokenizer.id_to_token(token).unwrap_or_default();
        if self.is_byte_level {
            return name.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| name.into_bytes());
        }
        let lone_byte = || u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
        lone_byte().map_or_else(|| name.replace('▁', " ").into_bytes(), |byte| vec![byte])
    }

    /// The token as a string. Invalid UTF-8 is written as `bytes:\x..`, as by OpenAI, so tokens stay distinct.
    pub fn token_str(&self, token: u32) -> String {
        String::from_utf8(self.bytes(token)).unwrap_or_else(|error| {
            error.as_bytes().iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}"))
        })
    }
}

/// Inverts GPT-2's byte alphabet: printable bytes map to themselves, and the others to code points from 256 up.
fn byte_of(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    match (letter as usize).checked_sub(256) {
        None => Some(letter as u8).filter(is_printable),
        Some(number) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(number),
    }
}
