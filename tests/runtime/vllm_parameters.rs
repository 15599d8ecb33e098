//! Priorities, bad words, allowed tokens, typical sampling, the prompt's ranks, and grammars in GBNF or Lark.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, serve};

use crate::lifecycle::{endless, request, start};
use crate::{TEXT, assert_mentions, with};

/// The tiny vocabulary's `a`. After it come `▁a`, `b`, `▁b` and so on.
const A: u64 = 260;

fn on_three_shards() -> Server {
    serve(TinyModel::default().in_folder().path(), "--shards 3").ready()
}

fn choices(server: &Server, more: Value) -> Vec<Value> {
    let request = json!({"prompt": "go", "max_tokens": 30, "seed": 1, "return_token_ids": true});
    serde_json::from_value(server.reply(TEXT, with(request, more))["choices"].take()).unwrap()
}

fn outputs(server: &Server, more: Value) -> Vec<Vec<u64>> {
    choices(server, more).iter().map(|choice| serde_json::from_value(choice["token_ids"].clone()).unwrap()).collect()
}

#[test]
fn an_urgent_request_passes_those_that_came_before_it() {
    let (server, _folder) = start("--max-batch-sequences 1");
    let running = endless(&server);
    server.await_metric("requests_running", 1.0);
    let _earlier = endless(&server);
    server.await_metric("requests_waiting", 1.0);
    std::thread::scope(|scope| {
        let urgent = scope.spawn(|| server.complete(with(request(3), json!({"priority": -1}))));
        server.await_metric("requests_waiting", 2.0);
        drop(running);
        assert_eq!(urgent.join().unwrap()["finish_reason"], "length");
    });
}

#[test]
fn only_allowed_tokens_come_and_no_bad_word_in_samples_or_beams() {
    let server = on_three_shards();
    let [b, spaced_a, spaced_b] = [A + 2, A + 1, A + 3];
    for kind in [json!({"n": 8, "temperature": 2}), json!({"n": 4, "use_beam_search": true})] {
        let allowed = with(kind, json!({"allowed_token_ids": [b, spaced_a, spaced_b]}));
        let free = outputs(&server, allowed.clone());
        assert!(free.concat().iter().all(|token| [b, spaced_a, spaced_b].contains(token)), "{free:?}");

        // Whichever word the model likes to start with. A word's tokens begin with a space.
        let pair = free[0].windows(2).find(|pair| pair[0] != b).unwrap();
        let text = |token: &u64| [" a", "b", " b"][(token - spaced_a) as usize];
        let banned = outputs(&server, with(allowed, json!({"bad_words": [String::from_iter(pair.iter().map(text))]})));
        assert!(
            banned.iter().all(|output| output.len() == 30 && output.windows(2).all(|other| other != pair)),
            "{banned:?}"
        );
    }
}

#[test]
fn a_bad_word_does_not_begin_in_the_prompt() {
    let request = json!({"prompt": "a", "max_tokens": 1, "bad_words": ["ab"], "allowed_token_ids": [A + 2]});
    assert_eq!(outputs(&on_three_shards(), request), [[A + 2]]);
}

#[test]
fn allowed_tokens_narrow_a_grammar_and_may_leave_nothing() {
    let server = on_three_shards();
    let request = json!({"structured_outputs": {"regex": "[ab]{5}"}, "allowed_token_ids": [A + 2, A + 4]});
    assert_eq!(outputs(&server, request.clone()), [[A + 2; 5]]);
    let (status, reply) = server.post(TEXT, with(request, json!({"prompt": "go", "allowed_token_ids": [A + 4]})));
    assert_eq!(status, 400);
    assert_mentions(&reply.to_string(), &["no token to choose"]);
}

#[test]
fn typical_sampling_keeps_the_tokens_nearest_the_entropy_of_what_top_k_and_top_p_leave() {
    let server = on_three_shards();
    let generate = |more| {
        let parameters = with(json!({"details": true, "max_new_tokens": 1, "temperature": 2.0}), more);
        server.reply("/generate", json!({"inputs": "go", "parameters": parameters}))["details"].take()
    };
    let likeliest = generate(json!({"top_n_tokens": 12}))["top_tokens"][0].take();
    let entry = |token: &Value| (token["id"].as_u64().unwrap(), token["logprob"].as_f64().unwrap() / 2.0);
    let mut kept = Vec::from_iter(likeliest.as_array().unwrap().iter().map(entry));
    let mass = |tokens: &[(u64, f64)]| tokens.iter().map(|(_, logit)| logit.exp()).sum::<f64>();
    let share =
        |tokens: &[(u64, f64)], count| mass(&tokens[..count]).midpoint(mass(&tokens[..count - 1])) / mass(tokens);
    let top_p = share(&kept, 9);
    kept.truncate(9);
    let mean = kept.iter().map(|(_, logit)| logit * logit.exp()).sum::<f64>() / mass(&kept);
    kept.sort_by(|a, b| (a.1 - mean).abs().total_cmp(&(b.1 - mean).abs()));

    let draw = |seed| generate(json!({"top_k": 12, "top_p": top_p, "typical_p": share(&kept, 3), "seed": seed}));
    let drawn = BTreeSet::from_iter((1..60).map(|seed| draw(seed)["tokens"][0]["id"].as_u64().unwrap()));
    assert_eq!(drawn, kept[..3].iter().map(|(token, _)| *token).collect());
}

#[test]
fn every_token_of_a_prompt_has_its_rank() {
    let server = on_three_shards();
    let prompts = Vec::from_iter((0..312).map(|token| [1, token]));
    let mut scored = Vec::new();
    for some in prompts.chunks(52) {
        let replies = choices(&server, json!({"prompt": some, "max_tokens": 1, "prompt_logprobs": 2, "logprobs": 5}));
        for (prompt, reply) in some.iter().zip(replies) {
            let entries = reply["prompt_logprobs"][1].as_object().unwrap();
            let own = &entries[&prompt[1].to_string()];
            let rank = own["rank"].as_u64().unwrap();
            assert_eq!(entries.len(), if rank <= 2 { 2 } else { 3 });
            scored.push((rank, own["logprob"].as_f64().unwrap()));
        }
    }
    // Batches of different sizes may round differently.
    let likelier = |than: f64| scored.iter().filter(|(_, logprob)| *logprob > than).count() as u64;
    for (rank, logprob) in &scored {
        assert!((likelier(logprob + 1e-4) + 1..=likelier(logprob - 1e-4)).contains(rank), "{rank} {logprob}");
    }
}

#[test]
fn a_grammar_may_be_in_gbnf_or_lark() {
    let server = on_three_shards();
    for grammar in ["root ::= \"(\" inner \")\"\ninner ::= [xy]{2}", "start: \"(\" INNER \")\"\nINNER: /[xy]{2}/"] {
        for choice in choices(&server, json!({"n": 4, "structured_outputs": {"grammar": grammar}})) {
            assert!(["(xx)", "(xy)", "(yx)", "(yy)"].contains(&choice["text"].as_str().unwrap()), "{choice}");
        }
    }
    let (status, reply) =
        server.post(TEXT, json!({"prompt": "go", "structured_outputs": {"grammar": "root ::= lost"}}));
    assert_eq!(status, 400);
    assert_mentions(&reply.to_string(), &["no rule named `lost`"]);
}
