//! LoRA adapters that PEFT wrote, made again byte for byte from their manifest. `tests/reference/lora.py` writes that.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::{Dtype, Tensor, TinyModel, encode};
use crate::shrunk::{Recipe, expanded, shrunk};
use crate::{encoder_decoders, families, pooling, quantized};

#[derive(Clone)]
pub struct TinyAdapter {
    /// A folder that the `tiny-models` program writes, or a hub id.
    pub base: String,
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
    pub dtype: Dtype,
}

#[derive(Deserialize)]
struct Manifest {
    base: String,
    dtype: Dtype,
    config: Value,
    tensors: BTreeMap<String, Recipe>,
}

const MANIFESTS: &str = include_str!("../manifests/adapters.json");

pub fn adapter(name: &str) -> TinyAdapter {
    let mut all: BTreeMap<String, Manifest> = serde_json::from_str(MANIFESTS).unwrap();
    let Manifest { base, dtype, config, tensors: recipes } = all.remove(name).unwrap();
    let mut tensors = BTreeMap::new();
    for (pattern, recipe) in recipes {
        let tensor =
            |name: String| (name.clone(), Tensor { shape: recipe.shape.clone(), values: recipe.values(&name) });
        tensors.extend(expanded(&pattern).into_iter().map(tensor));
    }
    TinyAdapter { base, config, tensors, dtype }
}

impl TinyAdapter {
    /// The base must be a random checkpoint.
    pub fn base_model(&self) -> TinyModel {
        match self.base.split_once('/').unwrap_or(("", &self.base)) {
            ("", "tiny") => TinyModel::default(),
            ("", "tiny-llama3") => TinyModel::llama3(),
            ("families", name) => families::family(name),
            ("shrunk", name) => shrunk(name),
            ("quantized", name) => quantized::quantized(name),
            ("encoder-decoders", name) => encoder_decoders::encoder_decoder(name),
            ("embedders", name) => pooling::embedder(name),
            ("rerankers", name) => pooling::reranker(name),
            _ => panic!("{} is not a random checkpoint", self.base),
        }
    }

    /// Changes the config, and not the weights.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config[field] = value.into();
        self
    }

    pub fn write(&self, folder: impl AsRef<Path>) {
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.as_ref().join("adapter_config.json"), self.config.to_string()).unwrap();
        std::fs::write(folder.as_ref().join("adapter_model.safetensors"), self.safetensors()).unwrap();
    }

    fn safetensors(&self) -> Vec<u8> {
        let encoded = Vec::from_iter(self.tensors.values().map(|tensor| encode(self.dtype, &tensor.values)));
        let views = self.tensors.iter().zip(&encoded);
        let views =
            views.map(|((name, own), bytes)| (name, TensorView::new(self.dtype, own.shape.clone(), bytes).unwrap()));
        safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn every_file_is_the_one_that_peft_wrote() {
        for (name, manifest) in serde_json::from_str::<BTreeMap<String, Value>>(MANIFESTS).unwrap() {
            assert_eq!(format!("{:x}", Sha256::digest(adapter(&name).safetensors())), manifest["sha256"], "{name}");
        }
    }
}
