//! Every family gives on GPUs what transformers gives.

use shardwright_tests::checks::families::{MEAN_TOLERANCE, assert_agrees, reference};
use shardwright_tests::families::{NAMES, family};
use shardwright_tests::reference::Agreement;
use shardwright_tests::server::serve;

/// Steps that take both kernels of the experts, and decode graphs with padding.
const ON_GPUS: &str = "--device cuda --max-batch-tokens 64 --max-batch-sequences 8";

fn assert_agrees_on_gpus(name: &str, shards: u32) {
    let folder = family(name).in_folder();
    let server = serve(folder.path(), &format!("{ON_GPUS} --shards {shards}")).on("3xA10G").ready();
    assert_agrees(&format!("{name} on {shards} GPUs"), Agreement::batched(&server, &reference(name)), MEAN_TOLERANCE);
}

/// Between them, these use every op and every option of one.
#[test]
fn the_most_unlike_families_match_on_gpus() {
    for (name, shards) in [("qwen2", 1), ("phi3", 2), ("gemma3", 2), ("mixtral", 3), ("qwen3-moe-dense-first", 1)] {
        assert_agrees_on_gpus(name, shards);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_family_matches_on_gpus_at_even_and_uneven_splits() {
    for name in NAMES {
        assert_agrees_on_gpus(name, 2);
        assert_agrees_on_gpus(name, 3);
    }
}
