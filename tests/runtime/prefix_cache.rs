//! A prefix is computed once, and what follows it is the same either way.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::prompts::assert_cached_prompts_match;
use shardwright_tests::server::{Server, serve};

use crate::{TEXT, with};

fn cached_tokens(server: &Server, prompt: &[u32], more: Value) -> u64 {
    let reply = server.reply(TEXT, with(json!({"prompt": prompt, "max_tokens": 1}), more));
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn whole_blocks_of_an_equal_prefix_are_reused_until_they_are_evicted() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let (prompt, cached): (Vec<u32>, _) =
        ((0..96).collect(), |prompt: &[u32]| cached_tokens(&server, prompt, json!({})));
    assert_eq!(cached(&prompt), 0);
    // The last token is always computed, for its logits.
    assert_eq!(cached(&prompt), 80);
    assert_eq!(cached(&[&prompt[..], &[7]].concat()), 96);
    assert_eq!(cached(&[&prompt[..40], &[7; 40]].concat()), 32);
    assert_eq!(cached(&prompt[16..]), 0, "the same tokens at other positions");
    assert_eq!(server.metric("prefix_cache_hit_tokens_total"), f64::from(80 + 96 + 32));

    assert_eq!([(); 2].map(|()| cached_tokens(&server, &prompt, json!({"cache_salt": "tenant"}))), [0, 80]);
    assert_eq!(cached_tokens(&server, &prompt, json!({"echo": true, "logprobs": 0})), 0);
    for token in 100..105 {
        assert_eq!(cached(&[token; 250]), 0);
    }
    assert_eq!(cached(&prompt), 0);
}

#[test]
fn a_reply_is_cached_for_the_next_turn() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let first =
        server.complete(json!({"prompt": [5, 6], "max_tokens": 40, "ignore_eos": true, "return_token_ids": true}));
    let reply: Vec<u32> = serde_json::from_value(first["token_ids"].clone()).unwrap();
    assert_eq!(cached_tokens(&server, &[&[5, 6], &reply[..], &[7]].concat(), json!({})), 32);
}

#[test]
fn output_from_the_prefix_cache_matches_the_reference() {
    assert_cached_prompts_match("cpu");
}
