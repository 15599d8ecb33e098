//! Every embedder and reranker gives on the CPU what sentence-transformers gives.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::pooling::Activation::Sigmoid;
use shardwright_tests::checks::pooling::{
    DISTANCE, assert_at_most, distance, embed, embeddings, rankings, worst_distance, worst_logit_error,
};
use shardwright_tests::concurrently;
use shardwright_tests::pooling::{EMBEDDERS, RERANKERS, embedder, reranker};
use shardwright_tests::reference::saved_config;
use shardwright_tests::server::{Server, serve};

/// What is left in f16 is rounding, which is far less than `DISTANCE`.
const F16_DISTANCE: f32 = 0.003;

fn start(model: &TinyModel, flags: &str) -> Server {
    serve(model.in_folder().path(), flags).ready()
}

fn all_match(first_shards: usize) {
    let shards = || (1..=3).cycle().skip(first_shards - 1);
    for (name, shards) in EMBEDDERS.into_iter().zip(shards()) {
        let server = start(&embedder(name), &format!("--dtype float16 --shards {shards}"));
        assert_at_most(&format!("{name} on {shards}"), worst_distance(&server, &embeddings(name)), F16_DISTANCE);
    }
    for (name, shards) in RERANKERS.into_iter().zip(shards()) {
        let server = start(&reranker(name), &format!("--shards {shards}"));
        assert_at_most(&format!("{name} on {shards}"), worst_logit_error(&server, &rankings(name), Sigmoid), 0.003);
    }
}

#[test]
fn every_embedder_and_reranker_matches_at_one_two_or_three_shards() {
    all_match(1);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_embedder_and_reranker_matches_at_the_other_shard_counts() {
    [2, 3].into_iter().for_each(all_match);
}

#[test]
fn every_embedder_and_reranker_matches_with_its_config_as_transformers_5_saves_it() {
    for name in EMBEDDERS {
        let model = TinyModel { config: saved_config("embedders", name), ..embedder(name) };
        assert_at_most(name, worst_distance(&start(&model, ""), &embeddings(name)[2..4]), DISTANCE);
    }
    for name in RERANKERS {
        let model = TinyModel { config: saved_config("rerankers", name), ..reranker(name) };
        assert_at_most(name, worst_logit_error(&start(&model, ""), &rankings(name)[..1], Sigmoid), 0.01);
    }
}

#[test]
fn the_most_unlike_embedders_and_a_reranker_are_close_in_int8() {
    let flags = |shards| format!("--quantization int8 --shards {shards}");
    for (name, shards) in [("modernbert", 1), ("qwen3", 3)] {
        assert_at_most(name, worst_distance(&start(&embedder(name), &flags(shards)), &embeddings(name)), 0.05);
    }
    assert_at_most("bert", worst_logit_error(&start(&reranker("bert"), &flags(2)), &rankings("bert"), Sigmoid), 0.08);
}

#[test]
fn an_input_in_mixed_batches_gets_what_it_gets_alone() {
    for name in ["mpnet", "modernbert"] {
        let (server, cases) = (start(&embedder(name), "--dtype float16"), embeddings(name));
        let alone = Vec::from_iter(cases.chunks(1).flat_map(|case| embed(&server, case)));
        // Each request has the inputs in another order, and takes several steps.
        concurrently(&[1, 3, 4], |first| {
            let inputs = Vec::from_iter(cases.iter().cycle().skip(*first).take(9).cloned());
            for (embedding, alone) in embed(&server, &inputs).iter().zip(alone.iter().cycle().skip(*first)) {
                assert!(distance(embedding, alone) < 0.001, "{name}");
            }
        });
    }
}

#[test]
fn a_decoder_embeds_the_same_with_the_prefix_and_the_head_of_a_language_model() {
    let mut model = embedder("qwen3").with("tie_word_embeddings", false);
    model.tensors = model.tensors.into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor)).collect();
    model.tensors.insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
    assert_at_most("qwen3", worst_distance(&start(&model, ""), &embeddings("qwen3")), DISTANCE);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_comparison_notices_each_broken_feature() {
    let changed =
        |name: &'static str, field: &'static str, value: Value| (name, field, embedder(name).with(field, value));
    let zeroed = |name: &'static str, tensor: &'static str| {
        let mut model = embedder(name);
        model.values(tensor).fill(0.0);
        (name, tensor, model)
    };
    for (name, what, model) in [
        changed("bert", "hidden_act", json!("relu")),
        zeroed("bert", "encoder.layer.0.attention.self.query.bias"),
        zeroed("xlm-roberta", "embeddings.token_type_embeddings.weight"),
        zeroed("mpnet", "encoder.relative_attention_bias.weight"),
        changed("modernbert", "local_attention", json!(14)),
        changed("modernbert", "local_rope_theta", json!(16_000)),
        changed("modernbert", "global_attn_every_n_layers", json!(4)),
        changed("mistral", "sliding_window", json!(25)),
        changed("qwen2", "is_causal", json!(true)),
    ] {
        let error = worst_distance(&start(&model, "--dtype float16"), &embeddings(name));
        assert!(error > DISTANCE, "{name} with another {what}: {error}");
    }
}
