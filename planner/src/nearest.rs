//! For a model of an unknown architecture: what it needs that we lack, and the family that is most like it.

use crate::fields::{Fields, Parsed};

/// Fields that only a model with some feature has, with that feature.
const MISSING: [(&[&str], &str); 9] = [
    (&["index_topk", "index_n_heads"], "DeepSeek's sparse attention, with its indexer"),
    (&["compress_ratios", "compress_rates"], "attention over a compressed cache"),
    (&["hc_mult"], "hyper-connections"),
    (&["sparse_attention_config", "index_block_size"], "block-sparse attention"),
    (&["linear_attn_config"], "Kimi's delta attention"),
    (&["block_configs"], "layers that each have their own shape (`block_configs`)"),
    (&["attention_chunk_size"], "chunked attention"),
    (&["altup_num_inputs"], "alternating updates (AltUp)"),
    (&["alibi", "use_alibi"], "ALiBi"),
];

/// Fields that tell what a model is like, with our family that has them. The first that matches counts.
const ALIKE: [(&[&str], &str); 10] = [
    (&["kv_lora_rank", "q_lora_rank"], "DeepSeek-V3"),
    (&["linear_conv_kernel_dim", "linear_attn_config"], "Qwen3.5"),
    (&["ssm_state_size", "mamba_d_state", "state_size"], "Nemotron-H"),
    (&["use_routing_bias"], "MiniMax-M2"),
    (&["n_routed_experts"], "GLM-4.5"),
    (&["num_local_experts"], "Mixtral"),
    (&["num_experts"], "Qwen3-MoE"),
    (&["query_pre_attn_scalar", "final_logit_softcapping"], "Gemma 3"),
    (&["decoder_layers", "num_decoder_layers"], "BART"),
    (&["type_vocab_size"], "BERT"),
];

/// For a model with none of those fields: how its `model_type` starts, with our family of that line.
#[rustfmt::skip]
const RELATED: [(&str, &str); 8] = [
    ("qwen2", "Qwen2"), ("qwen", "Qwen3"), ("gemma", "Gemma 2"), ("phi", "Phi-3"), ("glm", "GLM-4.5"),
    ("olmo", "OLMo 3"), ("granite", "Granite"), ("mistral", "Mistral"),
];

/// A model may have the name of a family that we know, and such a feature too.
pub fn refuse_missing_features(config: &Fields) -> Parsed<()> {
    let field = MISSING.iter().flat_map(|(fields, _)| *fields).find(|field| is_set(config, field));
    field.map_or(Ok(()), |field| Err(config.unsupported(field, format!("leaving it out; {}", needs(config)))))
}

fn is_set(config: &Fields, field: &str) -> bool {
    config.get(field).is_some_and(|value| *value != false)
}

/// Says both, for a refusal.
pub fn needs(file: &Fields) -> String {
    let text_model = file.nested("text_config").ok().flatten().unwrap_or_else(|| file.clone());
    let has = |(fields, _): &(&[&str], &str)| fields.iter().any(|field| is_set(&text_model, field));
    let model_type = file.text("model_type").ok().flatten().unwrap_or_default();
    let related = RELATED.into_iter().find(|(start, _)| model_type.starts_with(start)).map(|(_, family)| family);
    let nearest = ALIKE.into_iter().find(has).map(|(_, family)| family).or(related).unwrap_or("Llama");
    let classes = file.get("architectures").map(ToString::to_string).unwrap_or_default();
    let mut missing = Vec::from_iter(MISSING.into_iter().filter(has).map(|(_, feature)| feature));
    missing.extend(classes.contains("Classification").then_some("a classifier's head"));
    let missing = if missing.is_empty() { "a family of its own".to_owned() } else { missing.join(", and ") };
    format!("this model needs {missing}, and the nearest family that works is {nearest}")
}
