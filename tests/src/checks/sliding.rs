//! Prompts that are many sliding windows long, against the output of transformers.

use serde_json::json;

use crate::TEXT;
use crate::checks::families::{MEAN_TOLERANCE, assert_agrees};
use crate::reference::{Agreement, Search, cases, searches};
use crate::server::{Server, eventually};

/// Every layer of the first slides. The second has two full layers and four sliding ones.
pub const MODELS: [&str; 2] = ["mistral", "gemma3-deep"];

/// Asks for all greedy cases and all beam searches at once.
pub fn assert_all_match(name: &str, server: &Server) {
    let file = format!("sliding/{name}");
    std::thread::scope(|scope| {
        scope.spawn(|| Search::assert_all(server, &searches(&file)));
        assert_agrees(name, Agreement::batched(server, &cases(&file)), MEAN_TOLERANCE);
    });
}

/// A prompt that is asked for again needs only its last block computed, though its early blocks were freed.
pub fn assert_a_repeated_prompt_hits_the_prefix_cache(name: &str, server: &Server) {
    let (longest, hits) = (&cases(&format!("sliding/{name}"))[..1], || server.metric("prefix_cache_hit_tokens_total"));
    Agreement::alone(server, longest).assert_within(0.2, 8);
    let before = hits();
    Agreement::alone(server, longest).assert_within(0.2, 8);
    assert_eq!(hits() - before, ((longest[0].prompt_ids.len() - 1) / 16 * 16) as f64);
}

/// Older samples grow until they fill the cache, so the cases, which are the youngest, are preempted.
pub fn assert_all_match_despite_preemption(name: &str, server: &Server) {
    let growing = json!({"prompt": [5], "n": 8, "seed": 1, "max_tokens": 250, "ignore_eos": true});
    std::thread::scope(|scope| {
        let samples = scope.spawn(|| server.reply(TEXT, growing));
        eventually("the samples run", || (server.metric("requests_running") > 0.0).then_some(()));
        assert_all_match(name, server);
        while !samples.is_finished() {
            assert_all_match(name, server);
        }
    });
    assert!(server.metric("preemptions_total") >= 2.0);
    server.await_metric("kv_cache_usage_ratio", 0.0);
}
