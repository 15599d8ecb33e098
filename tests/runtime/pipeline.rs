//! A model in pipeline stages, each in a process of its own, gives what transformers gives.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::pooling::Activation::Sigmoid;
use shardwright_tests::checks::pooling::{
    DISTANCE, assert_at_most, embeddings, rankings, worst_distance, worst_logit_error,
};
use shardwright_tests::checks::shrunk::Reference;
use shardwright_tests::checks::{encoder_decoders as translation, families, quantized as formats};
use shardwright_tests::group::{Group, nodes};
use shardwright_tests::reference::{Agreement, Search, cases, searches};
use shardwright_tests::server::{Launch, Server, eventually, serve};
use shardwright_tests::{concurrently, encoder_decoders, pooling, quantized, shrunk};

use crate::{TEXT, TOLERANCE, with};

fn start(model: &TinyModel, count: usize, flags: &str) -> Group {
    nodes(model.in_folder().path(), count, &format!("--threads 1 {flags}")).ready()
}

/// Each tensor has a file of its own, so that a stage fails if it leaves out one that it needs.
fn scattered(model: TinyModel) -> TinyModel {
    TinyModel { files: model.tensors.len(), ..model }
}

fn assert_decoder_matches(name: &str, count: usize, shards: u32) {
    let (model, reference) = (scattered(shrunk::shrunk(name)), Reference::of(name));
    let what = format!("{name} in {count} stages of {shards}");
    let group = start(&model, count, &format!("--shards {shards} --max-batch-tokens 32 --max-batch-sequences 256"));
    reference.assert_matches(&what, &group);
    reference.assert_matches_from_the_prefix_cache(&what, &group);
    let small = start(&model, count, "--max-context 64 --max-batch-sequences 48");
    reference.assert_matches_despite_preemption(&what, &small, 48);
}

/// A recurrent state; inputs for each layer and a shared cache; stages with no attention.
#[test]
fn the_most_unlike_decoders_match_in_chunks_from_the_prefix_cache_and_despite_preemption() {
    for (name, count, shards) in [("qwen3-next", 2, 1), ("gemma4-e2b", 2, 3), ("nemotron-h", 3, 1)] {
        assert_decoder_matches(name, count, shards);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_decoder_and_format_matches() {
    shrunk::names().for_each(|name| assert_decoder_matches(name, 2, 2));
    for name in shardwright_tests::families::NAMES {
        let group = start(&scattered(shardwright_tests::families::family(name)), 2, "--max-batch-tokens 37");
        families::assert_agrees(name, Agreement::batched(&group, &families::reference(name)), families::MEAN_TOLERANCE);
    }
    for name in quantized::NAMES {
        let group = start(&quantized::quantized(name), 2, "");
        let found = Agreement::batched(&group, &cases(&format!("quantized/{name}")));
        families::assert_agrees(name, found, formats::TOLERANCE);
    }
}

fn assert_encoder_decoder_matches(name: &str, count: usize) {
    let group = start(&scattered(encoder_decoders::encoder_decoder(name)), count, "--shards 2");
    let found = translation::Agreement::batched(&group, &translation::cases(name));
    found.assert_within(&format!("{name} in {count} stages"), translation::RANDOM_F16);
}

fn assert_embedder_matches(name: &str) {
    let group = start(&scattered(pooling::embedder(name)), 2, "--max-batch-sequences 2");
    assert_at_most(name, worst_distance(&group, &embeddings(name)), DISTANCE);
}

fn assert_reranker_matches(name: &str) {
    let group = start(&scattered(pooling::reranker(name)), 2, "--shards 2");
    assert_at_most(name, worst_logit_error(&group, &rankings(name), Sigmoid), 0.003);
}

#[test]
fn models_with_an_encoder_match_wherever_they_are_cut() {
    [("t5", 4), ("bart", 3)].into_iter().for_each(|(name, count)| assert_encoder_decoder_matches(name, count));
    assert_embedder_matches("mpnet");
    assert_reranker_matches("bert");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_model_with_an_encoder_matches() {
    for name in encoder_decoders::NAMES {
        (2..=4).for_each(|count| assert_encoder_decoder_matches(name, count));
    }
    pooling::EMBEDDERS.into_iter().for_each(assert_embedder_matches);
    pooling::RERANKERS.into_iter().for_each(assert_reranker_matches);
}

#[test]
fn beam_searches_match_even_when_they_are_preempted() {
    let (model, searches) = (TinyModel::default().with("torch_dtype", "float16"), searches("tiny"));
    let group = start(&model, 2, "--max-context 64 --max-batch-tokens 23");
    eventually("preemptions", || {
        Search::assert_all(&group, &searches);
        (group.metric("preemptions_total") >= 2.0).then_some(())
    });
    group.await_metric("kv_cache_usage_ratio", 0.0);
}

#[test]
fn all_kinds_of_request_at_once_get_what_one_process_gives() {
    let kinds = [
        json!({}),
        json!({"temperature": 0, "logprobs": 3, "echo": true}),
        json!({"top_k": 5, "top_p": 0.8}),
        json!({"top_p": 0.5, "n": 3}),
        json!({"frequency_penalty": 1.5, "logit_bias": {"70": 3}}),
        json!({"structured_outputs": {"regex": "[a-f]{3}-[0-9]{12}"}}),
        json!({"min_p": 0.2}),
    ];
    let request = |(seed, kind): (usize, &Value)| {
        let plain =
            json!({"prompt": "go on ".repeat(3 * seed + 1), "seed": seed, "max_tokens": 16, "return_token_ids": true});
        with(plain, kind.clone())
    };
    let requests = Vec::from_iter(kinds.iter().enumerate().map(request));
    let answers = |server: &Server| {
        let choices = concurrently(&requests, |request| server.reply(TEXT, request.clone())["choices"].take());
        let choices = choices.iter().flat_map(|choices| choices.as_array().unwrap());
        Vec::from_iter(choices.map(|choice| [choice["token_ids"].clone(), choice["logprobs"]["tokens"].clone()]))
    };
    let (model, flags) = (TinyModel::default(), "--max-batch-tokens 16");
    assert_eq!(answers(&start(&model, 2, flags)), answers(&serve(model.in_folder().path(), flags).ready()));
}

#[test]
fn each_member_downloads_and_holds_only_its_own_stage() {
    let (hub, model) = (StandIn::start().unwrap(), scattered(TinyModel::default()));
    let folder = model.in_folder();
    hub.publish("test/tiny", folder.path()).unwrap();
    ["leader", "worker"].into_iter().for_each(|token| hub.issue_token(token));
    let with_hub = |rank: usize, launch: Launch| {
        launch.env("HF_ENDPOINT", hub.endpoint()).env("HF_TOKEN", ["leader", "worker"][rank])
    };
    let group = nodes("test/tiny", 2, "").start_with(with_hub).ready();
    Agreement::batched(&group, &cases("tiny")).assert_within(TOLERANCE, 50);

    let asked_for = |token: &str| {
        let paths = Vec::from_iter(
            hub.requests().into_iter().filter(|each| each.token.as_deref() == Some(token)).map(|each| each.path),
        );
        let has_file = |file: &usize| paths.iter().any(|path| path.ends_with(&format!("/model-{file}.safetensors")));
        let names = model.tensors.keys().enumerate().filter(|(file, _)| has_file(file));
        let modules = names
            .map(|(_, name)| name.split('.').take(3).filter(|part| *part != "weight").collect::<Vec<_>>().join("."));
        (Vec::from_iter(BTreeSet::from_iter(modules)), paths.iter().any(|path| path.ends_with("tokenizer.json")))
    };
    assert_eq!(asked_for("leader"), (["model.embed_tokens", "model.layers.0"].map(String::from).into(), true));
    let head = if model.tensors.contains_key("lm_head.weight") { "lm_head" } else { "model.embed_tokens" };
    assert_eq!(asked_for("worker"), ([head, "model.layers.1", "model.norm"].map(String::from).into(), false));

    let info = group.get("/info").1;
    assert_eq!([&info["plan"]["nodes"], &info["plan"]["shards"], &info["links"][0]["to"]], [2, 1, 1]);
    assert_eq!((info["plan"]["ranks"].as_array().unwrap().len(), &info["links"][0]["transport"]), (2, &json!("tcp")));
    assert!(["roundTripSeconds", "bytesPerSecond"].iter().all(|name| info["links"][0][name].as_f64().unwrap() > 0.0));
}
