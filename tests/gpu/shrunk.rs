//! On GPUs, checkpoints that transformers wrote from shrunk published configs give what it gives.

use std::panic::catch_unwind;

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::server::{Server, serve};
use shardwright_tests::shrunk::{names, shrunk};

use crate::with;

/// Graphs of 4 and 8 sequences, so those of three and five are padded.
const FLAGS: &str = "--device cuda --max-batch-sequences 8";

fn start(name: &str, flags: &str) -> Server {
    serve(shrunk(name).in_folder().path(), &format!("{FLAGS} {flags}")).on("3xA10G").ready()
}

fn assert_matches_on_one_gpu(name: &str) {
    let (server, reference) = (start(name, "--max-batch-tokens 256"), Reference::of(name));
    reference.assert_matches(name, &server);
    reference.assert_matches_from_the_prefix_cache(name, &server);
}

fn assert_matches_in_chunks(name: &str, shards: u32) {
    let server = start(name, &format!("--shards {shards} --max-batch-tokens 32"));
    Reference::of(name).assert_matches(&format!("{name} on {shards} GPUs"), &server);
}

#[test]
fn a_recurrent_model_matches_whole_and_from_the_prefix_cache() {
    assert_matches_on_one_gpu("qwen3.5-moe");
}

#[test]
fn the_most_unlike_families_match_on_several_gpus() {
    for (name, shards) in [("gemma4-moe", 2), ("gpt-oss", 2), ("minimax-m2", 3), ("deepseek-v3", 2), ("nemotron-h", 2)]
    {
        assert_matches_in_chunks(name, shards);
    }
}

/// Goes on after a failure, since it takes minutes to get there again.
fn assert_for_every_family(check: fn(usize, &str)) {
    let failed = names().enumerate().filter(|(index, name)| catch_unwind(|| check(*index, name)).is_err());
    assert_eq!(Vec::from_iter(failed.map(|(_, name)| name)), [""; 0]);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_family_matches_on_one_gpu() {
    assert_for_every_family(|_, name| assert_matches_on_one_gpu(name));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_family_matches_on_two_or_three_gpus() {
    assert_for_every_family(|index, name| assert_matches_in_chunks(name, [3, 2][index % 2]));
}

/// The warmup times FP8 products for steps that have far more tokens than a batch has sequences.
#[test]
fn a_hybrid_in_fp8_starts() {
    let mut config = shrunk("qwen3.5").config;
    let sizes = json!({"hidden_size": 128, "intermediate_size": 128, "linear_value_head_dim": 32, "head_dim": 32});
    config["text_config"] = with(config["text_config"].take(), sizes);
    config["quantization_config"] = json!({"quant_method": "fp8", "activation_scheme": "dynamic"});
    let folder = TinyModel { config, ..TinyModel::default() }.in_folder();
    let flags = "--device cuda --random-weights --max-batch-tokens 64 --max-batch-sequences 4 --memory-fraction 0.03";
    let log = serve(folder.path(), flags).on("1xH100").ready().log();
    assert!(log.contains("large shapes in FP8"), "{log}");
}
