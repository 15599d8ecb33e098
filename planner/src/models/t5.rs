//! T5 and Flan-T5: RMSNorm, no biases, no scaling of attention, and a relative position bias.

use serde_json::json;

use super::llama;
use crate::family::{self, Family, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCAB};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Bucket, KeyValue, PerHead, Query};
use crate::parameter::{Parameter, Storage};
use crate::positions::RelativeBias;
use crate::spec::{
    Attention, CrossAttention, Dimensions, Ffn, LayerSpec, Layers, LmHead, Mixer, Mlp, ModelSpec, Norm, RmsNorm, Stack,
    SublayerNorm, TensorNames,
};

pub const FAMILY: Family = Family {
    architectures: &["T5ForConditionalGeneration", "T5WithLMHeadModel"],
    model_type: "t5",
    section: None,
    defaults: || {
        json!({
            "d_kv": 64, "n_positions": 512, "feed_forward_proj": "relu", "layer_norm_epsilon": 1e-6,
            "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "tie_word_embeddings": true,
        })
    },
    read,
};

/// The names in the feed-forward sublayer, which is number 1 in the encoder and 2 in the decoder.
macro_rules! ffn_names {
    ($number:literal: $($name:literal),+) => { [$(concat!("layer.", $number, ".", $name, ".weight")),+] };
    ($number:literal) => {
        ffn_names!($number: "layer_norm", "DenseReluDense.wi", "DenseReluDense.wi_0", "DenseReluDense.wi_1", "DenseReluDense.wo")
    };
}

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let (heads, encoder_layers) =
        (config.required_count("num_heads", MAX_HEADS)?, config.required_count("num_layers", MAX_LAYERS)?);
    let dimensions = Dimensions {
        hidden: config.required_count("d_model", MAX_HIDDEN)?,
        layers: config.count("num_decoder_layers", MAX_LAYERS)?.unwrap_or(encoder_layers),
        heads,
        kv_heads: heads,
        head_dim: family::head_dim(config, "d_kv", ["d_model", "num_heads"])?,
        vocab: config.required_count("vocab_size", MAX_VOCAB)?,
        max_positions: config.required_count("n_positions", MAX_POSITIONS)?,
        buckets: config.whole("relative_attention_num_buckets", 4..=1024)?.unwrap_or(32),
        ..Dimensions::default()
    };
    let cross = CrossAttention {
        norm: SublayerNorm::Pre(norm(config, "layer.1.layer_norm.weight")?),
        q_proj: Parameter::column_parallel(&[("layer.1.EncDecAttention.q.weight", &[Query])]),
        q_bias: None,
        kv_proj: Parameter::column_parallel(&[
            ("layer.1.EncDecAttention.k.weight", &[KeyValue]),
            ("layer.1.EncDecAttention.v.weight", &[KeyValue]),
        ]),
        kv_bias: None,
        o_proj: Parameter::row_parallel("layer.1.EncDecAttention.o.weight", Query),
        o_bias: None,
    };
    let max_distance = config.whole("relative_attention_max_distance", dimensions.buckets / 2 + 1..=1 << 16)?;
    let position_bias = RelativeBias {
        weights: Parameter::matrix(
            "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            &[Bucket],
            PerHead(1),
        )
        .stored_as(Storage::Flat),
        max_distance: max_distance.ok_or_else(|| config.missing("relative_attention_max_distance"))?,
    };
    let encoder = Stack {
        prefix: "encoder.",
        layers_name: "block",
        position_bias: Some(position_bias),
        layers: Layers::repeat(layer(config, None, ffn_names!(1))?, encoder_layers),
        final_norm: Some(norm(config, "final_layer_norm.weight")?),
        ..Stack::default()
    };
    let layers = Layers::repeat(layer(config, Some(cross), ffn_names!(2))?, dimensions.layers);
    let decoder = Stack { prefix: "decoder.", is_causal: true, layers, ..encoder.clone() };

    // The first T5 ties its head, and scales its input. Transformers 5 says "tied" of later ones too, and adds a field.
    let is_tied = config.flag(config.either("scale_decoder_outputs", "tie_word_embeddings"))? != Some(false);
    let input_scale = if is_tied { (dimensions.hidden as f32).sqrt().recip() } else { 1.0 };
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("shared.weight"),
        embedding_scale: 1.0,
        stacks: vec![encoder, decoder],
        lm_head: Some(LmHead { is_tied_if_absent: !is_tied, input_scale, ..llama::lm_head() }),
        score_head: None,
        names: TensorNames {
            embedding_copies: &["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
            unused: &["EncDecAttention.relative_attention_bias"],
            ..TensorNames::default()
        },
    })
}

fn layer(
    config: &Fields,
    cross: Option<CrossAttention>,
    [ffn_norm, wi, gate, up, wo]: [&'static str; 5],
) -> Parsed<LayerSpec> {
    let (gate_up_proj, activation): (&[(_, &[_])], _) = match config.text("feed_forward_proj")?.unwrap_or("relu") {
        // For this one value, transformers takes GELU to mean its approximation.
        "gated-gelu" => (&[(gate, &[Axis::Mlp]), (up, &[Axis::Mlp])], "gelu_new"),
        name => match name.strip_prefix("gated-") {
            Some(name) => (&[(gate, &[Axis::Mlp]), (up, &[Axis::Mlp])], name),
            None => (&[(wi, &[Axis::Mlp])], name),
        },
    };
    let qkv_proj = Parameter::column_parallel(&[
        ("layer.0.SelfAttention.q.weight", &[Query]),
        ("layer.0.SelfAttention.k.weight", &[KeyValue]),
        ("layer.0.SelfAttention.v.weight", &[KeyValue]),
    ]);
    // T5 does not scale its scores, as if a head had one dimension.
    let attention = Attention::plain(qkv_proj, 1, Parameter::row_parallel("layer.0.SelfAttention.o.weight", Query));
    let mlp = Mlp {
        width: config.required_count("d_ff", MAX_MLP_WIDTH)?,
        gate_up_proj: Parameter::column_parallel(gate_up_proj),
        activation: family::activation_named(config, "feed_forward_proj", activation)?,
        down_proj: Parameter::row_parallel(wo, Axis::Mlp),
        biases: None,
    };
    let [mixer_norm, ffn_norm] =
        ["layer.0.layer_norm.weight", ffn_norm].map(|name| norm(config, name).map(SublayerNorm::Pre));
    Ok(LayerSpec { cross, ..LayerSpec::new(mixer_norm?, Mixer::Attention(attention), ffn_norm?, Ffn::Dense(mlp)) })
}

fn norm(config: &Fields, name: &'static str) -> Parsed<Norm> {
    let epsilon = config.required_positive("layer_norm_epsilon")?;
    Ok(Norm::Rms(RmsNorm { weight: Parameter::hidden(name), offset: 0.0, epsilon }))
}
