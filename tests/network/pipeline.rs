//! SmolLM2 over several processes gives what transformers gives.

use shardwright_tests::group::nodes;
use shardwright_tests::reference::{Agreement, Case, cases};
use shardwright_tests::{TOLERANCE, fetch_model, smollm2};

const MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

fn reference() -> Vec<Case> {
    cases("smollm2-360m-instruct")
}

#[test]
fn the_smallest_model_matches_in_two_stages() {
    let group = nodes(smollm2(), 2, "--device cpu --threads 1 --max-batch-tokens 32").ready();
    let short = Vec::from_iter(cases("smollm2-135m-instruct").into_iter().filter(|case| case.prompt_ids.len() < 50));
    Agreement::batched(&group, &short).assert_within(TOLERANCE, 50);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn two_and_three_stages_match_and_the_leader_holds_only_its_own() {
    for count in [2, 3] {
        let group = nodes(fetch_model(MODEL), count, "--device cpu --threads 1").ready();
        Agreement::batched(&group, &reference()).assert_within(TOLERANCE, 80);
        println!("the RSS of the leader of {count} has been {} MiB", group.peak_memory() >> 20);
        assert!(group.peak_memory() < (9 << 30) / 10);
        group.assert_within_plan();
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn two_and_three_stages_match_on_gpus() {
    let short = Vec::from_iter(reference().iter().filter(|case| case.prompt_ids.len() < 20).map(|case| case.first(8)));
    for count in [2, 3] {
        let flags = "--device cuda --max-context 64 --max-batch-tokens 16 --max-batch-sequences 4";
        let group = nodes(fetch_model(MODEL), count, flags).ready_on("1xA10G");
        Agreement::batched(&group, &short).assert_within(TOLERANCE, 16);
        assert_eq!(group.get("/info").1["links"][count - 2]["transport"], "nccl");
    }
}
