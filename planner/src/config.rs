use serde_json::{Map, Value, json};

use crate::family::Family;
use crate::fields::{ConfigError, Fields};
use crate::tensors::Tensors;
use crate::{
    Activation, Bytes, Dtype, EXPERT_RUN, Experts, KvCacheDtype, Matrix, Quantization, Rope, Scheme, Shard, Sliding,
    Weights,
};

// Far above any real model, and low enough that no tensor's size can overflow.
const MAX_HIDDEN: u64 = 1 << 17;
const MAX_INTERMEDIATE: u64 = 1 << 20;
const MAX_EXPERT_WIDTH: u64 = 1 << 17;
const MAX_LAYERS: u64 = 1 << 10;
const MAX_HEADS: u64 = 1 << 10;
const MAX_VOCAB: u64 = 1 << 22;
const MAX_POSITIONS: u64 = 1 << 24;
/// The attention kernels keep one head in a warp's registers.
const MAX_HEAD_DIM: u64 = 256;

/// The shape of a model that the runtime can run. Only [`ModelConfig::parse`] makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    pub hidden: u64,
    /// The width of the MLP, or of one expert.
    pub intermediate: u64,
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub max_positions: u64,
    pub norm_epsilon: f32,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    pub embedding_scale: f32,
    /// Multiplies the products of queries and keys.
    pub attention_scale: f32,
    /// That of the layers that do not [slide](Self::sliding_at).
    pub rope: Rope,
    pub sliding: Option<Sliding>,
    pub activation: Activation,
    pub experts: Option<Experts>,
    pub tied_embeddings: bool,
    pub dtype: Dtype,
    /// The checkpoint is f32, and is narrowed to `dtype` while loading.
    pub stored_as_f32: bool,
    /// Set if the checkpoint is quantised.
    pub scheme: Option<Scheme>,
    /// These two are the request's, in the model of a [`Plan`](crate::Plan).
    pub quantization: Option<Quantization>,
    pub kv_cache_dtype: KvCacheDtype,
    pub(crate) tensors: &'static Tensors,
}

impl ModelConfig {
    /// Reads `config.json` as transformers 4 or 5 writes it. Absent fields take transformers' defaults.
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        let object: Map<String, Value> = serde_json::from_str(json.trim_start_matches('\u{feff}'))
            .map_err(|error| ConfigError::Syntax(error.to_string()))?;
        let file = Fields::new(&object);
        let family = Family::of(&file)?;
        let defaults = (family.defaults)();
        let fields = match family.section {
            Some(section) => file.nested(section)?.ok_or_else(|| file.missing(section))?.or(&defaults),
            None => file.clone().or(&defaults),
        };
        let mut model = Self::as_llama(family, &file, &fields)?;
        (family.adjust)(&fields, &mut model)?;
        if model.experts.is_some() {
            check_expert_shape(&fields, family)?;
        }
        if let Some(problem) = model.scheme.and(model.packing_problem()) {
            return Err(file.unsupported("quantization_config", problem));
        }
        Ok(model)
    }

    /// What all families share. `fields` are those of the text model, and `file` is the whole config.
    fn as_llama(family: &'static Family, file: &Fields, fields: &Fields) -> Result<Self, ConfigError> {
        fields.refuse_unless("attention_bias", json!(false))?;
        fields.refuse_unless("mlp_bias", json!(false))?;
        let hidden = fields.required_count("hidden_size", MAX_HIDDEN)?;
        let heads = fields.required_count("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("({kv_heads}) must divide `num_attention_heads` ({heads})");
            return Err(fields.invalid("num_key_value_heads", problem));
        }
        let head_dim = head_dim(fields, hidden, heads)?;
        let max_positions = fields.required_count("max_position_embeddings", MAX_POSITIONS)?;
        let rope = (family.rope)(fields, head_dim)?;
        let tied_embeddings = file.flag("tie_word_embeddings")?.or(fields.flag("tie_word_embeddings")?);
        let (dtype, stored_as_f32) = dtype(file)?.or(dtype(fields)?).unwrap_or((Dtype::Bf16, false));
        Ok(Self {
            hidden,
            intermediate: fields.required_count(family.width_field, MAX_INTERMEDIATE)?,
            layers: fields.required_count("num_hidden_layers", MAX_LAYERS)?,
            heads,
            kv_heads,
            head_dim,
            vocab: fields.required_count("vocab_size", MAX_VOCAB)?,
            max_positions: rope.reach.unwrap_or(0).clamp(max_positions, MAX_POSITIONS),
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            norm_offset: 0.0,
            embedding_scale: 1.0,
            attention_scale: (head_dim as f32).sqrt().recip(),
            rope,
            sliding: None,
            activation: activation(fields, family.activation_field)?,
            experts: None,
            tied_embeddings: tied_embeddings.unwrap_or(false),
            dtype,
            stored_as_f32,
            scheme: Scheme::parse(file)?,
            quantization: None,
            kv_cache_dtype: KvCacheDtype::Auto,
            tensors: &family.tensors,
        })
    }

    /// None if the layer attends to the whole context.
    pub fn sliding_at(&self, layer: u64) -> Option<&Sliding> {
        self.sliding.as_ref().filter(|sliding| sliding.layers[layer as usize])
    }

    /// Those that are served, which leaves out a vision tower.
    pub fn parameters(&self) -> u64 {
        Weights::new(self, &Shard::new(self, 0, 1)).matrices().map(|matrix| matrix.rows * matrix.columns).sum()
    }

    /// The size of the weight files, which is what a download needs on disk.
    pub fn checkpoint_bytes(&self) -> Bytes {
        let float = Bytes(if self.stored_as_f32 { 4 } else { Dtype::BYTES });
        let stored = |matrix: Matrix| match matrix.packing.filter(|_| self.scheme.is_some()) {
            // Our grids take about as much as the file's scales and zero points. A little is added for its other lists.
            Some(_) => Bytes(matrix.region.bytes + matrix.region.bytes / 64),
            None => float * matrix.rows * matrix.columns,
        };
        let whole = Weights::new(self, &Shard::new(self, 0, 1));
        float * self.tensors.unused_parameters + whole.matrices().map(stored).sum()
    }

    /// Every rank needs a query head, a part of the MLP and a vocabulary row of its own.
    pub fn max_shards(&self) -> u32 {
        self.heads.min(self.intermediate / self.least_mlp_part()).min(self.vocab) as u32
    }

    pub(crate) fn least_mlp_part(&self) -> u64 {
        let unpacked = if self.experts.is_some() { EXPERT_RUN } else { 1 };
        self.layer_packing(self.intermediate).map_or(unpacked, |packing| packing.group)
    }
}

fn check_expert_shape(fields: &Fields, family: &Family) -> Result<(), ConfigError> {
    for field in ["hidden_size", family.width_field] {
        if !fields.required_count(field, MAX_EXPERT_WIDTH)?.is_multiple_of(EXPERT_RUN) {
            return Err(fields.unsupported(field, format!("with experts, multiples of {EXPERT_RUN}")));
        }
    }
    Ok(())
}

fn activation(fields: &Fields, field: &str) -> Result<Activation, ConfigError> {
    match fields.text(field)? {
        None | Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu_pytorch_tanh") => Ok(Activation::GeluTanh),
        Some(_) => Err(fields.unsupported(field, "silu, gelu_pytorch_tanh")),
    }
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

/// The format to load, and whether the checkpoint is f32.
fn dtype(fields: &Fields) -> Result<Option<(Dtype, bool)>, ConfigError> {
    let field = fields.either("dtype", "torch_dtype");
    match fields.text(field)? {
        None => Ok(None),
        Some("bfloat16") => Ok(Some((Dtype::Bf16, false))),
        Some("float16") => Ok(Some((Dtype::F16, false))),
        Some("float32") => Ok(Some((Dtype::Bf16, true))),
        Some(_) => Err(fields.unsupported(field, "bfloat16, float16, float32")),
    }
}
