//! A property test of the config parser: any part of a valid config.json is replaced with arbitrary JSON.

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;
use shardwright_planner::{Hardware, ModelConfig, Request, plan};
use shardwright_tests::fuzz::{graft, seeded, values};

/// Keys and strings that the parser recognises.
const WORDS: &str = "rope_type type llama3 default factor rope_theta float16 float32 llama LlamaForCausalLM silu";

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn a_config_is_refused_or_gives_a_plan_that_can_be_run(
        damage in prop::collection::vec((prop::collection::vec(any::<Index>(), 1..3), values(WORDS)), 1..3),
    ) {
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 300, "head_dim": 16,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5,
            "hidden_act": "silu", "rope_theta": 1e4, "tie_word_embeddings": true, "rope_scaling": {
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        });
        damage.into_iter().for_each(|(path, value)| graft(&mut config, &path, value));
        if let Ok(model) = ModelConfig::parse(&config.to_string())
            && let Ok(plan) = plan(&model, &Request::default(), &Hardware::Cpu)
        {
            prop_assert!(plan.full_sequences() >= 1 && plan.max_batch_sequences() >= 1);
            prop_assert!(model.norm_epsilon.is_finite() && model.norm_epsilon >= 0.0, "{config}");
            prop_assert!(model.rope.frequencies(model.head_dim).iter().all(|each| each.is_finite()), "{config}");
        }
    }
}
