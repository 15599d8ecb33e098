//! Qwen3-MoE: Qwen3 with a mixture of experts, in all layers or in some.

use serde_json::{Value, json};

use super::{llama, qwen2, qwen3};
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::parameter::{Axis, Parameter};
use crate::spec::{Attention, Ffn, Mlp, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3MoeForCausalLM"],
    model_type: "qwen3_moe",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096,
            "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let attention = qwen3::attention(config, dimensions)?;
    let moe = Ffn::Moe {
        router: Parameter::router("mlp.gate.weight"),
        experts: family::experts(config)?,
        mlp: Mlp {
            width: family::expert_width(config, "moe_intermediate_size")?,
            gate_up_proj: Parameter::column_parallel(&[
                ("mlp.experts.*.gate_proj.weight", &[Axis::Mlp]),
                ("mlp.experts.*.up_proj.weight", &[Axis::Mlp]),
            ]),
            activation: family::activation(config, "hidden_act")?,
            down_proj: Parameter::row_parallel("mlp.experts.*.down_proj.weight", Axis::Mlp),
            biases: None,
        },
    };
    let sparse_step = config.count("decoder_sparse_step", u32::MAX.into())?.unwrap_or(1);
    let dense_layers = config.list("mlp_only_layers", "layer numbers", Value::as_u64)?.unwrap_or_default();
    let layer = |(index, sliding_window): (u64, _)| {
        let is_sparse = (index + 1).is_multiple_of(sparse_step) && !dense_layers.contains(&index);
        let ffn = if is_sparse { moe.clone() } else { Ffn::Dense(llama::mlp(config, "hidden_act")?) };
        llama::layer(config, Attention { sliding_window, ..attention.clone() }, ffn)
    };
    let windows = qwen2::sliding_windows(config, dimensions, 0)?;
    llama::model(config, dimensions, (0..).zip(windows).map(layer).collect::<Parsed<_>>()?)
}
