//! With adapters that PEFT wrote, the server gives what PEFT gives.

use serde_json::json;
use shardwright_tests::adapters::adapter;
use shardwright_tests::checks::lora::{
    Folders, OF_TINY, TOLERANCE, assert_decodes_within, assert_embedder_matches, assert_encoder_decoder_matches,
    assert_matches, assert_reranker_matches, cases,
};
use shardwright_tests::group::nodes;
use shardwright_tests::reference::{self, Agreement};

use crate::{TEXT, with};

/// With bf16, rounding the KV cache alone takes an unlikely token of these peaked models past the tolerance.
const F16: &str = "--dtype float16";

#[test]
fn every_layer_and_option_matches_in_one_batch_with_the_base() {
    let server = Folders::new(&OF_TINY).serve(&format!("{F16} --max-loras 11")).ready();
    std::thread::scope(|scope| {
        scope.spawn(|| Agreement::batched(&server, &reference::cases("tiny")).assert_within(TOLERANCE, 50));
        assert_matches("one shard", &server, &OF_TINY);
    });
    assert_eq!(server.metric("lora_load_seconds_count"), 11.0);
    server.assert_within_plan();
}

#[test]
fn more_adapters_than_slots_take_turns_on_uneven_shards_in_a_small_cache() {
    let flags = "--shards 3 --threads 3 --max-loras 2 --max-batch-tokens 24 --max-context 48";
    let server = Folders::new(&OF_TINY).serve(&format!("{F16} {flags}")).ready();
    assert_matches("three shards", &server, &OF_TINY);
    assert!(server.metric("lora_load_seconds_count") > 11.0);
}

#[test]
fn they_match_in_bf16_with_more_shards_than_kv_heads() {
    let names = ["all", "patterns", "k"];
    assert_decodes_within("bf16", &Folders::new(&names).serve("--shards 10").ready(), &names, TOLERANCE);
}

#[test]
fn they_take_turns_in_a_pipeline() {
    let folders = Folders::new(&OF_TINY);
    let group = nodes(folders.base(), 2, &format!("{} {F16} --shards 2 --max-loras 2", folders.flags())).ready();
    assert_matches("two stages", &group, &OF_TINY);
}

#[test]
fn every_kind_of_linear_layer_matches() {
    let hybrids = ["qwen3.5", "qwen3-next", "deepseek-v3", "nemotron-h-latent"];
    for name in ["tied-head", "phi3", "qwen2"].into_iter().chain(hybrids) {
        // In a longer context, Phi-3 would have LongRoPE's long factors.
        let flags = format!("{F16} --shards 2 --max-context 64");
        assert_matches(name, &Folders::new(&[name]).serve(&flags).ready(), &[name]);
    }
    // Gemma cannot be served in f16.
    for name in ["gemma3-vision", "gemma4-e2b"] {
        assert_decodes_within(name, &Folders::new(&[name]).serve("--shards 2").ready(), &[name], TOLERANCE);
    }
}

#[test]
fn they_match_on_quantised_bases() {
    for name in ["awq", "fp8-static"] {
        assert_decodes_within(name, &Folders::new(&[name]).serve("--shards 2").ready(), &[name], TOLERANCE);
    }
}

#[test]
fn encoder_decoders_match_and_keep_their_inputs_apart() {
    assert_encoder_decoder_matches("bart", &Folders::new(&["bart"]).serve("--shards 2").ready(), "bart");
    let folders = Folders::new(&["flan-t5"]);
    assert_encoder_decoder_matches("flan-t5", &nodes(folders.base(), 2, &folders.flags()).ready(), "flan-t5");
}

#[test]
fn embedders_and_rerankers_match_and_take_turns() {
    let folders = Folders::new(&["embedder"]);
    let flags = format!("--shards 2 --max-loras 1 --lora-modules again={}", folders.path("embedder").display());
    assert_embedder_matches("embedder", &folders.serve(&flags).ready(), &["embedder", "again"]);
    assert_reranker_matches("reranker", &Folders::new(&["reranker"]).serve("").ready());
}

#[test]
fn the_prefix_cache_and_its_snapshots_are_an_adapter_s_own() {
    for name in ["all", "qwen3.5"] {
        let (server, case) = (Folders::new(&[name]).serve(F16).ready(), cases(name).pop().unwrap());
        let cached = ["base", name, "base", name].map(|model| {
            let reply = server.reply(TEXT, case.request(model));
            assert_eq!(case.error_of(&reply["choices"][0]) <= TOLERANCE, model == name, "{name}: {reply}");
            reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        });
        assert_eq!(cached, [0, 0, 32, 32], "{name}");
    }
}

#[test]
fn an_adapter_whose_outputs_overflow_fails_only_its_own_requests() {
    let folders = Folders::new(&["all", "patterns"]);
    adapter("patterns").with("lora_alpha", 1e38).write(folders.path("patterns"));
    let server = folders.serve(&format!("{F16} --max-context 48")).ready();
    // Enough to leave its keys in every block of the cache.
    for token in 3..20 {
        let (status, reply) =
            server.post(TEXT, with(cases("all")[2].request("patterns"), json!({"prompt": vec![token; 40]})));
        assert_eq!(status, 500, "{reply}");
    }
    assert_matches("after an overflow", &server, &["all"]);
}
