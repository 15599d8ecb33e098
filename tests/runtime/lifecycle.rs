//! The queue, cancellation and draining.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};
use tempfile::TempDir;

use crate::assert_mentions;

const TEXT: &str = "/v1/completions";

fn start(flags: &str) -> (Server, TempDir) {
    let folder = TinyModel::default().with("max_position_embeddings", 200_000).in_folder();
    (serve(folder.path(), &format!("--max-context 200000 --threads 1 {flags}")).ready(), folder)
}

fn request(tokens: usize) -> Value {
    json!({"prompt": "go", "max_tokens": tokens, "ignore_eos": true})
}

/// It would run for hours.
fn endless(server: &Server) -> impl Iterator<Item = Value> + use<> {
    server.stream(TEXT, request(199_000))
}

fn await_metric(server: &Server, name: &str, value: f64) {
    eventually(name, || (server.metric(name) == value).then_some(()));
}

#[test]
fn a_full_queue_answers_429_and_recovers_when_clients_disconnect() {
    let (server, _folder) = start("--max-batch-sequences 1 --max-queued-requests 1");
    let (running, queued) = (endless(&server), endless(&server));
    await_metric(&server, "requests_waiting", 1.0);
    let refused = server.send(TEXT, request(1));
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "1"));

    drop(queued);
    await_metric(&server, "requests_waiting", 0.0);
    drop(running);
    await_metric(&server, "requests_running", 0.0);
    await_metric(&server, "kv_cache_usage_ratio", 0.0);
    assert_eq!(server.complete(request(1))["finish_reason"], "length");
}

#[test]
fn sigterm_turns_unready_finishes_what_was_accepted_and_exits() {
    let (mut server, _folder) = start("--max-batch-sequences 1 --drain-timeout 600");
    let (blocker, queued) = (endless(&server), server.stream(TEXT, request(50)));
    server.terminate();
    eventually("unreadiness", || (!server.is_ready()).then_some(()));
    assert_eq!(server.get("/livez"), (200, json!({"phase": "draining"})));
    assert_eq!(server.post(TEXT, request(1)).0, 503);

    drop(blocker);
    let chunks: Vec<Value> = queued.collect();
    assert_eq!((chunks.len(), &chunks[49]["choices"][0]["finish_reason"]), (50, &json!("length")));
    assert_eq!(server.wait(), 0);
}

#[test]
fn a_request_that_outlasts_the_drain_is_told_so() {
    let (mut server, _folder) = start("--drain-timeout 0");
    let stream = endless(&server);
    server.terminate();
    assert_mentions(
        &stream.last().unwrap()["error"]["message"].to_string(),
        &["stopped before the reply was complete"],
    );
    assert_eq!(server.wait(), 0);
}
