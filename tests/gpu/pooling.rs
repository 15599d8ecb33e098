//! Embedders and rerankers on GPUs give what sentence-transformers gives.

use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::pooling::Activation::Sigmoid;
use shardwright_tests::checks::pooling::{
    DISTANCE, assert_at_most, embeddings, rankings, worst_distance, worst_logit_error,
};
use shardwright_tests::pooling::{EMBEDDERS, RERANKERS, embedder, reranker};
use shardwright_tests::server::{Server, serve};

const INT8: &str = "--quantization int8";

fn start(model: &TinyModel, gpus: usize, flags: &str) -> Server {
    let flags = format!("--device cuda --shards {gpus} --max-batch-tokens 192 {flags}");
    serve(model.in_folder().path(), &flags).on("3xA10G").ready()
}

fn assert_embeds(name: &str, gpus: usize, flags: &str, bound: f32) {
    let error = worst_distance(&start(&embedder(name), gpus, flags), &embeddings(name)[1..5]);
    assert_at_most(&format!("{name} on {gpus} GPUs {flags}"), error, bound);
}

fn assert_reranks(name: &str, gpus: usize, flags: &str, bound: f32) {
    let error = worst_logit_error(&start(&reranker(name), gpus, flags), &rankings(name)[..1], Sigmoid);
    assert_at_most(&format!("{name} on {gpus} GPUs {flags}"), error, bound);
}

#[test]
fn the_most_unlike_embedders_and_a_reranker_match_on_gpus() {
    assert_embeds("modernbert", 2, "", DISTANCE);
    assert_embeds("mpnet", 1, INT8, DISTANCE);
    assert_reranks("bert", 3, "", 0.02);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_embedder_and_reranker_matches_on_one_two_or_three_gpus() {
    for (index, name) in EMBEDDERS.into_iter().enumerate() {
        assert_embeds(name, index % 3 + 1, "", DISTANCE);
    }
    for (index, name) in RERANKERS.into_iter().enumerate() {
        assert_reranks(name, index + 1, "", 0.02);
    }
    assert_reranks("xlm-roberta", 2, INT8, 0.05);
}
