//! Nemotron-H, and Nemotron 2 and 3: each layer is only one of Mamba-2, attention without RoPE, an MLP, or experts.

use serde_json::{Value, json};
use shardwright_ops::{Activation, Recurrence, RecurrentHeads};

use super::{deepseek_v3, llama};
use crate::family::{self, Family, MAX_LAYERS, MAX_MLP_WIDTH};
use crate::fields::{Fields, Parsed};
use crate::parameter::Axis::{self, Hidden, KeyValue, PerKeyHead, Query, Whole};
use crate::parameter::{CheckpointTensor, Parameter, Part, Storage};
use crate::spec::{Attention, Ffn, LayerSpec, Mixer, Mlp, ModelSpec, Moe, Norm, Recurrent, RmsNorm, SublayerNorm};

pub const FAMILY: Family = Family {
    architectures: &["NemotronHForCausalLM"],
    model_type: "nemotron_h",
    section: None,
    defaults: || {
        json!({
            "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
            "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
            "use_conv_bias": true, "n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true, "topk_group": 1,
            "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688,
        })
    },
    read,
};

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Mamba,
    Attention,
    Mlp,
    Moe,
}

/// Those for multi-token prediction, in every published model.
const MTP_BLOCKS: [Block; 2] = [Block::Attention, Block::Moe];

fn read(config: &Fields) -> Parsed<ModelSpec> {
    for field in ["attention_bias", "use_bias", "mamba_proj_bias"] {
        config.refuse_unless(field, json!(false))?;
    }
    config.refuse_unless("sliding_window", Value::Null)?;
    config.refuse_unless("mlp_hidden_act", json!("relu2"))?;
    let field = config.either("layers_block_type", config.either("layer_types", "hybrid_override_pattern"));
    let blocks = blocks(config, field)?;
    // The list of blocks decides. Transformers 5 does not write the number of layers.
    let mut defaults = (FAMILY.defaults)();
    defaults["num_hidden_layers"] = blocks.len().into();
    let config = &config.clone().or(&defaults);
    config.only("num_hidden_layers", &[blocks.len().into()], "the number of blocks that the config lists")?;
    let dimensions = family::dimensions(config)?;

    let layer = |block| {
        let norm = SublayerNorm::Pre(Norm::Rms(norm(config, "norm.weight", Hidden)?));
        let only_mixer = |mixer| LayerSpec::new(norm.clone(), mixer, SublayerNorm::None, Ffn::None);
        let only_ffn = |ffn| LayerSpec::new(SublayerNorm::None, Mixer::None, norm.clone(), ffn);
        let names = ["mixer.up_proj.weight", "mixer.down_proj.weight"];
        Ok(match block {
            Block::Mamba => only_mixer(Mixer::Recurrent(mamba(config)?)),
            Block::Attention => only_mixer(Mixer::Attention(attention(dimensions.head_dim))),
            Block::Mlp => only_ffn(Ffn::Dense(mlp(names, Hidden, family::mlp_width(config)?))),
            Block::Moe => only_ffn(Ffn::Moe(moe(config)?)),
        })
    };
    let mut model = llama::model(config, dimensions, blocks.into_iter().map(layer).collect::<Parsed<_>>()?)?;
    model.embedding = Parameter::vocab_parallel("embeddings.weight");
    model.stacks[0].final_norm = Some(Norm::Rms(norm(config, "norm_f.weight", Hidden)?));

    let norm = |name| norm(config, name, Hidden);
    let norms = [norm("0.enorm.weight")?, norm("0.hnorm.weight")?, norm("1.final_layernorm.weight")?];
    let layers = MTP_BLOCKS.into_iter().enumerate().map(|(at, block)| Ok((format!("mtp.layers.{at}."), layer(block)?)));
    let layers = layers.collect::<Parsed<_>>().ok().filter(|_| has_usual_mtp_blocks(config));
    let mtp =
        layers.map(|layers| family::mtp_stack(dimensions, "mtp.layers.".to_owned(), "0.eh_proj.weight", norms, layers));
    family::with_mtp_layers(config, "num_nextn_predict_layers", model, mtp)
}

fn has_usual_mtp_blocks(config: &Fields) -> bool {
    let field = config.either("mtp_layers_block_type", "mtp_hybrid_override_pattern");
    config.get(field).is_none() || blocks(config, field).is_ok_and(|blocks| blocks == MTP_BLOCKS)
}

fn blocks(config: &Fields, field: &str) -> Parsed<Vec<Block>> {
    let named = |name: &str| match name {
        "M" | "mamba" | "linear_attention" => Some(Block::Mamba),
        "*" | "attention" | "full_attention" => Some(Block::Attention),
        "-" | "mlp" => Some(Block::Mlp),
        "E" | "moe" => Some(Block::Moe),
        _ => None,
    };
    let blocks: Option<Vec<Block>> = match config.get(field).ok_or_else(|| config.missing(field))? {
        Value::String(pattern) => pattern.matches(|_| true).map(named).collect(),
        list => list.as_array().and_then(|names| names.iter().map(|name| named(name.as_str()?)).collect()),
    };
    let supported = || format!("up to {MAX_LAYERS} of mamba (M), attention (*), mlp (-) and moe (E)");
    blocks
        .filter(|all| (1..=MAX_LAYERS as usize).contains(&all.len()))
        .ok_or_else(|| config.unsupported(field, supported()))
}

fn attention(head_dim: u64) -> Attention {
    let qkv_proj = Parameter::column_parallel(&[
        ("mixer.q_proj.weight", &[Query]),
        ("mixer.k_proj.weight", &[KeyValue]),
        ("mixer.v_proj.weight", &[KeyValue]),
    ]);
    Attention::plain(qkv_proj, head_dim, Parameter::row_parallel("mixer.o_proj.weight", Query))
}

fn mamba(config: &Fields) -> Parsed<Recurrent> {
    config.only("mamba_hidden_act", &[json!("silu"), json!("swish")], "silu")?;
    let (groups, conv_width) =
        (config.either("mamba_n_groups", "n_groups"), config.either("mamba_d_conv", "conv_kernel"));
    let fields = [groups, "mamba_num_heads", "ssm_state_size", "mamba_head_dim", conv_width];
    let heads @ RecurrentHeads { key_heads, group, key_dim, value_dim, conv_width, .. } =
        family::recurrent_heads(config, Recurrence::Mamba2, fields)?;
    let [state, x, dt] = [key_dim, group * value_dim, group].map(|size| size as u64);

    // The checkpoint has z, x, B, C and dt. The ops take C, B and x as their query, key and value, and then z and dt.
    let reordered = |name, sizes: &[u64], order: &[usize], columns: Option<Axis>| {
        let before = |run: usize| key_heads as u64 * sizes[..run].iter().sum::<u64>();
        let tensor = |run: usize| match columns {
            Some(columns) => CheckpointTensor::new(name, &[PerKeyHead(sizes[run])], columns),
            None => CheckpointTensor::new(name, &[], PerKeyHead(sizes[run])),
        };
        let part = |run: &usize| CheckpointTensor {
            part: Part::Run { start: before(*run), all: before(sizes.len()) },
            ..tensor(*run)
        };
        Vec::from_iter(order.iter().map(part))
    };
    let of_conv = |name, columns| Parameter(reordered(name, &[x, state, state], &[2, 1, 0], columns), Storage::Flat);
    let in_proj = reordered("mixer.in_proj.weight", &[x, x, state, state, dt], &[3, 2, 1, 0, 4], Some(Hidden));
    let for_each_head = |name| Parameter::vector(&[(name, PerKeyHead(dt))]).stored_as(Storage::Exact);
    let has_conv_bias = config.flag(config.either("mamba_conv_bias", "use_conv_bias"))? == Some(true);
    Ok(Recurrent {
        heads,
        in_proj: Parameter(in_proj, Storage::Matrix),
        ba_proj: None,
        conv: of_conv("mixer.conv1d.weight", Some(Whole(conv_width as u64))),
        conv_bias: has_conv_bias.then(|| of_conv("mixer.conv1d.bias", None)),
        a_log: for_each_head("mixer.A_log"),
        dt_bias: for_each_head("mixer.dt_bias"),
        dt_limits: dt_limits(config)?,
        skip: Some(for_each_head("mixer.D")),
        norm: norm(config, "mixer.norm.weight", PerKeyHead(x))?,
        out_proj: Parameter::row_parallel("mixer.out_proj.weight", PerKeyHead(x)),
    })
}

fn dt_limits(config: &Fields) -> Parsed<[f32; 2]> {
    let field = config.either("mamba_dt_limit", "time_step_limit");
    match config.list(field, "numbers", |limit| Some(limit.as_f64()? as f32))?.as_deref() {
        None => Ok([0.0, f32::INFINITY]),
        Some(&[low, high]) if low.is_finite() && low <= high => Ok([low, high]),
        Some(_) => Err(config.invalid(field, "must be a lower and an upper bound")),
    }
}

fn moe(config: &Fields) -> Parsed<Moe> {
    let experts = family::experts(config)?;
    let router = deepseek_v3::router(config, ["mixer.gate.weight", "mixer.gate.e_score_correction_bias"], experts)?;
    let latent = config
        .get("moe_latent_size")
        .map(|_| family::expert_width(config, "moe_latent_size").map(Whole))
        .transpose()?;
    let names = ["mixer.experts.*.up_proj.weight", "mixer.experts.*.down_proj.weight"];
    let expert = mlp(names, latent.unwrap_or(Hidden), family::expert_width(config, "moe_intermediate_size")?);
    let names = ["mixer.shared_experts.up_proj.weight", "mixer.shared_experts.down_proj.weight"];
    let shared = mlp(names, Hidden, config.required_count("moe_shared_expert_intermediate_size", MAX_MLP_WIDTH)?);
    let projections = |latent| {
        [
            Parameter::linear("mixer.fc1_latent_proj.weight", latent, Hidden),
            Parameter::linear("mixer.fc2_latent_proj.weight", Hidden, latent),
        ]
    };
    Ok(Moe { shared: Some(shared), latent: latent.map(projections), ..Moe::new(router, experts, expert) })
}

/// `outer` is the size of its input and of its output.
fn mlp([up, down]: [&'static str; 2], outer: Axis, width: u64) -> Mlp {
    let (gate_up_proj, down_proj) =
        (Parameter::linear(up, Axis::Mlp, outer), Parameter::linear(down, outer, Axis::Mlp));
    Mlp { width, gate_up_proj, activation: Activation::ReluSquared, down_proj, biases: None }
}

fn norm(config: &Fields, name: &'static str, axis: Axis) -> Parsed<RmsNorm> {
    let epsilon = config.required_positive("layer_norm_epsilon")?;
    Ok(RmsNorm { weight: Parameter::vector(&[(name, axis)]), offset: 0.0, epsilon })
}
