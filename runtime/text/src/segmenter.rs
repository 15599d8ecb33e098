//! For tokenizers that cut text into pieces with one model, and take the pieces' ids from a separate vocab.json.

use std::collections::HashMap;

use tokenizers::{Encoding, Tokenizer};

pub struct Segmenter {
    /// Its own ids mean nothing to the model.
    pub tokenizer: Tokenizer,
    pub ids: HashMap<String, u32>,
    pub unknown: u32,
}

impl Segmenter {
    pub fn id(&self, piece: &str) -> u32 {
        self.ids.get(piece).copied().unwrap_or(self.unknown)
    }

    /// `encoding` is from this segmenter's tokenizer.
    pub fn ids(&self, encoding: &Encoding) -> Vec<u32> {
        encoding.get_tokens().iter().map(|piece| self.id(piece)).collect()
    }
}
