//! Trained embedders and a reranker give what sentence-transformers gives, on the CPU and on simulated GPUs.

use shardwright_tests::checks::pooling::Activation::Identity;
use shardwright_tests::checks::pooling::{
    DISTANCE, assert_at_most, embeddings, rankings, worst_distance, worst_logit_error,
};
use shardwright_tests::fetch_model;
use shardwright_tests::server::{Server, serve};

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
const E5: &str = "intfloat/e5-small-v2";
const MPNET: &str = "sentence-transformers/all-mpnet-base-v2";
const MS_MARCO: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

const INT8: &str = "--quantization int8";
/// Rounding its weights alone moves all-MiniLM-L6-v2 by about 0.02.
const INT8_DISTANCE: f32 = 0.025;
/// The reranker's logits span about 20.
const LOGIT_ERROR: f32 = 0.02;
const INT8_LOGIT_ERROR: f32 = 0.04;

fn name(repo: &str) -> &str {
    repo.split_once('/').unwrap().1
}

fn on_the_cpu(repo: &str, flags: &str) -> Server {
    serve(fetch_model(repo), &format!("--device cpu {flags}")).ready()
}

fn on_gpus(repo: &str, gpus: usize) -> Server {
    let flags = format!("--device cuda --shards {gpus} --max-context 16 --max-batch-tokens 16");
    serve(fetch_model(repo), &flags).on("3xA10G").ready()
}

fn assert_embeds(repo: &str, flags: &str, bound: f32) {
    let error = worst_distance(&on_the_cpu(repo, flags), &embeddings(name(repo)));
    assert_at_most(&format!("{repo} {flags}"), error, bound);
}

fn assert_reranks(flags: &str, bound: f32) {
    let error = worst_logit_error(&on_the_cpu(MS_MARCO, flags), &rankings(name(MS_MARCO)), Identity);
    assert_at_most(&format!("{MS_MARCO} {flags}"), error, bound);
}

#[test]
fn minilm_e5_and_ms_marco_match_on_the_cpu() {
    assert_embeds(MINILM, "", DISTANCE);
    assert_embeds(MINILM, &format!("--shards 2 {INT8}"), INT8_DISTANCE);
    assert_embeds(E5, "--shards 3", DISTANCE);
    assert_reranks("--shards 2", LOGIT_ERROR);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn all_match_at_one_two_and_three_shards_and_in_int8() {
    for flags in ["--shards 1", "--shards 2", "--shards 3"] {
        [MINILM, E5, MPNET].into_iter().for_each(|repo| assert_embeds(repo, flags, DISTANCE));
        assert_reranks(flags, LOGIT_ERROR);
    }
    assert_embeds(MINILM, INT8, INT8_DISTANCE);
    [E5, MPNET].into_iter().for_each(|repo| assert_embeds(repo, INT8, DISTANCE));
    assert_reranks(INT8, INT8_LOGIT_ERROR);
}

/// The simulator is slow, so it gets only the first cases, which are short.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn minilm_e5_and_ms_marco_match_on_gpus() {
    for (repo, gpus) in [(MINILM, 1), (E5, 2)] {
        let error = worst_distance(&on_gpus(repo, gpus), &embeddings(name(repo))[..2]);
        assert_at_most(&format!("{repo} on {gpus} GPUs"), error, DISTANCE);
    }
    let error = worst_logit_error(&on_gpus(MS_MARCO, 3), &rankings(name(MS_MARCO))[..1], Identity);
    assert_at_most(&format!("{MS_MARCO} on 3 GPUs"), error, LOGIT_ERROR);
}
