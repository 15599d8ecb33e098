//! Models over several nodes: how many, and what each stage holds.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use shardwright_planner::layout::{BatchShape, RankLayout};
use shardwright_planner::{
    Alternative, Bytes, Gpu, GpuNode, Hardware, MAX_NODES, ModelConfig, Plan, Refusal, Request, plan, plan_over_nodes,
};

fn configs() -> String {
    format!("{}/tests/configs", env!("CARGO_MANIFEST_DIR"))
}

fn model(name: &str) -> ModelConfig {
    ModelConfig::parse(&std::fs::read_to_string(format!("{}/{name}.json", configs())).unwrap()).unwrap()
}

fn node(count: u32, gpu: &str) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known(gpu).unwrap(), count })
}

fn on_cpus(model: &ModelConfig, nodes: u32) -> Plan {
    plan_over_nodes(model, &Request::default(), &Hardware::Cpu, nodes..=nodes).unwrap()
}

fn names(rank: &RankLayout) -> BTreeSet<String> {
    rank.weights.slices().map(|slice| slice.name).collect()
}

#[test]
fn a_model_gets_the_fewest_nodes_and_a_rejection_says_how_many() {
    let cases = [
        ("llama-3.1-405b", node(8, "H100"), 2, 8),
        ("deepseek-r1", node(8, "H100"), 2, 8),
        ("llama-2-70b", node(4, "A10G"), 2, 4),
        ("llama-3.3-70b", node(4, "A10G"), 2, 4),
        ("llama-2-13b", node(1, "A10G"), 2, 1),
        ("llama-3.1-405b", node(8, "L40S"), 3, 8),
    ];
    for (name, hardware, nodes, shards) in cases {
        let (model, request) = (model(name), Request::default());
        let found = plan_over_nodes(&model, &request, &hardware, 1..=8).unwrap();
        assert_eq!((found.nodes(), found.shards(), found.memory().count() as u32), (nodes, shards, nodes * shards));
        assert!(found.memory().all(|rank| rank.total() <= rank.budget), "{name}");
        assert!(found.describe(&hardware).starts_with(&format!("Fits on {nodes} nodes of {shards} × ")));

        let Err(Refusal::DoesNotFit(fewer)) = plan_over_nodes(&model, &request, &hardware, 1..=nodes - 1) else {
            panic!("{name} fits on fewer")
        };
        assert_eq!(fewer.alternatives.last(), Some(&Alternative::Nodes { nodes, shards }));
        assert!(fewer.to_string().contains(&format!("it would fit with maxNodes {nodes} (")), "{fewer}");
    }
}

#[test]
fn llama_405b_has_under_52_gib_of_weights_on_each_h100() {
    let found = plan_over_nodes(&model("llama-3.1-405b"), &Request::default(), &node(8, "H100"), 1..=2).unwrap();
    assert!(found.memory().all(|rank| rank.weights < Bytes::mib(52 << 10)));
}

#[test]
fn a_model_that_one_node_holds_stays_on_it() {
    let (model, request, hardware) = (model("llama-2-70b"), Request::default(), node(8, "A10G"));
    let (one, up_to_four) = (plan(&model, &request, &hardware), plan_over_nodes(&model, &request, &hardware, 1..=4));
    assert_eq!(one.unwrap().ranks(), up_to_four.unwrap().ranks());
}

#[test]
fn node_counts_that_cannot_be_are_refused() {
    for (least, most, cause) in [(1, 0, "maxNodes must be from 1"), (1, MAX_NODES + 1, "maxNodes"), (33, 33, "1 to 32")]
    {
        let nodes = least..=most;
        let refusal = plan_over_nodes(&model("llama-3.1-8b"), &Request::default(), &Hardware::Cpu, nodes).unwrap_err();
        assert!(matches!(&refusal, Refusal::InvalidRequest(why) if why.contains(cause)), "{refusal}");
    }
}

#[test]
fn the_stages_of_every_published_model_hold_each_tensor_once_and_share_the_cache() {
    for file in std::fs::read_dir(configs()).unwrap() {
        let name = file.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        let model = model(&name);
        let (whole, staged) = (on_cpus(&model, 1), on_cpus(&model, 3));
        let (all, own) = (names(&whole.ranks()[0]), Vec::from_iter(staged.ranks().iter().map(names)));
        assert_eq!(BTreeSet::from_iter(own.iter().flatten().cloned()), all, "{name}");
        assert_eq!(own.iter().map(BTreeSet::len).sum::<usize>(), all.len() + usize::from(model.tied_embeddings));
        for (rank, own) in staged.ranks().iter().zip(&own) {
            let sample = all.iter().filter(|name| !name.contains("experts."));
            sample.for_each(|name| assert_eq!(rank.weights.is_of_another_stage(name), !own.contains(name), "{name}"));
        }
        let most_cache = |plan: &Plan| plan.memory().map(|rank| rank.kv_cache).max().unwrap();
        assert!(most_cache(&staged) * 2 <= most_cache(&whole), "{name}");
    }
}

#[test]
fn a_stage_keeps_long_contexts_only_for_its_own_full_layers() {
    // Of its 62 layers, 10 are full, so each of these stages has at most one.
    let (model, request) = (model("gemma-3-27b"), Request { max_context_tokens: Some(131_072), ..Request::default() });
    let cache = |nodes| {
        let found = plan_over_nodes(&model, &request, &node(1, "H200"), nodes..=nodes).unwrap().with_least_cache();
        found.memory().map(|rank| rank.kv_cache).max().unwrap()
    };
    assert!(cache(12) * 9 < cache(1), "{} and {}", cache(12), cache(1));
}

/// The least that the largest of `stages` can hold, by trying every cut.
fn best(layers: &[u64], stages: usize, first: u64, last: u64) -> u64 {
    if stages == 1 {
        return first + layers.iter().sum::<u64>() + last;
    }
    let with = |cut: usize| (first + layers[..cut].iter().sum::<u64>()).max(best(&layers[cut..], stages - 1, 0, last));
    (1..=layers.len() + 1 - stages).map(with).min().unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..ProptestConfig::default()
    })]

    #[test]
    fn no_other_cuts_give_a_smaller_largest_stage(
        layers in 2..12usize, nodes in 2..6usize, sparse_step in 1..3u64, vocab in 1..200u64, tied: bool,
        experts in 2..9u64, shards in 1..4u32, tokens in 1..200usize,
    ) {
        let config = json!({
            "model_type": "qwen3_moe", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": layers,
            "moe_intermediate_size": 128, "num_experts": experts, "num_experts_per_tok": 2, "num_attention_heads": 4,
            "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 64 * vocab, "tie_word_embeddings": tied,
            "decoder_sparse_step": sparse_step, "max_position_embeddings": 256,
        });
        let (model, nodes) = (ModelConfig::parse(&config.to_string()).unwrap(), nodes.min(layers));
        let whole = on_cpus(&model, 1);
        let bytes = |part: &str| -> u64 {
            whole.ranks()[0].weights.slices().filter(|slice| slice.name.contains(part)).map(|slice| slice.bytes().0).sum()
        };
        let each = Vec::from_iter((0..layers).map(|layer| bytes(&format!("layers.{layer}."))));
        let largest = on_cpus(&model, nodes as u32).memory().map(|rank| rank.weights.0).max().unwrap();
        prop_assert_eq!(largest, best(&each, nodes, bytes("embed_tokens"), bytes("embed_tokens") + bytes("model.norm")));

        let request = Request { shards: Some(shards), ..Request::default() };
        let sharded = plan_over_nodes(&model, &request, &Hardware::Cpu, nodes as u32..=nodes as u32).unwrap();
        let shape = BatchShape::prefill(tokens, 1);
        for (rank, next) in sharded.ranks().iter().zip(&sharded.ranks()[shards as usize..]) {
            let [sent, received] =
                [rank.intermediate_tensors(shape).unwrap().sent, next.intermediate_tensors(shape).unwrap().received];
            prop_assert!(sent[0].columns == received[0].columns && sent[0].count() >= tokens * 128);
            prop_assert!(rank.lower_to_inspect(shape).is_ok() && next.lower_to_inspect(shape).is_ok());
        }
    }
}
