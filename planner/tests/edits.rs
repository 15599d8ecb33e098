//! Editing a parsed model's sizes gives the plan that editing its `config.json` does.

use std::num::NonZeroU32;

use serde_json::{Value, json};
use shardwright_planner::{Gpu, GpuNode, Hardware, ModelConfig, Request, plan};

const LLAMA: &str = include_str!("configs/llama-3.1-8b.json");
const MIXTRAL: &str = include_str!("configs/mixtral-8x7b.json");
const GEMMA: &str = include_str!("configs/gemma-3-27b.json");

fn assert_same(config: &str, pointer: &str, value: Value, edit: fn(&mut ModelConfig)) {
    let sizes = |model: &ModelConfig| {
        let node = Hardware::Gpus(GpuNode { gpu: Gpu::known("H100").unwrap(), count: 8 });
        let plan = plan(model, &Request::default(), &node).unwrap();
        (model.parameters(), model.max_shards(), plan.kv_cache_tokens(), Vec::from_iter(plan.memory()))
    };
    let (mut model, mut file) = (ModelConfig::parse(config).unwrap(), serde_json::from_str::<Value>(config).unwrap());
    let before = sizes(&model);
    edit(&mut model);
    *file.pointer_mut(pointer).unwrap() = value;
    assert_eq!(sizes(&model), sizes(&ModelConfig::parse(&file.to_string()).unwrap()), "{pointer}");
    assert_ne!(sizes(&model), before, "{pointer}");
}

#[test]
fn an_edited_size_counts_in_the_plan() {
    assert_same(LLAMA, "/num_hidden_layers", json!(100), |model| model.layers = 100);
    assert_same(LLAMA, "/intermediate_size", json!(16), |model| model.intermediate = 16);
    assert_same(LLAMA, "/vocab_size", json!(1000), |model| model.vocab = 1000);
    assert_same(MIXTRAL, "/num_local_experts", json!(4), |model| model.experts.as_mut().unwrap().count = 4);
    assert_same(GEMMA, "/text_config/num_hidden_layers", json!(12), |model| model.layers = 12);
    assert_same(GEMMA, "/text_config/sliding_window", json!(4096), |model| {
        model.sliding.as_mut().unwrap().window = NonZeroU32::new(4096).unwrap();
    });
}
