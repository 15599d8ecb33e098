//! Replays a report against FastSeq: a batch of summaries so large that an index into its KV cache passes 2^31.

use std::time::Duration;

use serde_json::{Value, json};
use shardwright_tests::encoder_decoders::t5_with_a_wide_cache;
use shardwright_tests::server::{Server, serve};

use crate::TEXT;

/// Each takes a block for its input and one for each of its beams. A request may have 1024 sequences.
const INPUTS: u32 = 128;
const BEAMS: u32 = 8;

/// The tokens of each summary, and the sum of their log-probabilities.
fn summarize(server: &Server, inputs: &[[u32; 2]]) -> Vec<(Value, f64)> {
    let request = json!({
        "prompt": inputs, "num_beams": BEAMS, "min_tokens": 5, "max_tokens": 5, "logprobs": 0, "return_token_ids": true,
    });
    let reply = server.reply(TEXT, request);
    let summary = |choice: &Value| {
        let logprobs = choice["logprobs"]["token_logprobs"].as_array().unwrap();
        (choice["token_ids"].clone(), logprobs.iter().map(|logprob| logprob.as_f64().unwrap()).sum())
    };
    reply["choices"].as_array().unwrap().iter().map(summary).collect()
}

#[test]
#[ignore = "slow, and takes 8 GB: `make test-full` runs it"]
fn a_batch_of_summaries_whose_cache_passes_2_to_the_31_elements_is_right() {
    let folder = t5_with_a_wide_cache().in_folder();
    // All differ, so that a block which overlaps another changes what is read from it.
    let inputs = Vec::from_iter((0..INPUTS).map(|index| [3 + index, 1]));
    let small = serve(folder.path(), "--max-context 16 --min-concurrent-sequences 64").ready();
    let expected = Vec::from_iter(inputs.chunks(4).flat_map(|inputs| summarize(&small, inputs)));
    drop(small);

    let sequences = INPUTS * BEAMS;
    let flags = format!(
        "--max-context 16 --min-concurrent-sequences {sequences} --max-batch-sequences {sequences} \
         --max-batch-tokens {sequences}"
    );
    let server = serve(folder.path(), &flags).ready();
    // The model has one decoder layer, so this is one tensor, in f16.
    let capacity = server.get("/info").1["plan"]["ranks"][0]["kvCacheBytes"].as_f64().unwrap() / 2.0;
    let mut peak = 0f64;
    let summaries = std::thread::scope(|scope| {
        let batch = scope.spawn(|| summarize(&server, &inputs));
        while !batch.is_finished() {
            peak = peak.max(server.metric("kv_cache_usage_ratio") * capacity);
            std::thread::sleep(Duration::from_millis(20));
        }
        batch.join().unwrap()
    });
    println!("the batch held {peak} elements");
    assert!(peak > 1.1 * 2f64.powi(31), "the batch held only {peak} elements");
    assert_eq!(summaries.len(), expected.len());
    for (index, ((ids, logprob), expected)) in summaries.iter().zip(&expected).enumerate() {
        assert!(
            *ids == expected.0 && (logprob - expected.1).abs() < 0.01,
            "{index}: {ids} {logprob}, not {expected:?}"
        );
    }
}
