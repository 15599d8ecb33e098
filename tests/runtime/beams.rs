//! Beam search and the penalties give what transformers gives.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::reference::{Search, searches};
use shardwright_tests::server::{eventually, serve};
use tempfile::TempDir;

use crate::{TEXT, with};

fn tiny() -> TempDir {
    TinyModel::default().with("torch_dtype", "float16").in_folder()
}

#[test]
fn searches_match_at_every_shard_count_on_the_cpu() {
    let (folder, searches) = (tiny(), searches("tiny"));
    assert_eq!(searches.len(), 22);
    for shards in 1..=16 {
        let server = serve(folder.path(), &format!("--shards {shards} --max-batch-tokens 23")).ready();
        Search::assert_all(&server, &searches);
        server.await_metric("kv_cache_usage_ratio", 0.0);
    }
}

#[test]
fn the_comparison_notices_each_setting() {
    let folder = tiny();
    let server = serve(folder.path(), "").ready();
    for name in ["length_penalty", "no_repeat_ngram_size", "early_stopping", "min_tokens", "repetition_penalty"] {
        let differs_without_it =
            |mut search: Search| !search.request[name].take().is_null() && search.run(&server) != search.ids;
        assert!(searches("tiny").into_iter().any(differs_without_it), "{name}");
    }
}

#[test]
fn a_preempted_search_resumes_with_the_same_result() {
    let (folder, searches) = (tiny(), searches("tiny"));
    // The cache has 16 blocks, and one search may need 11.
    let server = serve(folder.path(), "--max-context 64").ready();
    eventually("preemptions", || {
        Search::assert_all(&server, &searches);
        (server.metric("preemptions_total") >= 5.0).then_some(())
    });
    server.await_metric("kv_cache_usage_ratio", 0.0);
}

#[test]
fn a_search_can_be_asked_for_as_in_vllm_and_streamed() {
    let folder = tiny();
    let server = serve(folder.path(), "").ready();
    let request = json!({"prompt": "go on", "n": 2, "logprobs": 1});
    let whole = server.reply(TEXT, with(request.clone(), json!({"num_beams": 4})));
    let mut texts = [String::new(), String::new()];
    for chunk in server.stream(TEXT, with(request, json!({"use_beam_search": true, "best_of": 4}))) {
        let choice = &chunk["choices"][0];
        texts[choice["index"].as_u64().unwrap() as usize] += choice["text"].as_str().unwrap();
    }
    assert_eq!([&whole["choices"][0]["text"], &whole["choices"][1]["text"]], [&json!(texts[0]), &json!(texts[1])]);
    assert_ne!(texts[0], texts[1]);
}
