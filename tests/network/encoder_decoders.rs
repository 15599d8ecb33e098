//! Trained encoder-decoder models give what transformers gives, on the CPU and on simulated GPUs.

use shardwright_tests::checks::encoder_decoders::{Agreement, Bounds, cases};
use shardwright_tests::fetch_model;
use shardwright_tests::server::serve;

const T5: &str = "google-t5/t5-small";
const FLAN_T5: &str = "google/flan-t5-small";
const BART: &str = "facebook/bart-large-cnn";

const F16: Bounds = Bounds { worst_error: 0.03, mean_error: 0.004, near_tie: Some(0.02) };
const INT8: Bounds = Bounds { worst_error: 0.7, mean_error: 0.05, near_tie: Some(0.2) };

fn name(repo: &str) -> &str {
    repo.split_once('/').unwrap().1
}

fn assert_matches_on_the_cpu(repo: &str, flags: &str, bounds: Bounds) {
    let server = serve(fetch_model(repo), &format!("--device cpu {flags}")).ready();
    Agreement::batched(&server, &cases(name(repo))).assert_within(&format!("{repo} {flags}"), bounds);
}

/// The simulator is slow, so it gets only the first cases, which are short.
fn assert_matches_on_gpus(repo: &str, gpus: usize, count: usize) {
    let flags = format!("--device cuda --shards {gpus} --max-context 16 --max-batch-tokens 16 --max-batch-sequences 2");
    let server = serve(fetch_model(repo), &flags).on("3xA10G").ready();
    Agreement::batched(&server, &cases(name(repo))[..count]).assert_within(&format!("{repo} on {gpus} GPUs"), F16);
}

#[test]
fn t5_and_flan_t5_match_on_the_cpu() {
    assert_matches_on_the_cpu(T5, "", F16);
    assert_matches_on_the_cpu(T5, "--shards 2 --quantization int8", INT8);
    assert_matches_on_the_cpu(FLAN_T5, "--shards 3", F16);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn t5_and_flan_t5_match_at_the_other_shard_counts() {
    for (repo, shards) in [(T5, 2), (T5, 3), (FLAN_T5, 1), (FLAN_T5, 2)] {
        assert_matches_on_the_cpu(repo, &format!("--shards {shards}"), F16);
    }
    assert_matches_on_the_cpu(FLAN_T5, "--quantization int8", INT8);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn bart_matches_at_one_two_and_three_shards_and_in_int8() {
    for shards in 1..=3 {
        assert_matches_on_the_cpu(BART, &format!("--shards {shards}"), F16);
    }
    assert_matches_on_the_cpu(BART, "--quantization int8", INT8);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn t5_and_flan_t5_match_on_gpus() {
    assert_matches_on_gpus(T5, 2, 2);
    assert_matches_on_gpus(FLAN_T5, 3, 2);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn bart_matches_on_gpus() {
    assert_matches_on_gpus(BART, 2, 1);
}
