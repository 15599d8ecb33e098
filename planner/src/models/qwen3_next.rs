//! Qwen3-Next: three gated delta-net layers to each one of gated attention, and experts with a shared one.

use serde_json::json;
use shardwright_ops::{MAX_HEAD_DIM, Recurrence, RecurrentHeads};

use super::{gemma2, llama, qwen3, qwen3_moe};
use crate::family::{self, Family, MAX_MLP_WIDTH, gated};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{Hidden, PerHead, PerKeyHead, Whole};
use crate::parameter::{CheckpointTensor, Parameter, Storage};
use crate::rope::RopeFields;
use crate::spec::{Attention, Dimensions, Ffn, LayerSpec, Mixer, ModelSpec, Moe, Norm, Recurrent, SublayerNorm};

pub const FAMILY: Family = Family {
    architectures: &["Qwen3NextForCausalLM"],
    model_type: "qwen3_next",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
            "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "intermediate_size": 5632, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
            "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true, "mtp_num_hidden_layers": 1,
        })
    },
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    // Both projections have their rows grouped by key head.
    let projections = |[keys, values, heads]: [u64; 3]| {
        let qkvz = CheckpointTensor::interleaved(
            "linear_attn.in_proj_qkvz.weight",
            PerKeyHead,
            [keys, keys, values, values],
            Hidden,
        );
        let ba = CheckpointTensor::interleaved("linear_attn.in_proj_ba.weight", PerKeyHead, [heads; 2], Hidden);
        [Parameter(qkvz.into(), Storage::Matrix), Parameter(ba.into(), Storage::Small)]
    };
    let layers = family::dimensions(config)?.layers;
    model(config, projections, qwen3_moe::ffn_of_each_layer(config, layers, &moe(config)?)?)
}

/// `projections` is given the keys, the values and the value heads that one key head has. It returns the projection of
/// the queries, keys, values and gates, and that of `b` and `a`.
pub fn model(config: &Fields, projections: fn([u64; 3]) -> [Parameter; 2], ffns: Vec<Ffn>) -> Parsed<ModelSpec> {
    let dimensions = family::dimensions(config)?;
    let (full, linear) =
        (Mixer::Attention(attention(config, dimensions)?), Mixer::Recurrent(delta_net(config, projections)?));
    let norm = |name| gemma2::norm(config, &[(name, Hidden)]).map(Norm::Rms);
    let layer = |(is_linear, ffn)| {
        let [first, second] = ["input_layernorm.weight", "post_attention_layernorm.weight"].map(norm);
        let mixer = if is_linear { linear.clone() } else { full.clone() };
        Ok(LayerSpec::new(SublayerNorm::Pre(first?), mixer, SublayerNorm::Pre(second?), ffn))
    };
    let period = config.count("full_attention_interval", u32::MAX.into())?.unwrap_or(4);
    let are_linear =
        family::layers_of_type(config, "linear_attention", dimensions.layers, |layer| (layer + 1) % period > 0)?;
    let mtp_layer = ("mtp.layers.0.".to_owned(), layer((false, ffns[0].clone()))?);
    let mut model =
        llama::model(config, dimensions, are_linear.into_iter().zip(ffns).map(layer).collect::<Parsed<_>>()?)?;
    model.stacks[0].final_norm = Some(norm("norm.weight")?);

    let norm = |name| gemma2::norm(config, &[(name, Hidden)]);
    let norms = [norm("pre_fc_norm_embedding.weight")?, norm("pre_fc_norm_hidden.weight")?, norm("norm.weight")?];
    let mtp = family::mtp_stack(dimensions, "mtp.".to_owned(), "fc.weight", norms, vec![mtp_layer]);
    family::with_mtp_layers(config, "mtp_num_hidden_layers", model, Some(mtp))
}

/// In `q_proj`, each head's query is followed by the gate of its output.
fn attention(config: &Fields, dimensions: Dimensions) -> Parsed<Attention> {
    config.refuse_unless("attn_output_gate", json!(true))?;
    let head_dim = family::tile_dim(config, "head_dim", MAX_HEAD_DIM)?;
    let rope = RopeFields { may_be_partial: true, ..RopeFields::multimodal(config)? }.read(head_dim)?;
    let mut attention = llama::attention(config, dimensions, rope)?;
    let [queries, gates] = CheckpointTensor::interleaved("self_attn.q_proj.weight", PerHead, [head_dim; 2], Hidden);
    attention.qkv_proj.0[0] = queries;
    attention.qkv_proj.0.push(gates);
    Ok(Attention { qk_norm: Some(gemma2::norm(config, &qwen3::QK_NORM)?), is_gated: true, ..attention })
}

fn delta_net(config: &Fields, projections: fn([u64; 3]) -> [Parameter; 2]) -> Parsed<Recurrent> {
    for field in ["hidden_act", "output_gate_type"] {
        config.only(field, &[json!("silu"), json!("swish")], "silu")?;
    }
    let fields = [
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_conv_kernel_dim",
    ];
    let heads @ RecurrentHeads { group, key_dim, value_dim, conv_width, .. } =
        family::recurrent_heads(config, Recurrence::GatedDeltaNet, fields)?;
    let sizes = [key_dim, group * value_dim, group].map(|size| size as u64);
    let ([in_proj, ba_proj], [keys, values, value_heads]) = (projections(sizes), sizes.map(PerKeyHead));
    let for_each_head = |name| Parameter::vector(&[(name, value_heads)]).stored_as(Storage::Exact);
    let conv = Parameter::matrix("linear_attn.conv1d.weight", &[keys, keys, values], Whole(conv_width as u64));
    Ok(Recurrent {
        heads,
        in_proj,
        ba_proj: Some(ba_proj),
        conv: conv.stored_as(Storage::Flat),
        conv_bias: None,
        a_log: for_each_head("linear_attn.A_log"),
        dt_bias: for_each_head("linear_attn.dt_bias"),
        dt_limits: [0.0, f32::INFINITY],
        skip: None,
        norm: llama::norm(config, &[("linear_attn.norm.weight", Whole(value_dim as u64))])?,
        out_proj: Parameter::row_parallel("linear_attn.out_proj.weight", values),
    })
}

/// The gate of the shared expert is one more row of the router.
pub fn moe(config: &Fields) -> Parsed<Moe> {
    let mut moe = qwen3_moe::moe(config)?;
    moe.router.weight.0.push(CheckpointTensor::new("mlp.shared_expert_gate.weight", &[Whole(1)], Hidden));
    let width = config.required_count("shared_expert_intermediate_size", MAX_MLP_WIDTH)?;
    Ok(Moe { shared: Some(family::gated_mlp(gated!("mlp.shared_expert"), width, moe.mlp.activation)), ..moe })
}
