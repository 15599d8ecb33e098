//! What each sampling parameter does, judged by the model's own log-probabilities.

use std::collections::HashMap;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::prompts::assert_prompt_logprobs_match;
use shardwright_tests::server::{Server, serve};

use crate::{CHAT, TEXT, with};

fn on_three_shards() -> Server {
    let mut model = TinyModel::default();
    // Replies name tokens by their text, so no byte may have the same as a letter.
    let vocab = model.tokenizer["model"]["vocab"].as_object_mut().unwrap();
    for byte in (b'a'..=b'z').chain([b' ']) {
        let id = vocab.remove(&format!("<0x{byte:02X}>")).unwrap();
        vocab.insert(format!("byte{byte}"), id);
    }
    serve(model.in_folder().path(), "--shards 3").ready()
}

fn numbers(list: &Value) -> impl Iterator<Item = f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64)
}

fn chat(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "go"}], "logprobs": true, "top_logprobs": 20}), more)
}

/// A token and its log-probability.
fn entry(entry: &Value) -> (String, f64) {
    (entry["token"].to_string(), entry["logprob"].as_f64().unwrap())
}

fn likeliest(position: &Value) -> Vec<(String, f64)> {
    position["top_logprobs"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn truncated_draws_follow_the_distribution_that_is_left() {
    const ROUNDS: usize = 8;
    let server = on_three_shards();
    let all = likeliest(&server.chat(chat(json!({"max_tokens": 1})))["logprobs"]["content"][0]);
    assert!(all.len() == 20 && all.is_sorted_by(|a, b| a.1 >= b.1));
    let weights: Vec<f64> = all.iter().map(|(_, logprob)| ((logprob - all[0].1) / 2.0).exp()).collect();
    let mass = |count: usize| weights[..count].iter().sum::<f64>();
    let kinds = [
        (json!({"top_k": 1}), 1),
        (json!({"top_k": 5}), 5),
        (json!({"min_p": weights[3].midpoint(weights[4])}), 4),
        (json!({"top_k": 6, "top_p": mass(2).midpoint(mass(3)) / mass(6)}), 3),
    ];
    for (kind, kept) in kinds {
        let mut shares = HashMap::<String, f64>::new();
        for seed in (0..).step_by(128).take(ROUNDS) {
            let request = chat(json!({"max_tokens": 1, "temperature": 2, "n": 128, "seed": seed, "top_logprobs": 0}));
            for choice in server.reply(CHAT, with(request, kind.clone()))["choices"].as_array().unwrap() {
                *shares.entry(entry(&choice["logprobs"]["content"][0]).0).or_default() += 1.0 / (128 * ROUNDS) as f64;
            }
        }
        let agrees = |at: usize| (shares[&all[at].0] - weights[at] / mass(kept)).abs() < 0.05;
        assert!(shares.len() == kept && (0..kept).all(agrees), "{kind}: {shares:?}");
    }
}

#[test]
fn penalties_change_the_choice_and_not_the_log_probabilities() {
    let server = on_three_shards();
    for (presence, frequency) in [(1.5, 0.0), (0.0, 0.7), (0.5, -0.1)] {
        let request = json!({
            "temperature": 0, "max_tokens": 150, "ignore_eos": true,
            "presence_penalty": presence, "frequency_penalty": frequency,
        });
        let (mut counts, mut changed) = (HashMap::<String, f64>::new(), 0);
        for position in server.chat(chat(request))["logprobs"]["content"].as_array().unwrap() {
            let penalised = |(token, logprob): &(String, f64)| {
                logprob - counts.get(token).map_or(0.0, |count| presence + frequency * count)
            };
            let (chosen, others) = (entry(position), likeliest(position));
            assert!(others.iter().all(|other| penalised(other) <= penalised(&chosen) + 1e-4), "{position}");
            assert!(others.iter().all(|other| other.0 != chosen.0 || (other.1 - chosen.1).abs() < 1e-4), "{position}");
            changed += usize::from(chosen.0 != others[0].0);
            *counts.entry(chosen.0).or_default() += 1.0;
        }
        assert!(changed > 3);
    }
}

#[test]
fn a_bias_forces_or_bans_a_token_and_ends_can_be_added_or_put_off() {
    let server = on_three_shards();
    let run = |more| {
        server
            .complete(with(json!({"prompt": "go", "temperature": 0, "max_tokens": 5, "return_token_ids": true}), more))
    };
    let plain = run(json!({}))["token_ids"].take();
    assert_eq!(run(json!({"logit_bias": {"311": 100}}))["token_ids"], json!(vec![311; 5]));
    assert_ne!(run(json!({"logit_bias": {plain[0].to_string(): -100}}))["token_ids"][0], plain[0]);
    assert_eq!(run(json!({"stop_token_ids": [plain[0]]}))["token_ids"], json!([plain[0]]));

    let late_end = run(json!({"logit_bias": {"2": 100}, "min_tokens": 3}));
    assert_eq!((&late_end["token_ids"][3], &late_end["finish_reason"]), (&json!(2), &json!("stop")));
}

#[test]
fn a_prompt_s_log_probabilities_match_the_reference() {
    assert_prompt_logprobs_match("cpu");
}

#[test]
fn best_of_keeps_the_likeliest_samples() {
    let server = on_three_shards();
    let sums = |more| {
        let reply =
            server.reply(TEXT, with(json!({"prompt": "go", "seed": 1, "logprobs": 0, "ignore_eos": true}), more));
        let choices = reply["choices"].as_array().unwrap().iter();
        choices.map(|choice| numbers(&choice["logprobs"]["token_logprobs"]).sum()).collect::<Vec<f64>>()
    };
    let (mut all, best) = (sums(json!({"n": 8})), sums(json!({"n": 2, "best_of": 8})));
    all.sort_by(|a, b| b.total_cmp(a));
    assert!(
        best.len() == 2 && all[1] > all[7] && (0..2).all(|at| (best[at] - all[at]).abs() < 0.01),
        "{all:?} {best:?}"
    );
}

#[test]
fn top_p_applies_whichever_draw_is_the_last() {
    let server = on_three_shards();
    let run = |more| {
        let request =
            json!({"prompt": "go", "seed": 1, "max_tokens": 20, "ignore_eos": true, "return_token_ids": true});
        server.complete(with(request, more))["token_ids"].take()
    };
    for kind in [json!({}), json!({"top_k": 50}), json!({"presence_penalty": 1}), json!({"guided_regex": "[a-z ]+"})] {
        let [greedy, narrowed, open] = [(0, 1.0), (2, 1e-6), (2, 1.0)]
            .map(|(temperature, top_p)| run(with(json!({"temperature": temperature, "top_p": top_p}), kind.clone())));
        assert!(narrowed == greedy && open != greedy, "{kind}");
    }
}
