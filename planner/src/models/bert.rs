//! BERT: a post-LN encoder with learned positions and token types. BART builds on its biased layers too.

use serde_json::{Value, json};
use shardwright_ops::Activation;

use crate::family::{self, Family, module};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Hidden, KeyValue, Position, Query, TokenType, Whole};
use crate::parameter::Parameter;
use crate::pooler::Pooling;
use crate::positions::Positions;
use crate::spec::{
    Attention, Dimensions, Ffn, LayerSpec, Layers, Mixer, Mlp, ModelSpec, ScoreHead, Stack, SublayerNorm, TensorNames,
};

/// The names of a weight and its bias.
pub type Module = [&'static str; 2];

pub const FAMILY: Family = Family {
    architectures: &["BertModel", "BertForSequenceClassification", "BertForMaskedLM", "BertForPreTraining"],
    model_type: "bert",
    section: None,
    defaults,
    read: |config| {
        let head = score_head(config, module!("bert.pooler.dense"), module!("classifier"))?;
        model(config, "bert.", dimensions(config, 0)?, layer(config)?, head)
    },
};

pub fn defaults() -> Value {
    json!({"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2})
}

pub fn dimensions(config: &Fields, first_position: u64) -> Parsed<Dimensions> {
    let all = family::dimensions(config)?;
    if all.max_positions <= first_position {
        return Err(config.invalid("max_position_embeddings", format!("must be above {first_position}")));
    }
    let token_types = config.count("type_vocab_size", 1 << 16)?.unwrap_or(0);
    let (max_positions, skips_padding) = (all.max_positions - first_position, first_position > 0);
    Ok(Dimensions { max_positions, first_position, skips_padding, token_types, ..all })
}

pub fn model(
    config: &Fields,
    base: &'static str,
    dimensions: Dimensions,
    layer: LayerSpec,
    score_head: Option<ScoreHead>,
) -> Parsed<ModelSpec> {
    config.refuse_unless("position_embedding_type", json!("absolute"))?;
    config.refuse_unless("is_decoder", json!(false))?;
    let table = |name, rows| Parameter::matrix(name, rows, Hidden);
    let encoder = Stack {
        layers_name: "encoder.layer",
        positions: Some(Positions::Learned(table("embeddings.position_embeddings.weight", &[Position]))),
        token_types: (dimensions.token_types > 0)
            .then(|| table("embeddings.token_type_embeddings.weight", &[TokenType])),
        embedding_norm: Some(family::layer_norm(module!("embeddings.LayerNorm"), epsilon(config)?)),
        layers: Layers::repeat(layer, dimensions.layers),
        ..Stack::default()
    };
    Ok(ModelSpec {
        dimensions,
        embedding: Parameter::vocab_parallel("embeddings.word_embeddings.weight"),
        embedding_scale: 1.0,
        stacks: vec![encoder],
        lm_head: None,
        score_head,
        names: TensorNames {
            base,
            unused: &["embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense."],
            unused_parameters: dimensions.hidden * (dimensions.hidden + 1),
            ..TensorNames::default()
        },
    })
}

pub fn layer(config: &Fields) -> Parsed<LayerSpec> {
    let projections = [
        module!("attention.self.query"),
        module!("attention.self.key"),
        module!("attention.self.value"),
        module!("attention.output.dense"),
    ];
    layer_with(config, projections, module!("attention.output.LayerNorm"))
}

pub fn layer_with(config: &Fields, projections: [Module; 4], attention_norm: Module) -> Parsed<LayerSpec> {
    let post_norm = |names| epsilon(config).map(|epsilon| SublayerNorm::Post(family::layer_norm(names, epsilon)));
    let (width, activation) = (family::mlp_width(config)?, family::any_activation(config, "hidden_act")?);
    Ok(LayerSpec::new(
        post_norm(attention_norm)?,
        Mixer::Attention(attention(family::dimensions(config)?.head_dim, projections)),
        post_norm(module!("output.LayerNorm"))?,
        mlp(width, activation, module!("intermediate.dense"), module!("output.dense")),
    ))
}

pub fn attention(head_dim: u64, [q, k, v, o]: [Module; 4]) -> Attention {
    let qkv_proj = Parameter::column_parallel(&[(q[0], &[Query]), (k[0], &[KeyValue]), (v[0], &[KeyValue])]);
    Attention {
        qkv_bias: Some(Parameter::vector(&[(q[1], Query), (k[1], KeyValue), (v[1], KeyValue)])),
        o_bias: Some(Parameter::hidden(o[1])),
        ..Attention::plain(qkv_proj, head_dim, Parameter::row_parallel(o[0], Query))
    }
}

pub fn mlp(width: u64, activation: Activation, up: Module, down: Module) -> Ffn {
    Ffn::Dense(Mlp {
        width,
        gate_up_proj: Parameter::column_parallel(&[(up[0], &[Axis::Mlp])]),
        activation,
        down_proj: Parameter::row_parallel(down[0], Axis::Mlp),
        biases: Some([Parameter::vector(&[(up[1], Axis::Mlp)]), Parameter::hidden(down[1])]),
    })
}

/// None unless the checkpoint is a cross-encoder.
pub fn score_head(config: &Fields, dense: Module, classifier: Module) -> Parsed<Option<ScoreHead>> {
    Ok(family::is_cross_encoder(config)?.then(|| ScoreHead {
        pooling: Pooling::Cls,
        dense: Parameter::matrix(dense[0], &[Hidden], Hidden),
        dense_bias: Some(Parameter::hidden(dense[1])),
        activation: Activation::Tanh,
        norm: None,
        classifier: Parameter::matrix(classifier[0], &[Whole(1)], Hidden),
        classifier_bias: Parameter::vector(&[(classifier[1], Whole(1))]),
    }))
}

fn epsilon(config: &Fields) -> Parsed<f32> {
    config.required_positive("layer_norm_eps")
}
