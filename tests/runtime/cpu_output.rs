//! The CPU back end gives what transformers gives.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::{Dtype, TinyModel};
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::{eventually, serve};

use crate::TOLERANCE;

fn agreement(model: &TinyModel, flags: &str, reference: &str) -> Agreement {
    let folder = model.in_folder();
    Agreement::batched(&serve(folder.path(), flags).ready(), &cases(reference))
}

/// Past 8 shards, the KV heads are replicated.
#[test]
fn every_split_gives_the_same_output() {
    for shards in [1, 2, 3, 5, 8, 11, 16] {
        let flags = format!("--shards {shards} --max-batch-tokens 23");
        agreement(&TinyModel::default(), &flags, "tiny").assert_within(TOLERANCE, 50);
    }
}

#[test]
fn every_storage_format_gives_the_same_output() {
    for (dtype, declared) in [(Dtype::F16, "float16"), (Dtype::F32, "float32"), (Dtype::F16, "bfloat16")] {
        let model = TinyModel { dtype, files: 3, ..TinyModel::default() }.with("torch_dtype", declared);
        agreement(&model, "--shards 3", "tiny").assert_within(TOLERANCE, 50);
    }
}

#[test]
fn tied_embeddings_and_llama3_rope_match_the_reference() {
    let mut model = TinyModel::llama3();
    agreement(&model, "--shards 2", "tiny-llama3").assert_within(TOLERANCE, 50);

    let embedding = model.tensors.remove("model.embed_tokens.weight").unwrap();
    model.tensors.insert("lm_head.weight".into(), embedding);
    agreement(&model, "", "tiny-llama3").assert_within(TOLERANCE, 50);
}

#[test]
fn the_comparison_notices_a_broken_feature() {
    let broken = [
        (TinyModel::llama3().with("rope_scaling", Value::Null), "tiny-llama3"),
        (TinyModel::default().with("rope_theta", 1200), "tiny"),
        (TinyModel::default().with("rms_norm_eps", 0.01), "tiny"),
        (TinyModel::default().with("tie_word_embeddings", true), "tiny"),
    ];
    for (model, reference) in broken {
        let agreement = agreement(&model, "", reference);
        assert!(agreement.worst_error > 2.0 * TOLERANCE, "{agreement:?} with {}", model.config);
    }
}

#[test]
fn a_seed_gives_the_same_sample_at_any_shard_count_and_under_preemption() {
    let folder = TinyModel::default().with("torch_dtype", "float16").in_folder();
    let request = |seed| {
        json!({
            "prompt": "go", "seed": seed, "top_p": 0.8, "max_tokens": 240, "ignore_eos": true, "return_token_ids": true
        })
    };
    let server = serve(folder.path(), "").ready();
    let alone: Vec<Value> = (0..12).map(|seed| server.complete(request(seed))["token_ids"].take()).collect();
    assert!(alone[0] != alone[1] && server.metric("preemptions_total") == 0.0);

    // The cache holds four of these twelve. How many overlap is up to timing, so it may take a few rounds.
    eventually("a preemption", || {
        std::thread::scope(|scope| {
            for (seed, expected) in (0..).zip(&alone) {
                let (server, request) = (&server, request(seed));
                scope.spawn(move || assert_eq!(&server.complete(request)["token_ids"], expected));
            }
        });
        (server.metric("preemptions_total") > 0.0).then_some(())
    });

    // Sharding changes the order of sums, so a long sample may part ways at a near tie.
    let sharded = serve(folder.path(), "--shards 3").ready().complete(request(0));
    assert_eq!(sharded["token_ids"].as_array().unwrap()[..20], alone[0].as_array().unwrap()[..20]);
}
