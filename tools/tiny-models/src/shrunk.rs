//! Checkpoints that transformers wrote from shrunk copies of published configs, made again from their manifests.
//!
//! `tests/reference/shrunk.py` writes the manifests, and `shrunk_weights.py` beside it has the same generator.

use std::collections::BTreeMap;

use half::bf16;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::checkpoint::{Dtype, RawTensor, Tensor, TinyModel};

macro_rules! manifests {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../manifests/", $name, ".json")))),*] };
}

const MANIFESTS: &[(&str, &str)] = manifests!(
    "qwen3-next" "qwen3.5" "qwen3.5-moe" "gemma4-moe" "gemma4-e2b" "gemma4-12b" "gpt-oss" "ministral3" "mistral3"
    "qwen2.5-vl" "qwen3-vl" "qwen3-vl-moe" "kimi-k2.5" "glm4-moe" "minimax-m2" "deepseek-v3"
    "deepseek-v3-plain-queries" "glm4-moe-lite" "nemotron-h" "nemotron-h-latent" "gemma2" "granite" "olmo3"
);

#[derive(Deserialize)]
struct Manifest {
    config: Value,
    saved_config: Value,
    /// By patterns of names, such as `layers.{0,2}.norm.weight`.
    tensors: BTreeMap<String, Recipe>,
    /// Tensors that published checkpoints have, and transformers skips.
    skipped: BTreeMap<String, Recipe>,
}

#[derive(Deserialize)]
pub(crate) struct Recipe {
    dtype: Dtype,
    pub shape: Vec<usize>,
    middle: f32,
    spread: f32,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    MANIFESTS.iter().map(|(name, _)| *name)
}

/// With the config in its published form. Tensors in float32 are among the raw ones.
pub fn shrunk(name: &str) -> TinyModel {
    let manifest = Manifest::of(name);
    from_recipes(manifest.config, manifest.tensors.iter().chain(&manifest.skipped))
}

pub(crate) fn from_recipes<'a>(config: Value, recipes: impl Iterator<Item = (&'a String, &'a Recipe)>) -> TinyModel {
    let mut model = TinyModel { config, tensors: BTreeMap::new(), ..TinyModel::default() };
    for (pattern, recipe) in recipes {
        for name in expanded(pattern) {
            let (shape, values) = (recipe.shape.clone(), recipe.values(&name));
            if recipe.dtype == Dtype::F32 {
                let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                model.raw.insert(name, RawTensor { dtype: Dtype::F32, shape, bytes });
            } else {
                model.tensors.insert(name, Tensor { shape, values });
            }
        }
    }
    model
}

/// The config as transformers 5 saves it.
pub fn saved_config(name: &str) -> Value {
    Manifest::of(name).saved_config
}

impl Manifest {
    fn of(name: &str) -> Self {
        serde_json::from_str(manifest_text(name)).unwrap()
    }
}

fn manifest_text(name: &str) -> &'static str {
    MANIFESTS.iter().find(|(own, _)| *own == name).unwrap_or_else(|| panic!("no manifest for {name}")).1
}

impl Recipe {
    /// SplitMix64, seeded by the name's SHA-256, picks one of 65 even steps for each value.
    pub fn values(&self, name: &str) -> Vec<f32> {
        let seed = u64::from_le_bytes(Sha256::digest(name)[..8].try_into().unwrap());
        let value = |index: u64| {
            let bits = seed.wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
            let value = self.middle + self.spread * (((bits ^ bits >> 31) % 65) as f32 / 32.0 - 1.0);
            if self.dtype == Dtype::F32 { value } else { bf16::from_f32(value).to_f32() }
        };
        (1..=self.shape.iter().product::<usize>() as u64).map(value).collect()
    }
}

/// Expands braces, as a shell does.
pub(crate) fn expanded(pattern: &str) -> Vec<String> {
    let Some((head, rest)) = pattern.split_once('{') else { return vec![pattern.to_owned()] };
    let (choices, tail) = rest.split_once('}').unwrap();
    choices.split(',').flat_map(|choice| expanded(&format!("{head}{choice}{tail}"))).collect()
}

#[cfg(test)]
mod tests {
    use safetensors::SafeTensors;

    use super::*;

    #[test]
    fn every_checkpoint_has_the_tensors_that_transformers_wrote() {
        for name in names() {
            let file = std::fs::read(shrunk(name).in_folder().path().join("model.safetensors")).unwrap();
            let mut tensors = BTreeMap::from_iter(SafeTensors::deserialize(&file).unwrap().tensors());
            for skipped in Manifest::of(name).skipped.keys().flat_map(|pattern| expanded(pattern)) {
                tensors.remove(&skipped).unwrap();
            }
            let mut digest = Sha256::new();
            for (name, tensor) in tensors {
                digest.update(format!("{name}{:?}", tensor.shape()));
                match tensor.dtype() {
                    Dtype::F32 => digest.update(tensor.data()),
                    _ => digest.update(Vec::from_iter(tensor.data().chunks(2).flat_map(|two| [0, 0, two[0], two[1]]))),
                }
            }
            let manifest: Value = serde_json::from_str(manifest_text(name)).unwrap();
            assert_eq!(format!("{:x}", digest.finalize()), manifest["sha256"], "{name}");
        }
    }
}
