//! Models with draft heads, made again from the manifests that `tests/reference/heads.py` writes.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::checkpoint::{Dtype, Tensor, TinyModel};
use crate::quantized::raw;
use crate::shrunk::{Recipe, from_recipes};
use crate::tokenizer::VOCAB;

/// Each has a layer for multi-token prediction.
pub const MTP: [&str; 7] =
    ["deepseek-v3", "glm4-moe", "glm4-moe-lite", "qwen3-next", "qwen3.5", "qwen3.5-moe", "nemotron-h"];
pub const EAGLE3: [&str; 5] =
    ["eagle3", "eagle3-narrow", "eagle3-specforge", "eagle3-whole-vocabulary", "eagle3-speculators"];

const MANIFESTS: &str = include_str!("../manifests/heads.json");

#[derive(Deserialize)]
struct Manifest {
    config: Value,
    /// The only rows of `lm_head` that are not zero. They add up to zero, so one of them has the largest logit.
    winners: [usize; 3],
    tensors: BTreeMap<String, Recipe>,
    /// The model that an EAGLE-3 head drafts for.
    target: Option<String>,
    /// The tokens that it scores, if not all.
    vocabulary: Option<Vec<i64>>,
}

#[derive(Clone)]
pub struct WithHead {
    pub model: TinyModel,
    /// None if the head is in the model's own checkpoint.
    pub eagle3: Option<TinyModel>,
}

pub fn with_head(name: &str) -> WithHead {
    let all: BTreeMap<String, Manifest> = serde_json::from_str(MANIFESTS).unwrap();
    match &all[name].target {
        Some(target) => WithHead { model: all[target].checkpoint(), eagle3: Some(all[name].checkpoint()) },
        None => WithHead { model: all[name].checkpoint(), eagle3: None },
    }
}

impl Manifest {
    fn checkpoint(&self) -> TinyModel {
        let mut model = from_recipes(self.config.clone(), self.tensors.iter());
        let Tensor { shape, values } = model.tensors.get_mut("lm_head.weight").unwrap();
        let drawn = std::mem::replace(values, vec![0.0; shape[0] * shape[1]]);
        for column in 0..shape[1] {
            let [first, second, third] = self.winners.map(|row| row * shape[1] + column);
            (values[first], values[second]) = (drawn[first], drawn[second]);
            values[third] = -drawn[first] - drawn[second];
        }
        if let Some(tokens) = &self.vocabulary {
            let offsets = (0..).zip(tokens).flat_map(|(own, token): (i64, _)| (token - own).to_le_bytes());
            let are_scored = (0..).map(|token| u8::from(tokens.contains(&token)));
            model.raw.insert("d2t".to_owned(), raw(Dtype::I64, &[tokens.len()], offsets));
            model.raw.insert("t2d".to_owned(), raw(Dtype::BOOL, &[VOCAB], are_scored));
        }
        model
    }
}

impl WithHead {
    /// An EAGLE-3 head has no tokenizer. Its authors publish theirs in float16, and pickled.
    pub fn eagle3_in_folder(&self) -> Option<TempDir> {
        let head = self.eagle3.as_ref()?;
        let folder = head.in_folder();
        let remove = |name| std::fs::remove_file(folder.path().join(name)).unwrap();
        ["tokenizer.json", "tokenizer_config.json"].into_iter().for_each(remove);
        if head.config["torch_dtype"] == "float16" {
            remove("model.safetensors");
            std::fs::write(folder.path().join("pytorch_model.bin"), head.pickled(Dtype::F16, "", &[])).unwrap();
        }
        Some(folder)
    }
}
