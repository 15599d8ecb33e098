//! Encoder-decoder models on GPUs give what transformers gives, alone and under load.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shardwright_tests::checks::encoder_decoders::{
    Agreement, Case, RANDOM_F16, RANDOM_INT8, cases, generate, greedy_cases, try_generate,
};
use shardwright_tests::concurrently;
use shardwright_tests::encoder_decoders::{NAMES, encoder_decoder};
use shardwright_tests::server::{Server, eventually, serve};

fn start(name: &str, gpus: usize, flags: &str) -> Server {
    let flags = format!("--device cuda --shards {gpus} --max-batch-tokens 160 {flags}");
    serve(encoder_decoder(name).in_folder().path(), &flags).on("3xA10G").ready()
}

fn assert_matches(name: &str, gpus: usize, cases: &[Case]) {
    let server = start(name, gpus, "--max-batch-sequences 16");
    Agreement::batched(&server, cases).assert_within(&format!("{name} on {gpus} GPUs"), RANDOM_F16);
}

fn assert_is_close_in_int8(name: &str, gpus: usize, count: usize) {
    let server = start(name, gpus, "--max-batch-sequences 8 --quantization int8");
    Agreement::batched(&server, &greedy_cases(name)[..count]).assert_within(&format!("{name} in int8"), RANDOM_INT8);
}

/// With the two below, these use every op of these families.
#[test]
fn the_most_unlike_families_match_on_gpus() {
    assert_matches("flan-t5", 2, &cases("flan-t5")[1..4]);
    assert_is_close_in_int8("bart", 1, 2);
}

/// Replays a report against ParlAI. The simulated driver refuses a kernel any pointer to another GPU's memory.
#[test]
fn concurrent_beam_chats_on_three_gpus_equal_those_on_one() {
    let mut chats = cases("blenderbot");
    chats.retain(|case| case.request.get("messages").is_some());
    assert!(chats.len() == 6 && chats.iter().all(|chat| chat.beams == 4));
    let [on_one, on_three] = [1, 3].map(|gpus| {
        let server = start("blenderbot", gpus, "--max-batch-sequences 16");
        let outputs = concurrently(&chats, |chat| generate(&server, &chat.request));
        Agreement::of(&chats, &outputs).assert_within(&format!("chats on {gpus} GPUs"), RANDOM_F16);
        Vec::from_iter(outputs.into_iter().map(|output| output.text.unwrap()))
    });
    assert_eq!(on_three, on_one);
}

/// Replays a report against CTranslate2.
#[test]
fn translation_on_two_gpus_under_overload_uses_both_and_never_stalls() {
    let server = start("marian", 2, "--max-batch-sequences 8 --max-queued-requests 4");
    let launches = || Vec::from_iter(server.gpu_report().iter().map(|gpu| gpu["launches"].as_u64().unwrap()));
    let (before, refusals) = (launches(), AtomicUsize::new(0));
    let clients = Vec::from_iter(cases("marian")[..3].iter().cycle().take(12).cloned());
    // Each client tries again until it is served, so all of them finish only if the server keeps going.
    let outputs = concurrently(&clients, |case| {
        eventually("a place in the queue", || {
            let output = try_generate(&server, &case.request);
            refusals.fetch_add(output.is_none().into(), Relaxed);
            output
        })
    });
    Agreement::of(&clients, &outputs).assert_within("under overload", RANDOM_F16);
    assert!(refusals.into_inner() > 0 && server.is_ready());
    server.await_metric("kv_cache_usage_ratio", 0.0);
    eventually("a report of the same work on both GPUs", || {
        let work = Vec::from_iter(launches().iter().zip(&before).map(|(now, then)| now - then));
        (work[0] > 500 && work[0].abs_diff(work[1]) < work[0] / 10).then_some(())
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_family_matches_on_one_two_or_three_gpus() {
    for (index, name) in NAMES.into_iter().enumerate() {
        assert_matches(name, index % 3 + 1, &cases(name)[1..4]);
    }
    assert_is_close_in_int8("flan-t5", 3, 4);
    assert_is_close_in_int8("nllb", 2, 4);
}
