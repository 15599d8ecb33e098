//! On GPUs, sliding layers free what leaves their window, and the output stays that of transformers.

use shardwright_tests::checks::sliding::{
    assert_a_repeated_prompt_hits_the_prefix_cache, assert_all_match, assert_all_match_despite_preemption,
};
use shardwright_tests::families::family;
use shardwright_tests::server::serve;

const FLAGS: &str = "--device cuda --max-batch-tokens 64 --max-batch-sequences 16";

#[test]
fn long_prompts_match_in_chunks_with_beams_and_from_the_prefix_cache() {
    let server = serve(family("mistral").in_folder().path(), &format!("{FLAGS} --shards 2")).on("2xA10G").ready();
    assert_a_repeated_prompt_hits_the_prefix_cache("mistral", &server);
    assert_all_match("mistral", &server);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn long_prompts_match_despite_preemption() {
    let folder = family("gemma3-deep").in_folder();
    let launch = || serve(folder.path(), &format!("{FLAGS} --memory-fraction 1")).on("1xA10G");
    let cache_mib = launch().ready().get("/info").1["plan"]["ranks"][0]["kvCacheBytes"].as_u64().unwrap() >> 20;
    // Another process leaves a cache of about 100 blocks.
    let server = launch().env("GPUSIM_FAULT", format!("occupied:0:{}", cache_mib - 1)).ready();
    assert_a_repeated_prompt_hits_the_prefix_cache("gemma3-deep", &server);
    assert_all_match_despite_preemption("gemma3-deep", &server);
}
