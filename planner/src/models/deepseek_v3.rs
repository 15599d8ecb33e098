//! DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts with a sigmoid router and a shared expert.

use serde_json::{Value, json};
use shardwright_ops::{ExpertGroups, MAX_HEAD_DIM, MAX_LATENT_KEY, Scoring};

use super::{llama, qwen3_moe};
use crate::family::{self, Family, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, gated};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{Expert, Hidden, PerHead, Whole};
use crate::parameter::{CheckpointTensor, Parameter, Storage};
use crate::rope::RopeFields;
use crate::spec::{Dimensions, Experts, Ffn, Latent, Mixer, ModelSpec, Moe, RmsNorm, Router};

pub const FAMILY: Family = Family {
    architectures: &["DeepseekV3ForCausalLM"],
    model_type: "deepseek_v3",
    section: None,
    defaults: || {
        json!({
            "max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
            "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
            "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
            "num_nextn_predict_layers": 1,
        })
    },
    read,
};

/// The two norms within attention have this, whatever `rms_norm_eps` is.
const LATENT_EPSILON: f32 = 1e-6;

pub fn read(config: &Fields) -> Parsed<ModelSpec> {
    let rope_dim = family::tile_dim(config, "qk_rope_head_dim", MAX_HEAD_DIM)?;
    let latent_dim = family::tile_dim(config, "kv_lora_rank", MAX_LATENT_KEY - rope_dim as usize)?;
    let heads = config.required_count("num_attention_heads", MAX_HEADS)?;
    let dimensions =
        Dimensions { heads, kv_heads: 1, head_dim: latent_dim + rope_dim, ..family::without_heads(config)? };
    model(config, dimensions, &Mixer::Latent(attention(config, latent_dim, rope_dim)?))
}

pub fn model(config: &Fields, dimensions: Dimensions, mixer: &Mixer) -> Parsed<ModelSpec> {
    config.refuse_unless("moe_layer_freq", json!(1))?;
    let moe = moe(config)?;
    let layer = |is_dense| {
        let ffn = if is_dense { Ffn::Dense(llama::mlp(config, "hidden_act")?) } else { Ffn::Moe(moe.clone()) };
        llama::layer_of(config, mixer.clone(), ffn)
    };
    let layers = dense_layers(config, dimensions.layers)?.into_iter().map(layer).collect::<Parsed<_>>()?;
    let model = llama::model(config, dimensions, layers)?;

    let norm = |name| llama::norm(config, &[(name, Hidden)]);
    let norms = [norm("enorm.weight")?, norm("hnorm.weight")?, norm("shared_head.norm.weight")?];
    let module = format!("model.layers.{}.", dimensions.layers);
    let mtp = family::mtp_stack(dimensions, module.clone(), "eh_proj.weight", norms, vec![(module, layer(false)?)]);
    family::with_mtp_layers(config, config.either("num_mtp_layers", "num_nextn_predict_layers"), model, Some(mtp))
}

/// Whether each layer has an MLP in place of experts.
fn dense_layers(config: &Fields, layers: u64) -> Parsed<Vec<bool>> {
    let first = config.whole("first_k_dense_replace", 0..=MAX_LAYERS)?.unwrap_or(0);
    let is_dense = |name: &Value| (name == "dense" || name == "sparse").then(|| name == "dense");
    match config.list("mlp_layer_types", "\"dense\" and \"sparse\"", is_dense)? {
        None => Ok((0..layers).map(|index| index < first).collect()),
        Some(listed) if listed.len() as u64 == layers => Ok(listed),
        Some(_) => Err(config.invalid("mlp_layer_types", format!("must have {layers} entries"))),
    }
}

fn attention(config: &Fields, latent_dim: u64, rope_dim: u64) -> Parsed<Latent> {
    config.refuse_unless("attention_bias", json!(false))?;
    let [nope_dim, value_dim] =
        ["qk_nope_head_dim", "v_head_dim"].map(|field| family::tile_dim(config, field, MAX_HEAD_DIM));
    let (nope_dim, value_dim) = (nope_dim?, value_dim?);
    let norm = |name, width| RmsNorm {
        weight: Parameter::vector(&[(name, Whole(width))]),
        offset: 0.0,
        epsilon: LATENT_EPSILON,
    };
    let (queries, q_rank) = (PerHead(nope_dim + rope_dim), config.count("q_lora_rank", MAX_HIDDEN)?);
    let q_a = |rank| {
        (
            Parameter::linear("self_attn.q_a_proj.weight", Whole(rank), Hidden),
            norm("self_attn.q_a_layernorm.weight", rank),
        )
    };
    let [keys, values] =
        CheckpointTensor::interleaved("self_attn.kv_b_proj.weight", PerHead, [nope_dim, value_dim], Whole(latent_dim));
    let rope = RopeFields::usual(config)?.read(rope_dim)?;
    Ok(Latent {
        latent_dim,
        q_a: q_rank.map(q_a),
        q_proj: match q_rank {
            Some(rank) => Parameter::linear("self_attn.q_b_proj.weight", queries, Whole(rank)),
            None => Parameter::linear("self_attn.q_proj.weight", queries, Hidden),
        },
        kv_a_proj: Parameter::linear("self_attn.kv_a_proj_with_mqa.weight", Whole(latent_dim + rope_dim), Hidden),
        kv_a_norm: norm("self_attn.kv_a_layernorm.weight", latent_dim),
        k_b_proj: Parameter(vec![keys], Storage::PerHead { is_transposed: true }),
        v_b_proj: Parameter(vec![values], Storage::PerHead { is_transposed: false }),
        scale: rope.magnitude_of_all.powi(2) / ((nope_dim + rope_dim) as f32).sqrt(),
        rope,
        is_interleaved: config.flag("rope_interleave")? == Some(true),
        o_proj: Parameter::row_parallel("self_attn.o_proj.weight", PerHead(value_dim)),
    })
}

fn moe(config: &Fields) -> Parsed<Moe> {
    let moe = qwen3_moe::moe(config)?;
    let shared_experts = config.whole("n_shared_experts", 0..=8)?.filter(|count| *count > 0);
    let shared = |count| family::gated_mlp(gated!("mlp.shared_experts"), count * moe.mlp.width, moe.mlp.activation);
    let router = router(config, ["mlp.gate.weight", "mlp.gate.e_score_correction_bias"], moe.experts)?;
    Ok(Moe { router, shared: shared_experts.map(shared), ..moe })
}

pub fn router(config: &Fields, [weight, correction_bias]: [&'static str; 2], experts: Experts) -> Parsed<Router> {
    config.refuse_unless("scoring_func", json!("sigmoid"))?;
    config.refuse_unless("topk_method", json!("noaux_tc"))?;
    let count = config.count("n_group", experts.count)?.unwrap_or(1);
    let chosen = config.count("topk_group", count)?.unwrap_or(count);
    let each = experts.count / count;
    if chosen < count && (each < 2 || each * count != experts.count || each * chosen < experts.chosen) {
        return Err(
            config.invalid("n_group", "must give equal groups of two or more, with enough experts in those chosen")
        );
    }
    Ok(Router {
        scoring: Scoring::Sigmoid,
        correction_bias: Some(Parameter::vector(&[(correction_bias, Expert)]).stored_as(Storage::Exact)),
        groups: (chosen < count).then_some(ExpertGroups { count: count as usize, chosen: chosen as usize }),
        scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0),
        ..Router::softmax(weight)
    })
}
