//! The parts that encoders and encoder-decoder models are built from.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::checkpoint::{Dtype, TinyModel};
use crate::vocabulary::Vocabulary;

/// The longest input of each of these models.
pub const MAX_LENGTH: usize = 160;
/// Three heads of 32, so that two shards are uneven, and each has whole groups of int8.
pub const HIDDEN: usize = 96;
pub const HEADS: usize = 3;
pub const INTERMEDIATE: usize = 192;

/// The spread of a column-parallel matrix, which makes attention peaked, and of a row-parallel one.
pub const WIDE: f32 = 0.25;
pub const NARROW: f32 = 0.0625;

impl TinyModel {
    /// A checkpoint in float32, with no tensors yet.
    pub(crate) fn empty(architecture: &str, model_type: &str, vocabulary: &Vocabulary) -> Self {
        Self {
            config: json!({"architectures": [architecture], "model_type": model_type, "torch_dtype": "float32"}),
            tensors: BTreeMap::new(),
            raw: BTreeMap::new(),
            tokenizer: vocabulary.tokenizer(),
            settings: json!({
                "tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": MAX_LENGTH,
                "unk_token": vocabulary.unknown, "pad_token": vocabulary.pad,
            }),
            other_files: BTreeMap::new(),
            dtype: Dtype::F32,
            files: 1,
        }
    }

    pub(crate) fn with_settings(mut self, fields: Value) -> Self {
        self.settings.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self
    }

    pub(crate) fn matrix(self, name: &str, shape: [usize; 2], spread: f32) -> Self {
        self.random(&format!("{name}.weight"), &shape, 0.0, spread)
    }

    /// A matrix and its bias.
    pub(crate) fn linear(self, name: &str, shape: [usize; 2], spread: f32) -> Self {
        self.matrix(name, shape, spread).random(&format!("{name}.bias"), &shape[..1], 0.0, 2.0 * spread)
    }

    pub(crate) fn norm(self, name: &str, width: usize) -> Self {
        self.random(&format!("{name}.weight"), &[width], 1.0, 0.5)
    }

    /// A norm and its bias.
    pub(crate) fn layer_norm(self, name: &str, width: usize) -> Self {
        self.norm(name, width).random(&format!("{name}.bias"), &[width], 0.0, 0.125)
    }

    pub(crate) fn renamed(mut self, rename: impl Fn(&str) -> String) -> Self {
        self.tensors = self.tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
        self
    }
}
