//! BART: a post-LN encoder and decoder. Its relatives differ only in what [`Variant`] lists.

use serde_json::{Value, json};

use super::{bert, llama};
use crate::family::{self, Family, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_MLP_WIDTH, MAX_POSITIONS, MAX_VOCAB, module};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{Hidden, KeyValue, Position, Query, Vocab, Whole};
use crate::parameter::Parameter;
use crate::positions::Positions;
use crate::spec::{
    CrossAttention, Dimensions, LayerSpec, Layers, LmHead, Mixer, ModelSpec, Norm, Stack, SublayerNorm, TensorNames,
};

/// PyTorch's default, which the configs do not state.
const EPSILON: f32 = 1e-5;

pub const FAMILY: Family = Family {
    architectures: &["BartForConditionalGeneration"],
    model_type: "bart",
    section: None,
    defaults,
    read: |config| {
        model(config, Variant { positions: learned(), first_position: 2, is_pre_ln: false, has_embedding_norm: true })
    },
};

fn defaults() -> Value {
    json!({"activation_function": "gelu", "max_position_embeddings": 1024, "tie_word_embeddings": true})
}

pub struct Variant {
    pub positions: Positions,
    pub first_position: u64,
    /// Such a stack also ends with a norm.
    pub is_pre_ln: bool,
    pub has_embedding_norm: bool,
}

pub fn learned() -> Positions {
    Positions::Learned(position_table())
}

pub fn position_table() -> Parameter {
    Parameter::matrix("embed_positions.weight", &[Position], Hidden)
}

/// The pairs of a sine and a cosine that make up the hidden size.
pub fn sinusoid_pairs(config: &Fields) -> Parsed<u64> {
    match config.required_count("d_model", MAX_HIDDEN)? {
        hidden @ 4.. if hidden.is_multiple_of(2) => Ok(hidden / 2),
        _ => Err(config.unsupported("d_model", "even sizes from 4")),
    }
}

pub fn model(config: &Fields, variant: Variant) -> Parsed<ModelSpec> {
    let heads = config.required_count("decoder_attention_heads", MAX_HEADS)?;
    if config.required_count("encoder_attention_heads", MAX_HEADS)? != heads {
        return Err(config.unsupported("encoder_attention_heads", "as many as `decoder_attention_heads`"));
    }
    let dimensions = Dimensions {
        hidden: config.required_count("d_model", MAX_HIDDEN)?,
        layers: config.required_count("decoder_layers", MAX_LAYERS)?,
        heads,
        kv_heads: heads,
        head_dim: family::head_dim(config, "head_dim", ["d_model", "decoder_attention_heads"])?,
        vocab: config.required_count("vocab_size", MAX_VOCAB)?,
        max_positions: config.required_count("max_position_embeddings", MAX_POSITIONS)?,
        first_position: variant.first_position,
        ..Dimensions::default()
    };
    let norm = |names| family::layer_norm(names, EPSILON);
    let around = |names| match variant.is_pre_ln {
        true => SublayerNorm::Pre(Norm::Layer(norm(names))),
        false => SublayerNorm::Post(norm(names)),
    };
    let stack = |prefix, [count, width]: [&str; 2], cross: Option<CrossAttention>| {
        let projections = [
            module!("self_attn.q_proj"),
            module!("self_attn.k_proj"),
            module!("self_attn.v_proj"),
            module!("self_attn.out_proj"),
        ];
        let (width, activation) =
            (config.required_count(width, MAX_MLP_WIDTH)?, family::any_activation(config, "activation_function")?);
        let layer = LayerSpec {
            cross,
            ..LayerSpec::new(
                around(module!("self_attn_layer_norm")),
                Mixer::Attention(bert::attention(dimensions.head_dim, projections)),
                around(module!("final_layer_norm")),
                bert::mlp(width, activation, module!("fc1"), module!("fc2")),
            )
        };
        Ok(Stack {
            prefix,
            layers_name: "layers",
            is_causal: layer.cross.is_some(),
            positions: Some(variant.positions.clone()),
            embedding_norm: variant.has_embedding_norm.then(|| norm(module!("layernorm_embedding"))),
            layers: Layers::repeat(layer, config.required_count(count, MAX_LAYERS)?),
            final_norm: variant.is_pre_ln.then(|| Norm::Layer(norm(module!("layer_norm")))),
            ..Stack::default()
        })
    };
    let cross = cross_attention(around(module!("encoder_attn_layer_norm")));
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("shared.weight"),
        embedding_scale: if config.flag("scale_embedding")? == Some(true) {
            (dimensions.hidden as f32).sqrt()
        } else {
            1.0
        },
        stacks: vec![
            stack("encoder.", ["encoder_layers", "encoder_ffn_dim"], None)?,
            stack("decoder.", ["decoder_layers", "decoder_ffn_dim"], Some(cross))?,
        ],
        lm_head: Some(LmHead {
            bias: Some(Parameter::matrix("final_logits_bias", &[Whole(1)], Vocab)),
            ..llama::lm_head()
        }),
        score_head: None,
        names: TensorNames {
            base: "model.",
            embedding_copies: &["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
            // Sinusoids, and a marker from fairseq.
            unused: &["embed_positions.", "coder.version"],
            ..TensorNames::default()
        },
    })
}

fn cross_attention(norm: SublayerNorm) -> CrossAttention {
    let [q, k, v, o] = [
        module!("encoder_attn.q_proj"),
        module!("encoder_attn.k_proj"),
        module!("encoder_attn.v_proj"),
        module!("encoder_attn.out_proj"),
    ];
    CrossAttention {
        norm,
        q_proj: Parameter::column_parallel(&[(q[0], &[Query])]),
        q_bias: Some(Parameter::vector(&[(q[1], Query)])),
        kv_proj: Parameter::column_parallel(&[(k[0], &[KeyValue]), (v[0], &[KeyValue])]),
        kv_bias: Some(Parameter::vector(&[(k[1], KeyValue), (v[1], KeyValue)])),
        o_proj: Parameter::row_parallel(o[0], Query),
        o_bias: Some(Parameter::hidden(o[1])),
    }
}
