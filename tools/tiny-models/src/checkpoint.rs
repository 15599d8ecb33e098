//! Small random Llama checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
pub use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::tokenizer::{self, VOCAB};

const HIDDEN: usize = 96;
const INTERMEDIATE: usize = 200;
const LAYERS: usize = 2;
const HEADS: usize = 16;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 16;

/// The weights are large enough to make attention and the logits peaked, so that a wrong mask or
/// RoPE changes the output. Every format holds them exactly, so one reference serves all.
#[derive(Clone)]
pub struct TinyModel {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
    /// Tensors that are already encoded, such as quantised ones. They go into the first file.
    pub raw: BTreeMap<String, RawTensor>,
    pub tokenizer: Value,
    /// What `tokenizer_config.json` holds.
    pub settings: Value,
    /// Further JSON files, such as `generation_config.json`, by their paths.
    pub other_files: BTreeMap<String, Value>,
    pub dtype: Dtype,
    /// The number of safetensors files. With more than one, an index is written too.
    pub files: usize,
}

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

#[derive(Clone)]
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub(crate) fn random(random: &mut fastrand::Rng, shape: &[usize], middle: f32, spread: f32) -> Self {
        let value = |_| middle + spread * f32::from(random.i8(-32..=32)) / 32.0;
        Self { shape: shape.to_vec(), values: (0..shape.iter().product()).map(value).collect() }
    }
}

impl Default for TinyModel {
    fn default() -> Self {
        let mut random = fastrand::Rng::with_seed(7);
        let mut tensors = BTreeMap::new();
        let mut add = |name: &str, shape: &[usize], middle: f32, spread: f32| {
            tensors.insert(format!("{name}.weight"), Tensor::random(&mut random, shape, middle, spread));
        };
        add("model.embed_tokens", &[VOCAB, HIDDEN], 0.0, 0.5);
        add("model.norm", &[HIDDEN], 1.0, 0.5);
        add("lm_head", &[VOCAB, HIDDEN], 0.0, 0.5);
        for layer in 0..LAYERS {
            let name = |part| format!("model.layers.{layer}.{part}");
            add(&name("input_layernorm"), &[HIDDEN], 1.0, 0.5);
            add(&name("self_attn.q_proj"), &[HEADS * HEAD_DIM, HIDDEN], 0.0, 0.25);
            add(&name("self_attn.k_proj"), &[KV_HEADS * HEAD_DIM, HIDDEN], 0.0, 0.25);
            add(&name("self_attn.v_proj"), &[KV_HEADS * HEAD_DIM, HIDDEN], 0.0, 0.25);
            add(&name("self_attn.o_proj"), &[HIDDEN, HEADS * HEAD_DIM], 0.0, 0.0625);
            add(&name("post_attention_layernorm"), &[HIDDEN], 1.0, 0.5);
            add(&name("mlp.gate_proj"), &[INTERMEDIATE, HIDDEN], 0.0, 0.25);
            add(&name("mlp.up_proj"), &[INTERMEDIATE, HIDDEN], 0.0, 0.25);
            add(&name("mlp.down_proj"), &[HIDDEN, INTERMEDIATE], 0.0, 0.0625);
        }
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
            "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "num_hidden_layers": LAYERS, "vocab_size": VOCAB,
            "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM,
            "max_position_embeddings": 256, "rope_theta": 1000.0, "rms_norm_eps": 0.001, "eos_token_id": 2,
        });
        Self {
            config,
            tensors,
            raw: BTreeMap::new(),
            tokenizer: tokenizer::tokenizer(),
            settings: tokenizer::settings(),
            other_files: BTreeMap::new(),
            dtype: Dtype::BF16,
            files: 1,
        }
    }
}

impl TinyModel {
    /// As Llama 3.2 is: tied embeddings, and llama3 RoPE.
    pub fn llama3() -> Self {
        let scaling = json!({
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        });
        let mut model = Self::default().with("tie_word_embeddings", true).with("rope_scaling", scaling);
        model.tensors.remove("lm_head.weight");
        model
    }

    /// Answers a prompt that ends in a colon with `pieces`, each a token of its own, and then ends.
    pub fn reciting(pieces: &[&str], special: &[&str]) -> Self {
        let mut model = Self::default().with("max_position_embeddings", 4096);
        // The layers add nothing, so copying token A's embedding into row B of the head makes B follow A.
        let layers = model.tensors.iter_mut().filter(|(name, _)| name.contains("proj") || name.contains("lm_head"));
        layers.for_each(|(_, tensor)| tensor.values.fill(0.0));
        model.also_reciting(b':', pieces, special)
    }

    /// Gives a reciting model other pieces to say after the character `cue`.
    pub fn also_reciting(mut self, cue: u8, pieces: &[&str], special: &[&str]) -> Self {
        let tokens = tokenizer::add_tokens(&mut self.tokenizer, pieces, special);
        for pair in [&[tokenizer::byte(cue)], &tokens[..], &[tokenizer::END]].concat().windows(2) {
            let embedding = self.values("model.embed_tokens.weight")[pair[0] * HIDDEN..][..HIDDEN].to_vec();
            let row = &mut self.values("lm_head.weight")[pair[1] * HIDDEN..][..HIDDEN];
            row.iter_mut().zip(embedding).for_each(|(weight, value)| *weight += value);
        }
        self
    }

    /// Changes the config, and not the weights.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config[field] = value.into();
        self
    }

    pub fn with_file(mut self, name: &str, contents: Value) -> Self {
        self.other_files.insert(name.to_owned(), contents);
        self
    }

    pub fn values(&mut self, tensor: &str) -> &mut [f32] {
        &mut self.tensors.get_mut(tensor).unwrap().values
    }

    pub fn in_folder(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        self.write(folder.path());
        folder
    }

    pub fn write(&self, folder: impl AsRef<Path>) {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).unwrap();
        let write = |name: &str, contents: &[u8]| std::fs::write(folder.join(name), contents).unwrap();
        write("config.json", self.config.to_string().as_bytes());
        write("tokenizer.json", self.tokenizer.to_string().as_bytes());
        write("tokenizer_config.json", self.settings.to_string().as_bytes());
        for (name, contents) in &self.other_files {
            std::fs::create_dir_all(folder.join(name).with_file_name("")).unwrap();
            write(name, contents.to_string().as_bytes());
        }

        let mut weight_map = Map::new();
        for index in 0..self.files {
            let file =
                if self.files == 1 { "model.safetensors".to_owned() } else { format!("model-{index}.safetensors") };
            let own = self.tensors.iter().skip(index).step_by(self.files);
            let as_raw = |Tensor { shape, values }: &Tensor| RawTensor {
                dtype: self.dtype,
                shape: shape.clone(),
                bytes: encode(self.dtype, values),
            };
            let raw = self.raw.iter().filter(|_| index == 0).map(|(name, raw)| (name, raw.clone()));
            let encoded: Vec<_> = own.map(|(name, tensor)| (name, as_raw(tensor))).chain(raw).collect();
            let views = encoded
                .iter()
                .map(|(name, raw)| (name, TensorView::new(raw.dtype, raw.shape.clone(), &raw.bytes).unwrap()));
            write(&file, &safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap());
            weight_map.extend(encoded.iter().map(|(name, _)| (name.to_string(), json!(file))));
        }
        if self.files > 1 {
            write("model.safetensors.index.json", json!({"weight_map": weight_map}).to_string().as_bytes());
        }
    }
}

pub(crate) fn encode(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    match dtype {
        Dtype::BF16 => values.iter().flat_map(|value| bf16::from_f32(*value).to_le_bytes()).collect(),
        Dtype::F16 => values.iter().flat_map(|value| f16::from_f32(*value).to_le_bytes()).collect(),
        _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    }
}
