//! The server under more than it can take, and beside clients that are slow.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_tests::binary;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{eventually, serve};

use crate::lifecycle::{endless, request, start};
use crate::{TEXT, with};

#[test]
fn a_full_queue_answers_429_and_recovers_without_a_restart() {
    let (server, _folder) = start("--max-batch-sequences 1 --max-queued-requests 2");
    let (running, queued) = (endless(&server), endless(&server));
    assert_eq!(server.post(TEXT, with(request(1), json!({"n": 2}))).0, 429, "each choice needs a place");
    let last = endless(&server);
    server.await_metric("requests_waiting", 2.0);
    for (path, body) in [(TEXT, request(1)), ("/generate", json!({"inputs": "a"}))] {
        let refused = server.send(path, body);
        assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    }

    drop((running, queued, last));
    eventually("room for three", || (server.post(TEXT, with(request(1), json!({"n": 3}))).0 == 200).then_some(()));
}

#[test]
fn clients_may_outnumber_the_open_files_that_the_process_started_with() {
    let folder = TinyModel::default().with("max_position_embeddings", 200_000).in_folder();
    let server = serve(folder.path(), "--max-context 200000 --max-batch-sequences 1").after("ulimit -Sn 32").ready();
    let _clients: Vec<_> = (0..64).map(|_| server.open(TEXT, None, request(199_000))).collect();
    server.await_metric("requests_waiting", 63.0);
}

#[test]
fn a_client_that_stops_reading_delays_nobody_and_is_dropped() {
    let (server, _folder) = start("--client-timeout 3");
    // Its chunks soon fill the socket's buffers.
    let loud = json!({"stream": true, "n": 16, "logprobs": 20, "seed": 1});
    let _stalled = server.open(TEXT, None, with(request(199_000), loud));
    server.await_metric("requests_running", 16.0);
    eventually("the client to be dropped", || {
        assert_eq!(server.complete(request(50))["finish_reason"], "length");
        server.log().contains("\"cancelled\"").then_some(())
    });
    server.await_metric("kv_cache_usage_ratio", 0.0);
}

#[test]
fn a_stream_flows_while_a_long_prompt_is_read() {
    let (server, _folder) = start("--max-batch-tokens 64");
    let _stream = endless(&server);
    server.await_metric("requests_running", 1.0);
    let _prompt = server.open(TEXT, None, json!({"prompt": vec![5; 199_000], "max_tokens": 1}));
    server.await_metric("requests_running", 2.0);
    let before = server.metric("generated_tokens_total");
    eventually("more tokens", || (server.metric("generated_tokens_total") > before + 20.0).then_some(()));
    assert_eq!(server.metric("time_to_first_token_seconds_count"), 1.0, "the prompt is still being read");
}

#[test]
fn probes_and_short_prompts_are_answered_while_long_ones_are_tokenized() {
    let mut model = TinyModel::default();
    model.settings["chat_template"] =
        "{% for _ in range(turns) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}".into();
    let server = serve(model.in_folder().path(), "").ready();
    // These take seconds, and there are more of them than threads.
    let messages = json!([{"role": "user", "content": "a".repeat(100_000)}]);
    let slow = json!({"messages": messages, "chat_template_kwargs": {"turns": 99999}});
    let _waiting: Vec<_> = (0..16).map(|_| server.open("/tokenize", None, &slow)).collect();
    for _ in 0..20 {
        assert_eq!((server.get("/livez").0, server.post(TEXT, request(5)).0), (200, 200));
    }
    assert!(server.log().matches("/tokenize").count() < 14, "the short ones waited");
}

#[test]
fn a_short_soak_loses_no_request_and_no_block() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--max-context 96 --max-queued-requests 16").ready();
    let mut totals = [
        ("completed", 0.0),
        ("abandoned", 0.0),
        ("malformed", 0.0),
        ("costly", 0.0),
        ("turnedAway", 0.0),
        ("preemptions", 0.0),
    ];
    eventually("every kind of event", || {
        let flags = "--soak 4 --concurrency 64 --prompt-tokens 40 --shared-tokens 16 --output-tokens 40 --output json";
        let mut bench = Command::new(binary("shardwright"));
        let output =
            bench.args(["bench", &server.address]).args(flags.split(' ')).env("NO_PROXY", "*").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        totals.iter_mut().for_each(|(name, total)| *total += report[*name].as_f64().unwrap());
        totals.iter().all(|(_, total)| *total > 0.0).then_some(())
    });
}
