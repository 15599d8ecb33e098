//! Turns off a model's cache of words, which long words would fill with 80 MB for each thread.
//!
//! A tokenizer lends its model only to be read, and a copy of XLM-RoBERTa's takes 250 MB. So the cache is turned off
//! before the model enters the tokenizer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, Token,
    Tokenizer, TokenizerImpl,
};

pub fn tokenizer(model: impl Into<ModelWrapper>) -> Tokenizer {
    Tokenizer::new(Uncached::from(model.into()))
}

pub fn parse(json: &str) -> serde_json::Result<Tokenizer> {
    type Parsed = TokenizerImpl<Uncached, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    serde_json::from_str::<Parsed>(json).map(Tokenizer::from)
}

#[derive(Deserialize)]
#[serde(from = "ModelWrapper")]
struct Uncached(ModelWrapper);

impl From<ModelWrapper> for Uncached {
    fn from(mut model: ModelWrapper) -> Self {
        model.resize_cache(0);
        Self(model)
    }
}

impl From<Uncached> for ModelWrapper {
    fn from(model: Uncached) -> Self {
        model.0
    }
}

impl Model for Uncached {
    type Trainer = <ModelWrapper as Model>::Trainer;

    fn tokenize(&self, text: &str) -> Result<Vec<Token>> {
        self.0.tokenize(text)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.0.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(folder, prefix)
    }

    fn get_trainer(&self) -> Self::Trainer {
        self.0.get_trainer()
    }
}
