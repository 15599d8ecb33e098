//! What a file in `models/` is made of, and the config fields that many families read alike.

use std::num::NonZeroU32;

use serde_json::{Value, json};
use shardwright_ops::{
    Activation, EXPERT_RUN, MAX_CONV_WIDTH, MAX_EXPERTS, MAX_HEAD_DIM, MAX_STATE_DIM, Recurrence, RecurrentHeads,
    STATE_RUN,
};

use crate::fields::{Fields, Parsed};
use crate::parameter::{Axis, Parameter};
use crate::spec::{
    Dimensions, DraftHead, Experts, HeadKind, LayerNorm, LayerSpec, Mlp, ModelSpec, Norm, RmsNorm, Stack, TensorNames,
};

// Far above any real model, and low enough that no tensor's size can overflow.
pub const MAX_HIDDEN: u64 = 1 << 17;
pub const MAX_MLP_WIDTH: u64 = 1 << 20;
const MAX_EXPERT_WIDTH: u64 = 1 << 17;
pub const MAX_LAYERS: u64 = 1 << 10;
pub const MAX_HEADS: u64 = 1 << 10;
pub const MAX_VOCAB: u64 = 1 << 22;
pub const MAX_POSITIONS: u64 = 1 << 24;
/// Keeps the choices of the largest step countable in 32 bits.
const MAX_CHOSEN_EXPERTS: u64 = 256;

/// One model type of transformers.
pub struct Family {
    /// Its classes, as `architectures` names them.
    pub architectures: &'static [&'static str],
    pub model_type: &'static str,
    /// The object of `config.json` that describes the text model, if not the whole file. A file that lacks it may
    /// have the text model's fields itself, as Qwen2.5-VL's does.
    pub section: Option<&'static str>,
    /// What transformers assumes for the fields that a config leaves out.
    pub defaults: fn() -> Value,
    pub read: fn(&Fields) -> Parsed<ModelSpec>,
}

pub fn dimensions(config: &Fields) -> Parsed<Dimensions> {
    config.required_count("hidden_size", MAX_HIDDEN)?;
    let heads = config.required_count("num_attention_heads", MAX_HEADS)?;
    let kv_heads = config.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("({kv_heads}) must divide `num_attention_heads` ({heads})");
        return Err(config.invalid("num_key_value_heads", problem));
    }
    let head_dim = head_dim(config, "head_dim", ["hidden_size", "num_attention_heads"])?;
    Ok(Dimensions { heads, kv_heads, head_dim, ..without_heads(config)? })
}

pub fn without_heads(config: &Fields) -> Parsed<Dimensions> {
    Ok(Dimensions {
        hidden: config.required_count("hidden_size", MAX_HIDDEN)?,
        max_positions: config.required_count("max_position_embeddings", MAX_POSITIONS)?,
        layers: config.required_count("num_hidden_layers", MAX_LAYERS)?,
        vocab: config.required_count("vocab_size", MAX_VOCAB)?,
        ..Dimensions::default()
    })
}

/// The size that `field` states, or else the quotient of the other two fields.
pub fn head_dim(config: &Fields, field: &str, [hidden_field, heads_field]: [&str; 2]) -> Parsed<u64> {
    let (hidden, heads) =
        (config.required_count(hidden_field, MAX_HIDDEN)?, config.required_count(heads_field, MAX_HEADS)?);
    let head_dim = match config.count(field, MAX_HEAD_DIM as u64)? {
        Some(stated) => stated,
        None if hidden.is_multiple_of(heads) => hidden / heads,
        None => {
            let problem = format!("({heads}) must divide `{hidden_field}` ({hidden}) when `{field}` is not set");
            return Err(config.invalid(heads_field, problem));
        }
    };
    if head_dim > MAX_HEAD_DIM as u64 || !head_dim.is_multiple_of(2) {
        let problem = format!(
            "(by default `{hidden_field}` / `{heads_field}`) must be even and at most {MAX_HEAD_DIM}, not {head_dim}"
        );
        return Err(config.invalid(field, problem));
    }
    Ok(head_dim)
}

/// Of a causal language model. The public `Activation` can name only these two.
pub fn activation(config: &Fields, field: &str) -> Parsed<Activation> {
    match config.text(field)? {
        None | Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu_pytorch_tanh") => Ok(Activation::GeluTanh),
        Some(_) => Err(config.unsupported(field, "silu, gelu_pytorch_tanh")),
    }
}

/// Of the other models. `name` is the part of the field's value that names it.
pub fn activation_named(config: &Fields, field: &str, name: &str) -> Parsed<Activation> {
    match name {
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => Err(config.unsupported(field, "gelu, gelu_new, gelu_fast, gelu_pytorch_tanh, relu, silu, swish")),
    }
}

pub fn any_activation(config: &Fields, field: &str) -> Parsed<Activation> {
    activation_named(config, field, config.text(field)?.ok_or_else(|| config.missing(field))?)
}

pub fn layer_norm([weight, bias]: [&'static str; 2], epsilon: f32) -> LayerNorm {
    LayerNorm { weight: Parameter::hidden(weight), bias: Some(Parameter::hidden(bias)), epsilon }
}

/// The names of a module's weight and bias.
macro_rules! module {
    ($($part:literal),+) => { [concat!($($part),+, ".weight"), concat!($($part),+, ".bias")] };
}
pub(crate) use module;

/// The names of the three matrices of a gated MLP.
macro_rules! gated {
    ($module:literal) => {
        [
            concat!($module, ".gate_proj.weight"),
            concat!($module, ".up_proj.weight"),
            concat!($module, ".down_proj.weight"),
        ]
    };
}
pub(crate) use gated;

pub fn gated_mlp([gate, up, down]: [&'static str; 3], width: u64, activation: Activation) -> Mlp {
    let gate_up_proj = Parameter::column_parallel(&[(gate, &[Axis::Mlp]), (up, &[Axis::Mlp])]);
    Mlp { width, gate_up_proj, activation, down_proj: Parameter::row_parallel(down, Axis::Mlp), biases: None }
}

/// A size that tensor cores take: that of a recurrent state, or of a part of a head.
pub fn tile_dim(config: &Fields, field: &str, most: usize) -> Parsed<u64> {
    match config.required_count(field, most as u64)? {
        size if size.is_multiple_of(STATE_RUN as u64) => Ok(size),
        _ => Err(config.unsupported(field, format!("multiples of {STATE_RUN}"))),
    }
}

/// The shape of a recurrent layer. The fields are those of its key and value heads, of their sizes, and of the width of its convolution.
pub fn recurrent_heads(config: &Fields, recurrence: Recurrence, fields: [&str; 5]) -> Parsed<RecurrentHeads> {
    let [key_field, value_field, key_dim, value_dim, conv_width] = fields;
    let (key_heads, value_heads) =
        (config.required_count(key_field, MAX_HEADS)?, config.required_count(value_field, MAX_HEADS)?);
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.invalid(key_field, format!("({key_heads}) must divide `{value_field}` ({value_heads})")));
    }
    Ok(RecurrentHeads {
        recurrence,
        key_heads: key_heads as usize,
        group: (value_heads / key_heads) as usize,
        key_dim: tile_dim(config, key_dim, MAX_STATE_DIM)? as usize,
        value_dim: tile_dim(config, value_dim, MAX_STATE_DIM)? as usize,
        conv_width: config.whole(conv_width, 2..=MAX_CONV_WIDTH as u64)?.ok_or_else(|| config.missing(conv_width))?
            as usize,
    })
}

/// The text model of a multimodal checkpoint, whose other parts are not loaded and have at most so many parameters.
pub fn text_model_of(text: ModelSpec, other_parameters: u64) -> ModelSpec {
    const OTHERS: &[&str] = &[
        "mtp.",
        "visual.",
        "vision_tower.",
        "audio_tower.",
        "_projector.",
        "vision_embedder.",
        "embed_vision.",
        "embed_audio.",
    ];
    ModelSpec { names: TensorNames { unused: OTHERS, unused_parameters: other_parameters, ..text.names }, ..text }
}

/// Notes the layers for multi-token prediction that `field` counts. `first` is the one that speculation uses.
pub fn with_mtp_layers(config: &Fields, field: &str, mut model: ModelSpec, first: Option<Stack>) -> Parsed<ModelSpec> {
    let mtp_layers = config.whole(field, 0..=MAX_LAYERS)?.unwrap_or(0);
    model.stacks[0].mtp = first.filter(|_| mtp_layers > 0).map(Box::new);
    Ok(ModelSpec { names: TensorNames { unused: &["mtp."], mtp_layers, ..model.names }, ..model })
}

/// A head for multi-token prediction. `module` starts the names of its product `fc`, and of its norms: of the embedding, of
/// the hidden state, and of its output. Each layer comes with the start of its own names.
pub fn mtp_stack(
    dimensions: Dimensions,
    module: String,
    fc: &'static str,
    [embedding_norm, hidden_norm, final_norm]: [RmsNorm; 3],
    layers: Vec<(String, LayerSpec)>,
) -> Stack {
    let (layer_modules, layers): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
    let fc = Parameter::matrix(fc, &[Axis::Hidden], Axis::Whole(2 * dimensions.hidden));
    Stack {
        is_causal: true,
        layers: layers.into_iter().collect(),
        final_norm: Some(Norm::Rms(final_norm)),
        draft_head: Some(DraftHead { module, layer_modules, embedding_norm, hidden_norm, fc, kind: HeadKind::Mtp }),
        ..Stack::default()
    }
}

/// Whether the checkpoint is a cross-encoder: a classifier with one label. Other classifiers are refused.
pub fn is_cross_encoder(config: &Fields) -> Parsed<bool> {
    let classes = config.list("architectures", "names", Value::as_str)?.unwrap_or_default();
    if !classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
        return Ok(false);
    }
    let named = config.nested("id2label")?.map(|labels| labels.names().len() as u64);
    match named.or(config.count("num_labels", u32::MAX.into())?) {
        Some(1) => Ok(true),
        _ => Err(config.unsupported(config.either("id2label", "num_labels"), "one label, as a reranker has")),
    }
}

pub fn mlp_width(config: &Fields) -> Parsed<u64> {
    config.refuse_unless("mlp_bias", json!(false))?;
    config.required_count("intermediate_size", MAX_MLP_WIDTH)
}

/// Refuses the sizes that the experts' kernels cannot load.
pub fn expert_width(config: &Fields, field: &str) -> Parsed<u64> {
    config.refuse_unless("mlp_bias", json!(false))?;
    let checked = |field| match config.required_count(field, MAX_EXPERT_WIDTH)? {
        size if size.is_multiple_of(EXPERT_RUN) => Ok(size),
        _ => Err(config.unsupported(field, format!("with experts, multiples of {EXPERT_RUN}"))),
    };
    checked("hidden_size").and(checked(field))
}

pub fn experts(config: &Fields) -> Parsed<Experts> {
    let count = config.either("num_local_experts", config.either("n_routed_experts", "num_experts"));
    let count = config.required_count(count, MAX_EXPERTS)?;
    let chosen =
        config.required_count(config.either("top_k_experts", "num_experts_per_tok"), count.min(MAX_CHOSEN_EXPERTS))?;
    Ok(Experts { count, chosen, renormalises: config.flag("norm_topk_prob")?.unwrap_or(false) })
}

/// Each layer's sliding window. Where the config has no `layer_types`, `slides` says which layers have one.
pub fn sliding_windows(config: &Fields, layers: u64, slides: impl Fn(u64) -> bool) -> Parsed<Vec<Option<NonZeroU32>>> {
    let window = config.count("sliding_window", u32::MAX.into())?.and_then(|window| NonZeroU32::new(window as u32));
    let sliding = sliding_layers(config, layers, |layer| window.is_some() && slides(layer))?;
    if window.is_none() && sliding.contains(&true) {
        return Err(config.missing("sliding_window"));
    }
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// Whether each layer has a sliding window: by `layer_types`, or else by `slides`.
pub fn sliding_layers(config: &Fields, layers: u64, slides: impl Fn(u64) -> bool) -> Parsed<Vec<bool>> {
    layers_of_type(config, "sliding_attention", layers, slides)
}

/// Whether each layer has this type, and not full attention: by `layer_types`, or else by `by_default`.
pub fn layers_of_type(config: &Fields, name: &str, layers: u64, by_default: impl Fn(u64) -> bool) -> Parsed<Vec<bool>> {
    let has_type = |stated: &Value| (stated == name || stated == "full_attention").then(|| stated == name);
    let flags = config
        .list("layer_types", &format!("\"full_attention\" and \"{name}\""), has_type)?
        .unwrap_or_else(|| (0..layers).map(by_default).collect());
    if flags.len() as u64 != layers {
        let problem = format!("has {} entries, but `num_hidden_layers` is {layers}", flags.len());
        return Err(config.invalid("layer_types", problem));
    }
    Ok(flags)
}
