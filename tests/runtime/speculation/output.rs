//! Whatever a request asks for, it gets the same with drafts as without.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::lora::{self, Folders};
use shardwright_tests::checks::speculation::{Counts, Pair, assert_same_reply, request};
use shardwright_tests::concurrently;
use shardwright_tests::reference::{Agreement, Search, cases, searches};

use super::TOLERANCE;
use crate::TEXT;

/// With only three tokens to choose from, a lookup is often right.
fn few_tokens() -> Value {
    json!({"40": 100, "47": 100, "54": 100})
}

fn options() -> Vec<Value> {
    let schema = json!({"type": "array", "items": {"enum": ["ab", "ac", 17]}, "minItems": 9, "maxItems": 12});
    vec![
        json!({}),
        json!({"temperature": 1.0}),
        json!({"temperature": 0.8, "top_p": 0.7, "n": 3}),
        json!({"temperature": 1.2, "top_k": 5, "min_p": 0.05}),
        json!({"temperature": 1.0, "bad_words": ["a", "e"], "prompt_logprobs": 1}),
        json!({"logprobs": 4, "echo": true}),
        json!({"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.2}),
        json!({"temperature": 1.0, "logit_bias": few_tokens(), "frequency_penalty": 0.5}),
        json!({"logit_bias": few_tokens(), "no_repeat_ngram_size": 5}),
        json!({"temperature": 1.0, "allowed_token_ids": [40, 47, 54], "top_p": 0.9}),
        json!({"temperature": 1.0, "logit_bias": {"2": 100, "40": 97, "47": 97}, "min_tokens": 21, "ignore_eos": false}),
        json!({"temperature": 1.0, "guided_regex": "(ab|ac){12}x", "ignore_eos": false}),
        json!({"guided_regex": "[^z]{20,30}", "ignore_eos": false}),
        json!({"temperature": 1.0, "top_k": 4, "guided_json": schema, "ignore_eos": false, "max_tokens": 90}),
    ]
}

#[test]
fn every_option_gives_the_same_reply_alone_and_in_a_batch() {
    let pair = Pair::of(TinyModel::default());
    let (plain, requests) =
        (pair.plain("").ready(), Vec::from_iter(options().into_iter().map(|more| request(40, more))));
    for (method, flags) in [("draft", "--num-speculative-tokens 4"), ("draft", "--shards 3"), ("ngram", "--shards 2")] {
        let server = pair.by(method, flags).ready();
        let alone = |request| Counts::during(&server, || assert_same_reply(&plain, &server, request, TOLERANCE));
        let counts = Vec::from_iter(requests.iter().map(alone));
        // A lookup finds nothing in random text, and a draft model knows nothing of a request's constraints.
        let speculated =
            if method == "ngram" { [7, 8, 9, 10, 11, 13].to_vec() } else { [0, 1, 2, 3, 4, 5, 6, 12].to_vec() };
        for index in speculated {
            counts[index].assert_some_accepted_and_some_rejected(&format!("{method}: {}", requests[index]));
        }
        concurrently(&requests, |request| assert_same_reply(&plain, &server, request, TOLERANCE));
        server.await_metric("kv_cache_usage_ratio", 0.0);
    }
}

#[test]
fn a_stop_string_a_stop_token_and_the_length_end_the_reply_within_a_draft() {
    let model = TinyModel::default().in_folder();
    let pair = Pair { draft: TinyModel::default().in_folder(), model };
    let (plain, server) = (pair.plain("").ready(), pair.by("draft", "").ready());
    let whole = plain.complete(request(30, json!({})));
    let is_word = |text: &&Value| {
        text.as_str()
            .is_some_and(|text| text.chars().all(|letter| letter.is_ascii_graphic()) && !text.starts_with("bytes:"))
    };
    let stops = whole["logprobs"]["tokens"].as_array().unwrap().iter().skip(2).filter(is_word).take(3);
    let mut requests = Vec::from_iter(stops.map(|stop| request(30, json!({"stop": stop}))));
    assert_eq!(requests.len(), 3);
    requests.extend(
        (2..12).map(|at| request(30, json!({"stop_token_ids": [whole["token_ids"][at]], "ignore_eos": false}))),
    );
    requests.extend((0..12).map(|tokens| request(tokens, json!({"echo": true}))));
    for request in &requests {
        assert_same_reply(&plain, &server, request, TOLERANCE);
        assert_eq!(plain.streamed_texts(request.clone()).concat(), server.streamed_texts(request.clone()).concat());
    }
    // The draft is the model itself: after the first token, each step gives seven drafts and one more.
    for temperature in [0.0, 1.0] {
        let counts =
            Counts::during(&server, || drop(server.complete(request(33, json!({"temperature": temperature})))));
        assert_eq!(counts, Counts { drafts: 4, draft_tokens: 28, accepted: 28 });
    }
}

#[test]
fn greedy_text_and_beam_searches_are_those_of_transformers() {
    let pair = Pair::of(TinyModel::default());
    let server = pair.by("draft", "--max-batch-tokens 48").ready();
    std::thread::scope(|scope| {
        scope.spawn(|| Search::assert_all(&server, &searches("tiny")));
        Agreement::batched(&server, &cases("tiny")).assert_within(crate::TOLERANCE, 50);
    });
    let alone = || Agreement::alone(&server, &cases("tiny")).assert_within(crate::TOLERANCE, 50);
    Counts::during(&server, alone).assert_some_accepted_and_some_rejected("greedy");
    let search = request(12, json!({"num_beams": 3}));
    assert_eq!(Counts::during(&server, || drop(server.complete(search))).drafts, 0);
}

/// The draft model has no adapter, so it is less often right for one.
#[test]
fn adapters_give_what_peft_gives() {
    let names = ["all", "head", "k"];
    let folders = Folders::new(&names);
    let flags = format!("--draft-model {} --always-speculate --max-loras 2", folders.base().display());
    let server = folders.serve(&format!("{flags} --dtype float16 --shards 2")).ready();
    lora::assert_matches("with a draft", &server, &names);
    // Alone, since the drafts in a batch depend on the order of arrival.
    let alone =
        || lora::cases("k").iter().for_each(|case| assert!(case.decoding_error(&server, "k") <= lora::TOLERANCE));
    Counts::during(&server, alone).assert_some_accepted_and_some_rejected("adapters");
}

/// Pearson's test of the second and the third token, which are both drafted, against the model's own probabilities there.
#[test]
fn samples_follow_the_model_s_distribution_and_not_the_draft_s() {
    const SAMPLES: usize = 128 * 24;
    let mut pair = Pair::of(TinyModel::default());
    pair.draft = (0..3).fold(TinyModel::default(), |model, _| model.blurred()).in_folder();
    let server = pair.by("draft", "--max-batch-sequences 8 --num-speculative-tokens 2").ready();
    let (mut seen, mut expected) = ([[0.0; 5]; 2], [[0.0; 5]; 2]);
    for seed in 0..SAMPLES / 128 {
        let more = json!({"temperature": 1.0, "n": 128, "seed": 1000 * seed, "logprobs": 20});
        for choice in server.reply(TEXT, request(4, more))["choices"].as_array().unwrap() {
            for at in 1..3 {
                let (token, likeliest) = (&choice["logprobs"]["tokens"][at], &choice["logprobs"]["top_logprobs"][at]);
                let mut chances = Vec::from_iter(
                    likeliest.as_object().unwrap().iter().map(|(name, log)| (name, log.as_f64().unwrap().exp())),
                );
                chances.sort_by(|(_, a), (_, b)| b.total_cmp(a));
                // The classes are the four likeliest tokens, and all others.
                let rank = chances.iter().take(4).position(|(name, _)| token == *name).unwrap_or(4);
                seen[at - 1][rank] += 1.0;
                expected[at - 1].iter_mut().zip(&chances[..4]).for_each(|(sum, (_, chance))| *sum += chance);
                expected[at - 1][4] += 1.0 - chances[..4].iter().map(|(_, chance)| chance).sum::<f64>();
            }
        }
    }
    let statistic: f64 = seen
        .as_flattened()
        .iter()
        .zip(expected.as_flattened())
        .map(|(seen, due): (&f64, _)| (seen - due).powi(2) / due)
        .sum();
    // With 8 degrees of freedom, a right sampler is above this once in a thousand times. The seeds are fixed.
    assert!(statistic < 26.1, "{statistic}: {seen:?} {expected:?}");
    let Counts { drafts, accepted, .. } = Counts::of(&server);
    assert!(accepted > SAMPLES as u64 / 5 && accepted < drafts, "{:?}", Counts::of(&server));
}
