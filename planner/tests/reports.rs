//! What travels between the pods and the operator.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use shardwright_planner::{ModelConfig, Shortfall};

const LLAMA_8B: &str = include_str!("configs/llama-3.1-8b.json");

#[test]
fn the_essentials_of_a_bloated_config_are_small_and_the_same_model() {
    let mut config: Value = serde_json::from_str(LLAMA_8B).unwrap();
    config["notes"] = "long ".repeat(2000).into();
    for number in 0..500 {
        config[format!("extra_{number}")] = number.into();
    }
    let pruned = ModelConfig::prune_json(&format!("\u{feff}{config}")).unwrap();
    assert!(pruned.len() < 512, "{pruned}");
    assert_eq!(ModelConfig::parse(&pruned), ModelConfig::parse(LLAMA_8B));

    config["hidden_act"] = json!("gelu");
    assert!(ModelConfig::prune_json(&config.to_string()).unwrap_err().to_string().contains("hidden_act"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_shortfall_is_read_back_whatever_words_come_before_it(
        words in "(shortfall=)?\\PC*[.]", gpu_bytes: u64, extra_bytes: u64,
    ) {
        let shortfall = Shortfall::Overhead { gpu_bytes, extra_bytes };
        let message = format!("{words}: {shortfall}\n");
        prop_assert_eq!(Shortfall::split(&message), (words.as_str(), Some(shortfall)));
        prop_assert_eq!(Shortfall::split(&words), (words.as_str(), None));
    }
}
