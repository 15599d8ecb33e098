//! Programs written against the released `crds`, `hub` and `planner`. Together they name every public item.
//!
//! If one stops compiling, a user's program does too. Do not edit it: bring the item back, as a deprecated alias if
//! it was renamed.
#![allow(deprecated)]

/// Compiles only if each type has all of the traits.
macro_rules! implements {
    ([$($type:ty),+]: $($bounds:tt)+) => {{
        fn check<T: $($bounds)+>() {}
        $(check::<$type>();)+
    }};
}

/// Compiles only if the struct has these public fields, of exactly these types.
macro_rules! has_fields {
    ($struct:ty { $($field:ident: $type:ty),+ $(,)? }) => {
        $(let _: fn(&mut $struct) -> *mut $type = |value| &raw mut value.$field;)+
    };
}

mod added_by_1955872;
mod crds;
mod hub;
mod planner;

const LLAMA_2_70B: &str = r#"{
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000,
    "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "torch_dtype": "float16"
}"#;

/// Llama-2-70B's config with some fields added or replaced.
fn llama_with(fields: serde_json::Value) -> shardwright_planner::ModelConfig {
    let mut config: serde_json::Map<_, _> = serde_json::from_str(LLAMA_2_70B).unwrap();
    config.extend(fields.as_object().unwrap().clone());
    shardwright_planner::ModelConfig::parse(&serde_json::to_string(&config).unwrap()).unwrap()
}
