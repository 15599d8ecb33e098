//! Room for LoRA adapters.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use shardwright_planner::layout::{BatchShape, Role};
use shardwright_planner::{
    Alternative, Bytes, Gpu, GpuNode, Hardware, LoraConfig, ModelConfig, Refusal, Request, plan, plan_over_nodes,
};

const CONFIGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/configs");

fn model(name: &str, lora: Option<LoraConfig>) -> ModelConfig {
    let mut model = ModelConfig::parse(&std::fs::read_to_string(format!("{CONFIGS}/{name}.json")).unwrap()).unwrap();
    model.lora = lora;
    model
}

fn all_models() -> Vec<String> {
    let files = std::fs::read_dir(CONFIGS).unwrap().map(|entry| entry.unwrap().path());
    let mut names = Vec::from_iter(files.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned()));
    names.sort();
    names
}

fn node(gpu: &str) -> Hardware {
    Hardware::Gpus(GpuNode { gpu: Gpu::known(gpu).unwrap(), count: 1 })
}

#[test]
fn the_slots_hold_what_peft_counts_and_the_cache_pays_for_them() {
    let [without, with] = [None, Some(LoraConfig::new(8, 16))]
        .map(|lora| plan(&model("llama-3.1-8b", lora), &Request::default(), &node("H100")).unwrap());
    // PEFT's count for all linear layers at rank 16, and then the head's.
    let slots = Bytes(2 * 8 * (41_943_040 + 16 * (4096 + 128_256)));
    let (before, after) = (without.tightest_rank(), with.tightest_rank());
    assert!((slots..slots + Bytes::mib(1)).contains(&after.lora), "{:?}", after.lora);
    assert_eq!((before.lora, after.weights - before.weights), (Bytes(0), after.lora));
    assert!(after.total() <= after.budget && after.kv_cache + after.lora < before.kv_cache);
    assert!(with.graph_memory() > without.graph_memory() * 2 && with.host_memory() > without.host_memory());
    assert!(with.describe(&node("H100")).contains("8 LoRA adapters of rank 16 or less, in 673 MiB per shard"));
}

#[test]
fn too_many_slots_are_refused_with_how_many_would_fit() {
    let with = |slots, rank| {
        plan(&model("llama-3.1-8b", Some(LoraConfig::new(slots, rank))), &Request::default(), &node("A10G"))
    };
    let Err(Refusal::DoesNotFit(rejection)) = with(64, 64) else { panic!("it fits") };
    assert!(rejection.to_string().contains("LoRA slots 21.01"), "{rejection}");
    let fewer =
        |each: &Alternative| if let Alternative::MaxLoras { max_loras } = each { Some(*max_loras) } else { None };
    let most = rejection.alternatives.iter().find_map(fewer).unwrap();
    assert!(with(most, 64).is_ok() && with(most + 1, 64).is_err());
    for (slots, rank, cause) in
        [(0, 8, "maxLoras must be from 1 to 256"), (1, 513, "maxLoraRank must be from 1 to 512")]
    {
        assert!(with(slots, rank).unwrap_err().to_string().contains(cause));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..shardwright_tests::fuzz::seeded() })]

    #[test]
    fn slots_lie_apart_between_weights_and_workspace_and_the_ranks_cover_every_module(
        name in select(all_models()), slots in 1..5u32, rank in 1..70u32, shards in 1..4u32, nodes in 1..3u32,
        tokens in 1..=256usize,
    ) {
        let request = Request { shards: Some(shards), ..Request::default() };
        let model = model(&name, Some(LoraConfig::new(slots, rank)));
        let plan = plan_over_nodes(&model, &request, &Hardware::Cpu, nodes..=nodes).unwrap();
        let mut covered = BTreeMap::new();
        for layout in plan.ranks() {
            let mut end = layout.weights.bytes().0;
            for slice in layout.lora_slices() {
                if slice.index == 0 {
                    prop_assert!(slice.weights.slots.offset >= end && slice.weights.shape.max_rank >= rank as usize);
                    end = slice.weights.slots.span().end as u64;
                }
                let rows: u64 = slice.rows.iter().map(|run| run.end - run.start).sum();
                prop_assert_eq!(rows as usize, slice.weights.shape.widths[slice.index]);
                let missing = covered.entry(slice.module).or_insert(slice.shape[0] * slice.shape[1]);
                *missing = missing.saturating_sub(rows * (slice.columns.end - slice.columns.start));
            }
            // Any step fits the workspace, and has LoRA after every product or after none.
            for has_lora in [false, true] {
                let pass = layout.lower_each_kind_of_layer(BatchShape { has_lora, ..BatchShape::prefill(tokens, tokens.min(32)) }).unwrap();
                for pair in pass.windows(2) {
                    prop_assert_eq!(pair[1].role == Role::Lora, has_lora && pair[0].matmul().is_some());
                }
            }
            prop_assert!(layout.workspace.regions().all(|region| region.offset >= end));
        }
        prop_assert!(covered.len() as u64 > model.layers && covered.values().all(|missing| *missing == 0));
    }
}
