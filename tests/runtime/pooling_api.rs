//! `/v1/embeddings` and `/v1/rerank`: their formats, limits and errors, and how a model gets its task.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::pooling::{MAX_LENGTH, MAX_SEQ_LENGTH, embedder, reranker};
use shardwright_tests::server::{Server, eventually, serve};
use tempfile::TempDir;

use crate::{CHAT, MESSAGES, RESPONSES, TEXT, assert_mentions, with};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const DOCUMENTS: [&str; 4] = ["the cat is on the mat", "a dog", "rain in the north", "one two three"];

fn start(model: TinyModel, flags: &str) -> Server {
    serve(model.in_folder().path(), flags).ready()
}

/// The first embedding, and the tokens that were read.
fn embed(server: &Server, request: Value) -> (Vec<f64>, usize) {
    let mut reply = server.reply(EMBEDDINGS, request);
    let tokens = reply["usage"]["prompt_tokens"].as_u64().unwrap() as usize;
    (serde_json::from_value(reply["data"][0]["embedding"].take()).unwrap(), tokens)
}

fn tokens(server: &Server, text: &str) -> Vec<u32> {
    serde_json::from_value(server.reply("/tokenize", json!({"prompt": text}))["tokens"].take()).unwrap()
}

fn norm(vector: &[f64]) -> f64 {
    vector.iter().map(|number| number * number).sum::<f64>().sqrt()
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    norm(&Vec::from_iter(a.iter().zip(b).map(|(a, b)| a - b)))
}

fn results(server: &Server, more: Value) -> Vec<Value> {
    let reply = server.reply(RERANK, with(json!({"query": "a cat", "documents": DOCUMENTS}), more));
    reply["results"].as_array().unwrap().clone()
}

fn scores(server: &Server) -> Vec<f64> {
    results(server, json!({})).iter().map(|result| result["relevance_score"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_refused(server: &Server, path: &str, request: Value, phrases: &[&str]) {
    let (status, reply) = server.post(path, request);
    assert_eq!(status, 400, "{reply}");
    assert_mentions(&reply.to_string(), phrases);
}

#[test]
fn each_form_of_input_gives_the_same_embeddings_in_order() {
    let server = start(embedder("bert"), "");
    let ids = DOCUMENTS.map(|text| tokens(&server, text));
    let reply = server.reply(EMBEDDINGS, json!({"input": DOCUMENTS, "request_id": "own"}));
    let count: usize = ids.iter().map(Vec::len).sum();
    assert_eq!(reply["usage"], json!({"prompt_tokens": count, "total_tokens": count}));
    assert_eq!((&reply["id"], &reply["object"]), (&json!("embd-own"), &json!("list")));
    assert_eq!(server.metric("prompt_tokens_total"), count as f64);
    assert_eq!(server.reply(EMBEDDINGS, json!({"input": ids}))["data"], reply["data"]);
    for (index, item) in reply["data"].as_array().unwrap().iter().enumerate() {
        let in_batch: Vec<f64> = serde_json::from_value(item["embedding"].clone()).unwrap();
        assert_eq!(item["index"], index);
        assert!((norm(&in_batch) - 1.0).abs() < 1e-5);
        for input in [json!(DOCUMENTS[index]), json!(ids[index])] {
            assert!(distance(&embed(&server, json!({"input": input})).0, &in_batch) < 0.01);
        }
    }
    assert_eq!(embed(&server, json!({"input": ""})).1, 2);
    assert_eq!(embed(&server, json!({"input": "a dog", "add_special_tokens": false})).1, ids[1].len() - 2);
    assert_mentions(&server.log(), &[r#""message":"pooled""#, r#""outcome":"completed","inputs":4"#]);
}

#[test]
fn dimensions_are_normalised_only_if_the_model_is() {
    for (name, normalizes) in [("bert", true), ("roberta", false)] {
        let server = start(embedder(name), "");
        let whole = embed(&server, json!({"input": "a dog"})).0;
        let scale = if normalizes { norm(&whole[..8]) } else { 1.0 };
        let expected = Vec::from_iter(whole[..8].iter().map(|number| number / scale));
        assert!(distance(&embed(&server, json!({"input": "a dog", "dimensions": 8})).0, &expected) < 1e-5);
        assert_eq!(server.get("/info").1["pooling"]["normalize"], normalizes);
    }
}

#[test]
fn long_input_keeps_its_start_and_its_special_tokens() {
    // A larger context does not raise `max_seq_length`.
    let server = start(embedder("bert"), &format!("--max-context {MAX_LENGTH}"));
    let text = "the cat is on the mat ".repeat(60);
    let all = tokens(&server, &text);
    for (asked, kept) in [(-1, MAX_SEQ_LENGTH), (9999, MAX_SEQ_LENGTH), (7, 7)] {
        let expected = embed(&server, json!({"input": ([&all[..kept - 1], &all[all.len() - 1..]].concat())}));
        for input in [json!(text), json!(all)] {
            assert_eq!(embed(&server, json!({"input": input, "truncate_prompt_tokens": asked})), expected);
        }
    }
    assert_eq!(embed(&server, json!({"input": text})).1, MAX_SEQ_LENGTH);
    assert_eq!(embed(&start(embedder("bert"), "--max-context 32"), json!({"input": text})).1, 32);
}

#[test]
fn the_default_prompt_lower_case_and_truncate_dim_apply() {
    let library = json!({"prompts": {"query": "Ask: "}, "default_prompt_name": "query", "truncate_dim": 16});
    let model = embedder("roberta")
        .with("pooler_config", json!({"pooling_type": "MAX", "normalize": false}))
        .with_file("config_sentence_transformers.json", library)
        .with_file("sentence_bert_config.json", json!({"do_lower_case": true}));
    let (own, plain) = (start(model, ""), start(embedder("roberta"), ""));
    let expected = embed(&plain, json!({"input": "ask: a dog", "dimensions": 16}));
    assert_eq!(embed(&own, json!({"input": "A DOG"})), expected);
}

#[test]
fn a_bad_request_for_embeddings_is_refused_by_name() {
    let server = start(embedder("bert"), "");
    for (request, phrases) in [
        (json!({"input": null}), ["`input`", "is required"]),
        (json!({"input": []}), ["`input`", "empty"]),
        (json!({"input": [[5], []]}), ["`input[1]`", "no tokens"]),
        (json!({"input": [[5], [99_999]]}), ["`input[1]`", "outside the model's vocabulary"]),
        (json!({"input": ["a", 5]}), ["`input`", "must be a string"]),
        (json!({"input": vec!["a"; 2049]}), ["2049 inputs", "2048"]),
        (json!({"dimensions": 0}), ["`dimensions`", "at least 1"]),
        (json!({"dimensions": 97}), ["`dimensions`", "at most 96"]),
        (json!({"encoding_format": "int8"}), ["`encoding_format`", "float, base64"]),
        (json!({"truncate_prompt_tokens": 0}), ["`truncate_prompt_tokens`", "at least 1"]),
        (json!({"truncate_prompt_tokens": 1}), ["limit of 1 ", "2 special tokens"]),
        (json!({"normalize": false}), ["`normalize`", "not supported"]),
    ] {
        assert_refused(&server, EMBEDDINGS, with(json!({"input": "a"}), request), &phrases);
    }
    assert_eq!(server.post(EMBEDDINGS, json!({"input": "a", "model": "other"})).0, 404);
    let most = server.reply(EMBEDDINGS, json!({"input": vec![[5]; 2048], "encoding_format": "base64"}));
    assert_eq!(most["data"][2047]["embedding"].as_str().unwrap().len(), 96 * 4 * 4 / 3);
    server.await_idle();
}

#[test]
fn a_client_that_leaves_cancels_its_inputs() {
    let server = start(embedder("bert"), "");
    let client = server.open(EMBEDDINGS, None, json!({"input": vec![vec![5; MAX_SEQ_LENGTH]; 2048]}));
    server.await_metric("requests_running", 1.0);
    drop(client);
    eventually("the log's line", || server.log().contains(r#""outcome":"cancelled","inputs":2048"#).then_some(()));
    server.await_metric("requests_running", 0.0);
    server.await_idle();
}

#[test]
fn documents_come_back_best_first() {
    let server = start(reranker("bert"), "");
    let (all, scores) = (results(&server, json!({})), scores(&server));
    assert!(scores.len() == 4 && scores.is_sorted_by(|a, b| a > b), "{scores:?}");
    for (result, score) in all.iter().zip(&scores) {
        let document = DOCUMENTS[result["index"].as_u64().unwrap() as usize];
        assert_eq!(result["document"], json!({"text": document}));
        let alone = &results(&server, json!({"documents": [{"text": document}]}))[0];
        assert!((alone["relevance_score"].as_f64().unwrap() - score).abs() < 0.01);
    }
    for (top_n, count) in [(0, 4), (2, 2), (9, 4)] {
        assert_eq!(results(&server, json!({"top_n": top_n})), all[..count]);
    }
    assert!(results(&server, json!({"return_documents": false}))[0].get("document").is_none());

    let long = json!({"query": "a cat", "documents": ["a dog ".repeat(500)]});
    for path in [RERANK, "/v2/rerank", "/rerank"] {
        assert_eq!(server.reply(path, long.clone())["usage"]["total_tokens"], MAX_LENGTH);
    }
    assert_eq!(server.reply(RERANK, with(long, json!({"truncate_prompt_tokens": 9})))["usage"]["prompt_tokens"], 9);

    for (request, phrases) in [
        (json!({"query": null}), ["`query`", "is required"]),
        (json!({"documents": []}), ["`documents`", "empty"]),
        (json!({"documents": ["a", {"title": "b"}]}), ["`documents[1].title`", "not supported"]),
        (json!({"documents": vec!["a"; 2049]}), ["`documents`", "2048"]),
        (json!({"query": "a".repeat(5000), "documents": vec!["a"; 2000]}), ["`query`", "each of 2000 documents"]),
        (json!({"top_n": -1}), ["`top_n`", "at least 0"]),
    ] {
        assert_refused(&server, RERANK, with(json!({"query": "a", "documents": ["b"]}), request), &phrases);
    }
}

#[test]
fn a_score_has_the_checkpoints_activation() {
    let old = reranker("bert").with("sbert_ce_default_activation_function", "torch.nn.modules.linear.Identity");
    let named = |path: &str| old.clone().with("sentence_transformers", json!({"activation_fn": path}));
    let logits = scores(&start(old.clone(), ""));
    let sigmoid = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    assert!(distance(&scores(&start(reranker("bert"), "")), &sigmoid) < 1e-5);
    let tanh = Vec::from_iter(logits.iter().map(|logit| logit.tanh()));
    assert!(distance(&scores(&start(named("torch.nn.modules.activation.Tanh"), "")), &tanh) < 1e-5);
    let refusal = serve(named("own.Squash").in_folder().path(), "").refusal();
    assert_mentions(&refusal, &["activation function", "own.Squash"]);
}

#[test]
fn a_route_for_another_task_names_the_right_one() {
    let count_tokens = "/v1/messages/count_tokens";
    let generation = [TEXT, CHAT, RESPONSES, MESSAGES, count_tokens, "/", "/generate", "/generate_stream"];
    let tasks: [(_, _, &[&str]); 3] = [
        (TinyModel::default(), "generate", &generation),
        (embedder("bert"), "embed", &[EMBEDDINGS]),
        (reranker("bert"), "rerank", &[RERANK, "/v2/rerank", "/rerank"]),
    ];
    for (model, task, own_routes) in &tasks {
        let server = start(model.clone(), "");
        assert_eq!(server.get("/info").1["plan"]["task"], *task);
        for path in tasks.iter().flat_map(|(.., routes)| *routes).filter(|path| !own_routes.contains(path)) {
            assert_refused(&server, path, json!({}), &[task, own_routes[0]]);
        }
    }
}

#[test]
fn a_flag_makes_a_language_model_embed() {
    for flags in ["--task embed", "--runner pooling"] {
        assert!(norm(&embed(&start(TinyModel::default(), flags), json!({"input": "a"})).0) > 2.0);
    }
    assert_eq!(scores(&start(reranker("bert"), "--runner pooling")).len(), 4);
    assert_mentions(&serve(embedder("bert").in_folder().path(), "--task generate").refusal(), &["generate"]);
}

#[test]
fn sentence_transformers_files_on_the_hub_give_the_task_to_plan_and_serve() {
    let (hub, cache, folder) = (StandIn::start().unwrap(), TempDir::new().unwrap(), embedder("qwen3").in_folder());
    hub.publish("test/embedder", folder.path()).unwrap();
    let plan = |model: &str, flags: &str| {
        let mut command = Command::new(binary("shardwright"));
        command.args(["plan", model, "--gpu-type", "H100", "--gpus-per-node", "1"]).args(flags.split(' '));
        let output = command.env("HF_HUB_CACHE", cache.path()).env("HF_ENDPOINT", hub.endpoint()).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    for model in ["test/embedder", folder.path().to_str().unwrap()] {
        let limit = format!(r#""maxContextTokens": {MAX_SEQ_LENGTH}"#);
        assert_mentions(&plan(model, "--output json"), &[r#""task": "embed""#, r#""kvCacheTokens": 0"#, &limit]);
        assert_mentions(&plan(model, "--output json --task generate"), &[r#""task": "generate""#]);
        assert_mentions(&plan(model, "--output text"), &["M parameters", "to embed) fits"]);
    }
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);

    let info = |revision: &str| {
        let launch = serve("test/embedder", &format!("--revision {revision}"));
        launch.env("HF_HUB_CACHE", cache.path()).env("HF_ENDPOINT", hub.endpoint()).ready().get("/info").1
    };
    let first = info("main");
    let requests = hub.requests().len();
    let pinned = info(first["commit"].as_str().unwrap());
    assert_eq!([&first["plan"]["task"], &pinned["plan"]["task"]], ["embed"; 2]);
    assert_eq!(hub.requests().len(), requests, "{:?}", hub.requests());
}
