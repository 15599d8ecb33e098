//! Rejected tokens leave no trace in any kind of cache.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::sliding;
use shardwright_tests::checks::speculation::{Counts, Pair, assert_same_reply, request};
use shardwright_tests::concurrently;
use shardwright_tests::encoder_decoders::encoder_decoder;
use shardwright_tests::families::family;
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::Server;
use shardwright_tests::shrunk::shrunk;

use super::TOLERANCE;
use crate::TEXT;

/// The second turn's prompt is the whole first turn, so it reads all that speculation has left in the prefix cache.
fn assert_two_turns_match(plain: &Server, server: &Server, more: Value) {
    let first = request(60, more.clone());
    assert_same_reply(plain, server, &first, TOLERANCE);
    let reply = plain.complete(first);
    let tokens = [&reply["prompt_token_ids"], &reply["token_ids"]].map(|ids| ids.as_array().unwrap().clone()).concat();
    let hits = server.metric("prefix_cache_hit_tokens_total");
    assert_same_reply(plain, server, &crate::with(request(20, more), json!({"prompt": tokens})), TOLERANCE);
    assert!(server.metric("prefix_cache_hit_tokens_total") - hits >= 80.0);
}

#[test]
fn full_sliding_latent_and_recurrent_caches_roll_back() {
    let models = [
        ("llama", TinyModel::default(), ""),
        ("mistral", family("mistral"), ""),
        ("gemma3-deep", family("gemma3-deep"), "--shards 2"),
        ("gemma4-e2b", shrunk("gemma4-e2b"), ""),
        ("deepseek-v3", shrunk("deepseek-v3"), ""),
        ("qwen3.5", shrunk("qwen3.5"), "--shards 2"),
        ("nemotron-h", shrunk("nemotron-h"), "--max-batch-sequences 2"),
    ];
    for (name, model, flags) in models {
        let pair = Pair::of(model);
        let plain = pair.plain(flags).ready();
        for (method, more) in [("draft", json!({})), ("ngram", json!({"allowed_token_ids": [40, 47]}))] {
            let server = pair.by(method, flags).ready();
            assert_two_turns_match(&plain, &server, more.clone());
            let sampled = Vec::from_iter(
                (0..5).map(|seed| crate::with(request(30, more.clone()), json!({"temperature": 1, "seed": seed}))),
            );
            concurrently(&sampled, |request| assert_same_reply(&plain, &server, request, TOLERANCE));
            Counts::of(&server).assert_some_accepted_and_some_rejected(&format!("{name} by {method}"));
            server.await_metric("kv_cache_usage_ratio", 0.0);
        }
    }
}

/// A draft whose own cache were wrong would still give the right output, but would no longer always be right.
#[test]
fn a_model_that_drafts_for_itself_is_always_right_whatever_the_prefix_cache_holds() {
    for (name, model) in
        [("llama", TinyModel::default()), ("gemma4-e2b", shrunk("gemma4-e2b")), ("qwen3.5", shrunk("qwen3.5"))]
    {
        let pair = Pair { model: model.in_folder(), draft: model.in_folder() };
        let server = pair.by("draft", "--max-batch-tokens 24 --num-speculative-tokens 3").ready();
        // This one leaves its blocks in the cache without the draft's keys.
        server.complete(request(1, json!({})));
        for seed in 0..2 {
            server.reply(TEXT, request(40, json!({"temperature": 1, "seed": seed, "n": 4})));
        }
        let Counts { draft_tokens, accepted, .. } = Counts::of(&server);
        assert!(accepted == draft_tokens && accepted > 150, "{name}: {accepted} of {draft_tokens}");
    }
}

#[test]
fn a_hybrid_s_drafts_leave_the_prefix_cache_its_snapshots() {
    let pair = Pair::of(shrunk("qwen3.5"));
    let server = pair.by("ngram", "--max-batch-sequences 8").ready();
    let cached = |first: u32| {
        let reply = server.reply(TEXT, request(1, json!({"prompt": Vec::from_iter(first..first + 20)})));
        reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 16
    };
    assert!(!(50..62).any(cached));
    server.reply(TEXT, request(12, json!({"prompt": [40, 40], "n": 6, "temperature": 1, "allowed_token_ids": [40]})));
    assert!(Counts::of(&server).accepted > 30);
    assert!((50..62).all(cached));
}

#[test]
fn a_request_that_is_cancelled_while_it_speculates_leaves_nothing_behind() {
    for model in [TinyModel::default(), shrunk("qwen3.5")] {
        let pair = Pair::of(model);
        let (plain, server) = (pair.plain("").ready(), pair.by("draft", "--max-batch-sequences 2").ready());
        for chunks in 2..8 {
            assert_eq!(
                server.stream(TEXT, request(200, json!({"n": 2, "temperature": 1}))).take(chunks).count(),
                chunks
            );
        }
        server.await_metric("kv_cache_usage_ratio", 0.0);
        let same = || assert_same_reply(&plain, &server, &request(40, json!({"temperature": 1})), TOLERANCE);
        Counts::during(&server, same).assert_some_accepted_and_some_rejected("after the cancelled");
    }
}

#[test]
fn long_prompts_beyond_a_sliding_window_match_transformers() {
    for name in sliding::MODELS {
        let pair = Pair::of(family(name));
        let server = pair.by("draft", "--max-batch-tokens 64").ready();
        Agreement::alone(&server, &cases(&format!("sliding/{name}"))).assert_within(0.2, 50);
        Counts::of(&server).assert_some_accepted_and_some_rejected(name);
    }
}

#[test]
fn drafts_give_way_in_a_cache_so_small_that_requests_are_preempted() {
    let pair = Pair::of(TinyModel::default());
    let [plain, server] = [pair.plain("--max-context 96"), pair.by("draft", "--max-context 96")].map(|it| it.ready());
    assert_same_reply(&plain, &server, &request(67, json!({"temperature": 1, "n": 12})), TOLERANCE);
    assert!(server.metric("preemptions_total") > 0.0);
    Counts::of(&server).assert_some_accepted_and_some_rejected("under preemption");
}

#[test]
fn an_encoder_decoder_model_looks_its_drafts_up() {
    let pair = Pair::of(encoder_decoder("t5"));
    let (plain, server) = (pair.plain("").ready(), pair.by("ngram", "").ready());
    let more = json!({"temperature": 1, "allowed_token_ids": [40, 47], "num_beams": 1});
    assert_same_reply(&plain, &server, &request(40, more), TOLERANCE);
    Counts::of(&server).assert_some_accepted_and_some_rejected("t5");
}
