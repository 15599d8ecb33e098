use serde_json::{Map, Value};

use crate::fields::{ConfigError, Fields};
use crate::{Bytes, Rope, Shard, Weights};

// Far above any real model, and low enough that no tensor's size can overflow.
const MAX_HIDDEN: u64 = 1 << 17;
const MAX_INTERMEDIATE: u64 = 1 << 20;
const MAX_LAYERS: u64 = 1 << 10;
const MAX_HEADS: u64 = 1 << 10;
const MAX_VOCAB: u64 = 1 << 22;
const MAX_POSITIONS: u64 = 1 << 24;
/// The attention kernels keep one head in a warp's registers.
const MAX_HEAD_DIM: u64 = 256;

/// The 16-bit format of the weights and the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bf16,
    F16,
}

impl Dtype {
    pub const BYTES: u64 = 2;

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

/// The shape of a model that the runtime can run. Only [`ModelConfig::parse`] makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    pub hidden: u64,
    pub intermediate: u64,
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub max_positions: u64,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub tied_embeddings: bool,
    pub dtype: Dtype,
    /// The checkpoint is f32, and is narrowed to `dtype` while loading.
    pub stored_as_f32: bool,
}

impl ModelConfig {
    /// Reads `config.json` as transformers 4 or 5 writes it. Absent fields take transformers' defaults.
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        let object: Map<String, Value> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| ConfigError::Syntax(error.to_string()))?;
        let fields = Fields::new(&object);
        check_architecture(&fields)?;
        check_features(&fields)?;

        let hidden = fields.required_count("hidden_size", MAX_HIDDEN)?;
        let heads = fields.required_count("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("({kv_heads}) must divide `num_attention_heads` ({heads})");
            return Err(fields.invalid("num_key_value_heads", problem));
        }
        let (dtype, stored_as_f32) = dtype(&fields)?;
        Ok(Self {
            hidden,
            intermediate: fields.required_count("intermediate_size", MAX_INTERMEDIATE)?,
            layers: fields.required_count("num_hidden_layers", MAX_LAYERS)?,
            heads,
            kv_heads,
            head_dim: head_dim(&fields, hidden, heads)?,
            vocab: fields.required_count("vocab_size", MAX_VOCAB)?,
            max_positions: fields.count("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(2048),
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::parse(&fields)?,
            tied_embeddings: fields.flag("tie_word_embeddings")?.unwrap_or(false),
            dtype,
            stored_as_f32,
        })
    }

    pub fn parameters(&self) -> u64 {
        let whole = Weights::new(self, &Shard::new(self, 0, 1));
        whole.slices().map(|slice| slice.shape.iter().product::<u64>()).sum()
    }

    /// The size of the weight files, which is what a download needs on disk.
    pub fn checkpoint_bytes(&self) -> Bytes {
        Bytes(self.parameters()) * if self.stored_as_f32 { 4 } else { Dtype::BYTES }
    }

    /// Every rank needs a query head, an MLP column and a vocabulary row of its own.
    pub fn max_shards(&self) -> u32 {
        self.heads.min(self.intermediate).min(self.vocab) as u32
    }
}

fn check_architecture(fields: &Fields) -> Result<(), ConfigError> {
    let model_type = fields.text("model_type")?;
    match fields.get("architectures") {
        Some(Value::Array(names)) if names.iter().any(|name| name == "LlamaForCausalLM") => {}
        Some(_) => return Err(fields.unsupported("architectures", "[\"LlamaForCausalLM\"]")),
        None if model_type.is_none() => return Err(fields.missing("architectures")),
        None => {}
    }
    match model_type {
        None | Some("llama") => Ok(()),
        Some(_) => Err(fields.unsupported("model_type", "llama")),
    }
}

/// Refuses what would change the output if it were ignored.
fn check_features(fields: &Fields) -> Result<(), ConfigError> {
    if fields.get("quantization_config").is_some() {
        return Err(fields.unsupported("quantization_config", "unquantised checkpoints"));
    }
    if !matches!(fields.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(fields.unsupported("hidden_act", "silu"));
    }
    for bias in ["attention_bias", "mlp_bias"] {
        if fields.flag(bias)? == Some(true) {
            return Err(fields.unsupported(bias, "false"));
        }
    }
    Ok(())
}

fn head_dim(fields: &Fields, hidden: u64, heads: u64) -> Result<u64, ConfigError> {
    let head_dim = match fields.count("head_dim", MAX_HEAD_DIM)? {
        Some(stated) => stated,
        None if hidden.is_multiple_of(heads) => hidden / heads,
        None => {
            let problem = format!("({heads}) must divide `hidden_size` ({hidden}) when `head_dim` is not set");
            return Err(fields.invalid("num_attention_heads", problem));
        }
    };
    if head_dim > MAX_HEAD_DIM || !head_dim.is_multiple_of(2) {
        let problem = format!(
            "(by default `hidden_size` / `num_attention_heads`) must be even and at most {MAX_HEAD_DIM}, not {head_dim}"
        );
        return Err(fields.invalid("head_dim", problem));
    }
    Ok(head_dim)
}

fn dtype(fields: &Fields) -> Result<(Dtype, bool), ConfigError> {
    let field = if fields.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    match fields.text(field)? {
        Some("bfloat16") | None => Ok((Dtype::Bf16, false)),
        Some("float16") => Ok((Dtype::F16, false)),
        Some("float32") => Ok((Dtype::Bf16, true)),
        Some(_) => Err(fields.unsupported(field, "bfloat16, float16, float32")),
    }
}
