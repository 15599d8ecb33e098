//! A small random checkpoint of each family, with the config as transformers 4 writes it.
//!
//! The names and shapes are spelled out here, independently of the planner, so that a mistake there shows.

use serde_json::{Value, json};

use crate::checkpoint::{Tensor, TinyModel};

/// Most prompts of the references are longer.
const WINDOW: usize = 24;
/// The context that RoPE is stretched from.
pub const TRAINED_POSITIONS: usize = 64;

pub const NAMES: [&str; 10] = [
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "gemma3",
    "gemma3-deep",
    "gemma3-vision",
    "mixtral",
    "qwen3-moe",
    "qwen3-moe-dense-first",
];

pub fn family(name: &str) -> TinyModel {
    match name {
        "mistral" => mistral(),
        "qwen2" => qwen2(),
        "qwen3" => qwen3(),
        "phi3" => phi3(),
        "gemma3" => gemma3(),
        "gemma3-deep" => gemma3_deep(),
        "gemma3-vision" => gemma3_vision(),
        "mixtral" => mixtral(),
        "qwen3-moe" => qwen3_moe(),
        "qwen3-moe-dense-first" => qwen3_moe_dense_first(),
        _ => panic!("there is no family {name}"),
    }
}

fn mistral() -> TinyModel {
    TinyModel::of("MistralForCausalLM", "mistral")
        .with("sliding_window", WINDOW)
        .with("rope_scaling", json!({"type": "linear", "factor": 2.0}))
}

fn qwen2() -> TinyModel {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": TRAINED_POSITIONS});
    TinyModel::of("Qwen2ForCausalLM", "qwen2")
        .with_all(json!({"use_sliding_window": true, "sliding_window": WINDOW, "max_window_layers": 1}))
        .with("rope_scaling", yarn)
        .in_layers("self_attn.q_proj.bias", &[256], 0.0, 1.0)
        .in_layers("self_attn.k_proj.bias", &[128], 0.0, 1.0)
        .in_layers("self_attn.v_proj.bias", &[128], 0.0, 1.0)
}

fn qwen3() -> TinyModel {
    let yarn = json!({
        "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": TRAINED_POSITIONS,
        "beta_fast": 4.0, "beta_slow": 0.5, "truncate": false, "mscale": 2.0, "mscale_all_dim": 0.5,
    });
    TinyModel::of("Qwen3ForCausalLM", "qwen3")
        .with_all(json!({"use_sliding_window": false, "sliding_window": WINDOW, "max_window_layers": 0}))
        .with("rope_scaling", yarn)
        .with_head_norms(1.25)
}

fn phi3() -> TinyModel {
    let longrope = json!({
        "type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
        "long_factor": [1.0, 1.5, 2.5, 4.0, 6.0, 9.0],
    });
    TinyModel::of("Phi3ForCausalLM", "phi3")
        .with_all(json!({
            "num_attention_heads": 6, "num_key_value_heads": 3, "partial_rotary_factor": 0.75, "sliding_window": 50,
            "original_max_position_embeddings": TRAINED_POSITIONS, "rope_scaling": longrope, "pad_token_id": 0,
        }))
        .without(&["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"])
        .in_layers("self_attn.qkv_proj.weight", &[(6 + 2 * 3) * 16, 96], 0.0, 0.1875)
        .in_layers("self_attn.o_proj.weight", &[96, 6 * 16], 0.0, 0.125)
        .in_layers("mlp.gate_up_proj.weight", &[2 * 200, 96], 0.0, 0.25)
}

fn gemma3() -> TinyModel {
    let mut model = TinyModel::of("Gemma3ForCausalLM", "gemma3_text")
        .with_all(json!({
            "sliding_window": WINDOW, "sliding_window_pattern": 2, "query_pre_attn_scalar": 9,
            "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        }))
        .without(&["lm_head"])
        .with_head_norms(0.0)
        .random("model.embed_tokens.weight", &[312, 96], 0.0, 0.125)
        // Of either sign, or the tied head would only repeat the last token.
        .random("model.norm.weight", &[96], -1.0, 8.0);
    for norm in ["input", "post_attention", "pre_feedforward", "post_feedforward"] {
        model = model.in_layers(&format!("{norm}_layernorm.weight"), &[96], 0.0, 0.5);
    }
    model
}

/// Two full layers and four sliding ones, so that each KV cache group has several, and they are not neighbours.
fn gemma3_deep() -> TinyModel {
    let shallow = gemma3();
    let mut model = shallow.clone().with_all(json!({"num_hidden_layers": 6, "sliding_window_pattern": 3}));
    for (name, tensor) in &shallow.tensors {
        let Some(name) = name.strip_prefix("model.layers.0.") else { continue };
        let spread = tensor.values.iter().copied().fold(0.0, f32::max);
        model = model.in_layers(name, &tensor.shape, 0.0, 2f32.powf(spread.log2().ceil()));
    }
    model
}

/// Of the vision tower it has just one tensor.
fn gemma3_vision() -> TinyModel {
    let text = gemma3();
    let config = json!({
        "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "torch_dtype": "bfloat16",
        "text_config": text.config, "mm_tokens_per_image": 4,
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
            "num_attention_heads": 1, "image_size": 28, "patch_size": 14, "vision_use_head": false,
        },
    });
    let tensors =
        text.tensors.iter().map(|(name, tensor)| (format!("language_model.{name}"), tensor.clone())).collect();
    TinyModel { config, tensors, ..text }
        .random("vision_tower.vision_model.post_layernorm.weight", &[8], 1.0, 0.5)
        .random("multi_modal_projector.mm_input_projection_weight", &[8, 96], 0.0, 0.5)
}

fn mixtral() -> TinyModel {
    TinyModel::of("MixtralForCausalLM", "mixtral")
        .with_all(json!({"num_local_experts": 5, "num_experts_per_tok": 2}))
        .with_experts("block_sparse_moe", ["w1", "w3", "w2"], 5, 200)
}

fn qwen3_moe() -> TinyModel {
    TinyModel::of("Qwen3MoeForCausalLM", "qwen3_moe")
        .with_all(json!({
            "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 88, "norm_topk_prob": false,
            "decoder_sparse_step": 1, "mlp_only_layers": [],
        }))
        .with_head_norms(1.25)
        .with_experts("mlp", ["gate_proj", "up_proj", "down_proj"], 12, 88)
}

/// A dense layer, and then one with experts of another width.
fn qwen3_moe_dense_first() -> TinyModel {
    let mut model = qwen3_moe().with("mlp_only_layers", json!([0])).without(&["layers.0.mlp."]);
    model.tensors.extend(TinyModel::default().tensors.into_iter().filter(|(name, _)| name.contains("layers.0.mlp.")));
    model
}

impl TinyModel {
    /// Changes several fields of the config.
    pub fn with_all(self, fields: Value) -> Self {
        fields.as_object().unwrap().iter().fold(self, |model, (field, value)| model.with(field, value.clone()))
    }

    /// Draws a tensor of this name for every layer, in place of any that is there.
    pub fn in_layers(self, name: &str, shape: &[usize], middle: f32, spread: f32) -> Self {
        let layers = 0..self.config["num_hidden_layers"].as_u64().unwrap();
        layers.fold(self, |model, layer| model.random(&format!("model.layers.{layer}.{name}"), shape, middle, spread))
    }

    fn of(architecture: &str, model_type: &str) -> Self {
        Self::default().with("architectures", json!([architecture])).with("model_type", model_type)
    }

    pub(crate) fn random(mut self, name: &str, shape: &[usize], middle: f32, spread: f32) -> Self {
        let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
        self.tensors
            .insert(name.to_owned(), Tensor::random(&mut fastrand::Rng::with_seed(seed), shape, middle, spread));
        self
    }

    pub(crate) fn without(mut self, parts: &[&str]) -> Self {
        self.tensors.retain(|name, _| !parts.iter().any(|part| name.contains(part)));
        self
    }

    fn with_head_norms(self, middle: f32) -> Self {
        self.in_layers("self_attn.q_norm.weight", &[16], middle, 0.5).in_layers(
            "self_attn.k_norm.weight",
            &[16],
            middle,
            0.5,
        )
    }

    fn with_experts(self, block: &str, [gate, up, down]: [&str; 3], experts: usize, width: usize) -> Self {
        let routed = self.without(&[".mlp."]).in_layers(&format!("{block}.gate.weight"), &[experts, 96], 0.0, 0.25);
        (0..experts).fold(routed, |model, expert| {
            let name = |matrix| format!("{block}.experts.{expert}.{matrix}.weight");
            model
                .in_layers(&name(gate), &[width, 96], 0.0, 0.25)
                .in_layers(&name(up), &[width, 96], 0.0, 0.25)
                .in_layers(&name(down), &[96, width], 0.0, 0.0625)
        })
    }
}
