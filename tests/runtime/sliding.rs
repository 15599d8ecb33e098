//! On the CPU, sliding layers free what leaves their window, and the output stays that of transformers.

use serde_json::json;
use shardwright_tests::checks::sliding::{
    MODELS, assert_a_repeated_prompt_hits_the_prefix_cache, assert_all_match, assert_all_match_despite_preemption,
};
use shardwright_tests::families::family;
use shardwright_tests::server::serve;

use crate::TEXT;

#[test]
fn long_prompts_match_in_chunks_with_beams_and_from_the_prefix_cache() {
    for (name, flags) in MODELS.into_iter().zip(["--max-batch-tokens 37", "--shards 3"]) {
        let server = serve(family(name).in_folder().path(), flags).ready();
        assert_a_repeated_prompt_hits_the_prefix_cache(name, &server);
        assert_all_match(name, &server);
    }
}

#[test]
fn long_prompts_match_despite_preemption() {
    let flags = "--shards 2 --max-batch-tokens 64 --max-batch-sequences 16";
    assert_all_match_despite_preemption("gemma3-deep", &serve(family("gemma3-deep").in_folder().path(), flags).ready());
}

#[test]
fn a_prompt_may_be_far_longer_than_the_cache() {
    let folder = family("mistral").with("max_position_embeddings", 4096).in_folder();
    let server = serve(folder.path(), "--max-batch-tokens 64 --max-batch-sequences 4").ready();
    // A token takes 512 bytes in each of the two layers.
    assert!(server.get("/info").1["plan"]["ranks"][0]["kvCacheBytes"].as_u64().unwrap() <= 256 * 1024);
    let prompt = Vec::from_iter((0..4000).map(|index| 3 + index * 37 % 250));
    let reply = server.reply(TEXT, json!({"prompt": prompt, "max_tokens": 50, "ignore_eos": true}));
    assert_eq!(reply["usage"]["total_tokens"], 4050);
}
