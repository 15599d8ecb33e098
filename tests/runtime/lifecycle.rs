//! Cancellation and draining.

use std::io::{BufRead, BufReader, Write, read_to_string};
use std::net::TcpStream;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};
use tempfile::TempDir;

use crate::{TEXT, assert_mentions};

pub fn start(flags: &str) -> (Server, TempDir) {
    let folder = TinyModel::default().with("max_position_embeddings", 200_000).in_folder();
    (serve(folder.path(), &format!("--max-context 200000 --threads 1 {flags}")).ready(), folder)
}

pub fn request(tokens: usize) -> Value {
    json!({"prompt": "go", "max_tokens": tokens, "ignore_eos": true})
}

/// It would run for hours.
pub fn endless(server: &Server) -> impl Iterator<Item = Value> + use<> {
    server.stream(TEXT, request(199_000))
}

#[test]
fn a_disconnect_cancels_a_request_in_the_queue_in_its_prompt_or_in_its_reply() {
    let (server, _folder) = start("--max-batch-sequences 1");
    let long_prompt = json!({"prompt": vec![5; 199_000], "max_tokens": 1});
    for (mut body, stream) in [(request(199_000), false), (request(199_000), true), (long_prompt, false)] {
        body["stream"] = stream.into();
        let running = server.open(TEXT, None, &body);
        server.await_metric("requests_running", 1.0);
        let queued = server.open(TEXT, None, &body);
        server.await_metric("requests_waiting", 1.0);

        drop(queued);
        server.await_metric("requests_waiting", 0.0);
        assert_eq!(server.metric("requests_running"), 1.0);
        drop(running);
        server.await_metric("requests_running", 0.0);
        server.await_metric("kv_cache_usage_ratio", 0.0);
    }
    eventually("six cancellations", || (server.log().matches("\"cancelled\"").count() == 6).then_some(()));
}

#[test]
fn the_readiness_probe_counts_open_requests_and_the_time_since_the_last() {
    let (server, _folder) = start("--max-batch-sequences 1");
    let load = || server.get("/readyz").1["load"].take();
    let mut body = request(199_000);
    body["stream"] = true.into();
    let open = [server.open(TEXT, None, &body), server.open(TEXT, None, request(199_000))];
    server.await_metric("requests_waiting", 1.0);
    eventually("both to count", || (load() == json!({"requests": 2, "idleSeconds": 0})).then_some(()));

    drop(open);
    eventually("a GET not to count", || {
        server.get("/v1/models");
        (load()["requests"] == 0 && load()["idleSeconds"].as_u64() >= Some(2)).then_some(())
    });
    server.complete(request(1));
    eventually("the idle time to start anew", || (load() == json!({"requests": 0, "idleSeconds": 0})).then_some(()));
}

#[test]
fn sigterm_turns_unready_finishes_what_was_accepted_and_exits() {
    let (mut server, _folder) = start("--max-batch-sequences 1 --drain-timeout 600");
    let (blocker, queued) = (endless(&server), server.stream(TEXT, request(50)));
    server.terminate();
    eventually("unreadiness", || (!server.is_ready()).then_some(()));
    assert_eq!(server.get("/livez"), (200, json!({"phase": "draining"})));
    // Were new connections served for ever, the drain might never end.
    eventually("a refusal", || (server.post("/tokenize", json!({"prompt": "go"})).0 == 503).then_some(()));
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

fn post(socket: &mut TcpStream, body: &Value) {
    let body = body.to_string();
    write!(socket, "POST {TEXT} HTTP/1.1\r\nhost: test\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
}

fn read_until(socket: &mut BufReader<TcpStream>, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        assert_ne!(socket.read_line(&mut text).unwrap(), 0, "the connection was closed after: {text}");
    }
    text
}

#[test]
fn a_draining_server_answers_each_open_connection_once_more_and_says_that_it_closes() {
    const LAST_CHUNK: &str = "\r\n0\r\n\r\n";
    let (mut server, _folder) = start("--max-batch-sequences 1 --drain-timeout 600");
    let mut streamed = request(3);
    streamed["stream"] = true.into();
    let [mut idle, mut streaming, abandoned] = [(); 3].map(|()| {
        let mut socket = BufReader::new(server.open(TEXT, None, &streamed));
        assert!(!read_until(&mut socket, LAST_CHUNK).contains("connection: close"));
        socket
    });
    let blocker = endless(&server);
    post(streaming.get_mut(), &streamed);
    assert!(!read_until(&mut streaming, "\r\n\r\n").contains("connection: close"));
    server.terminate();
    eventually("unreadiness", || (!server.is_ready()).then_some(()));

    drop(blocker);
    read_until(&mut streaming, LAST_CHUNK);
    for (socket, body) in [(&mut streaming, request(3)), (&mut idle, streamed)] {
        post(socket.get_mut(), &body);
        assert_mentions(&read_to_string(socket).unwrap(), &["200 OK", "connection: close", "\"length\""]);
    }
    // A connection that never comes back does not hold the server until the timeout.
    assert_eq!((server.wait(), read_to_string(abandoned).unwrap().as_str()), (0, ""));
    assert!(!server.log().contains("--drain-timeout"));
}
