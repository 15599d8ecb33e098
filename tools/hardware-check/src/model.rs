//! The models that are served and timed.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};
use shardwright_planner::{KvCacheDtype, ModelConfig, Quantization, Request};

const BF16_BYTES: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub name: &'static str,
    pub layers: u64,
    pub hidden: u64,
    /// The width of the MLP, or of each expert.
    pub intermediate: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    /// The number of experts, and the number that each token is routed to.
    pub experts: Option<(u64, u64)>,
}

pub const LLAMA_8B: Shape = Shape {
    name: "Llama-3.1-8B's shape",
    layers: 32,
    hidden: 4096,
    intermediate: 14336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    vocab: 128_256,
    experts: None,
};
/// But for its LM head, which is not tied here.
pub const LLAMA_1B: Shape =
    Shape { name: "Llama-3.2-1B's shape", layers: 16, hidden: 2048, intermediate: 8192, head_dim: 64, ..LLAMA_8B };
/// Only its MLP is timed, so the vocabulary is small.
pub const QWEN_EXPERTS: Shape = Shape {
    name: "Qwen3-30B-A3B's experts",
    hidden: 2048,
    intermediate: 768,
    kv_heads: 4,
    vocab: 1024,
    experts: Some((128, 8)),
    ..LLAMA_8B
};
pub const TINY: Shape = Shape {
    name: "A tiny Llama",
    layers: 2,
    hidden: 256,
    intermediate: 256,
    heads: 4,
    kv_heads: 1,
    head_dim: 64,
    vocab: 512,
    experts: None,
};
pub const TINY_EXPERTS: Shape = Shape { name: "Tiny experts", intermediate: 64, experts: Some((4, 2)), ..TINY };

/// The format of the weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Bf16,
    Int8,
    Int4,
    /// A scale for each row of the weights, and for each token.
    Fp8ByRow,
    /// A scale for each 128 × 128 weights, and for each 128 values of a token.
    Fp8ByBlock,
    Nvfp4,
    /// As in gpt-oss, only the experts have it.
    Mxfp4,
}

/// Some layers of a model, as the planner takes them.
pub struct Sample {
    pub name: String,
    pub config: ModelConfig,
    pub request: Request,
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Model {
    pub shape: Shape,
    pub format: Format,
}

impl Format {
    pub const PROFILED: [Self; 3] = [Self::Bf16, Self::Int8, Self::Int4];

    /// For a format that comes with a checkpoint.
    pub fn quantization_config(self) -> Option<Value> {
        match self {
            Self::Bf16 | Self::Int8 | Self::Int4 => None,
            // Both have the same memory layout, and differ only in which scales are equal.
            Self::Fp8ByRow | Self::Fp8ByBlock => Some(json!({"quant_method": "fp8"})),
            Self::Nvfp4 => Some(json!({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]})),
            Self::Mxfp4 => Some(json!({"quant_method": "mxfp4"})),
        }
    }
}

impl Display for Format {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Fp8ByRow => "FP8 by row",
            Self::Fp8ByBlock => "FP8 by block",
            Self::Nvfp4 => "NVFP4",
            Self::Mxfp4 => "MXFP4",
        })
    }
}

impl Model {
    /// Its first `layers` layers. In any format but bf16, their KV cache is in FP8.
    pub fn sample(self, layers: u64) -> Result<Sample> {
        let (mut config, mut request) = (Shape { layers, ..self.shape }.config(), Request::default());
        if let Some(quantization) = self.format.quantization_config() {
            config["quantization_config"] = quantization;
        }
        request.quantization = match self.format {
            Format::Int8 => Some(Quantization::Int8),
            Format::Int4 => Some(Quantization::Int4),
            _ => None,
        };
        if self.format != Format::Bf16 {
            request.kv_cache_dtype = KvCacheDtype::Fp8;
        }
        let config = ModelConfig::parse(&config.to_string())?;
        Ok(Sample { name: self.to_string(), config, request, format: self.format })
    }
}

impl Display for Model {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{} in {}", self.shape.name, self.format)
    }
}

impl Shape {
    pub fn with_format(self, format: Format) -> Model {
        Model { shape: self, format }
    }

    /// A dense model whose MLP does as much arithmetic as a token's chosen experts.
    pub fn dense_equivalent(self) -> Self {
        let intermediate = self.intermediate * self.experts.map_or(1, |(_, chosen)| chosen);
        Self { name: "A dense MLP", intermediate, experts: None, ..self }
    }

    pub fn config(&self) -> Value {
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
            "num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "head_dim": self.head_dim,
            "vocab_size": self.vocab, "tie_word_embeddings": false, "eos_token_id": 0,
            "max_position_embeddings": 131_072, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5,
        });
        if let Some((count, chosen)) = self.experts {
            (config["architectures"], config["model_type"]) = (json!(["MixtralForCausalLM"]), json!("mixtral"));
            (config["num_local_experts"], config["num_experts_per_tok"]) = (count.into(), chosen.into());
        }
        config
    }

    /// Writes the config and a tokenizer, but no weights. Every token is a word, so replies decode normally.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let vocab: Map<String, Value> = (0..self.vocab).map(|id| (format!("w{id}"), id.into())).collect();
        let tokenizer = json!({"version": "1.0", "model": {"type": "WordLevel", "unk_token": "w0", "vocab": vocab}});
        std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
        Ok(std::fs::write(folder.join("config.json"), self.config().to_string())?)
    }

    /// The minimum bytes that a step reads: every matrix but the embedding, and the KV cache of `context` tokens.
    pub fn step_bytes(&self, context: u64) -> u64 {
        let kv_cache = context * self.layers * 2 * self.kv_heads * self.head_dim;
        BF16_BYTES * (self.layer_weights() + self.vocab * self.hidden + kv_cache)
    }

    /// The FLOPs of the layers' matrix products and of causal attention.
    pub fn prefill_flops(&self, tokens: u64) -> u64 {
        2 * tokens * (self.layer_weights() + tokens * self.layers * self.heads * self.head_dim)
    }

    fn layer_weights(&self) -> u64 {
        self.layers * self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_full_size_is_that_of_the_published_model() {
        let published = ModelConfig::parse(include_str!("../../../planner/tests/configs/llama-3.1-8b.json")).unwrap();
        assert_eq!(ModelConfig::parse(&LLAMA_8B.config().to_string()).unwrap().parameters(), published.parameters());
        let embedding_and_norms = LLAMA_8B.hidden * (LLAMA_8B.vocab + 2 * LLAMA_8B.layers + 1);
        assert_eq!(LLAMA_8B.step_bytes(0), BF16_BYTES * (published.parameters() - embedding_and_norms));
    }
}
