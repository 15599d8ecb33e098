//! The benchmark against servers that behave, and misbehave, as told.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Barrier;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    arguments: shardwright_bench::Arguments,
}

async fn bench(url: &str, flags: &str) -> Result<String, String> {
    let words = ["bench", url].into_iter().chain(flags.split_whitespace());
    let command = Command::try_parse_from(words).map_err(|error| error.to_string())?;
    shardwright_bench::run(command.arguments).await.map_err(|error| format!("{error:#}"))
}

async fn figures(url: &str, flags: &str) -> Value {
    serde_json::from_str(&bench(url, &format!("{flags} --output json")).await.unwrap()).unwrap()
}

struct Mock {
    url: String,
    /// Each request's body, with its `authorization` header added.
    requests: Arc<Mutex<Vec<Value>>>,
}

impl Mock {
    /// Holds each request until `together` of them are in flight.
    async fn start(together: usize, status: StatusCode, body: String) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (seen, barrier) = (requests.clone(), Arc::new(Barrier::new(together)));
        let complete = move |headers: HeaderMap, Json(mut request): Json<Value>| async move {
            request["authorization"] = json!(headers.get("authorization").map(|key| key.to_str().unwrap()));
            seen.lock().unwrap().push(request);
            barrier.wait().await;
            (status, body)
        };
        let routes = Router::new()
            .route("/v1/models", get(Json(json!({"data": [{"id": "listed"}]}))))
            .route("/v1/completions", post(complete));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, requests }
    }

    async fn streaming(chunks: &[Value]) -> Self {
        Self::start(1, StatusCode::OK, events(chunks)).await
    }

    fn take_requests(&self) -> Vec<Value> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn events(chunks: &[Value]) -> String {
    let events: String = chunks.iter().map(|chunk| format!("data: {chunk}\r\n\r\n")).collect();
    format!(": keep-alive\n\n{events}data: [DONE]\n\n")
}

fn token(text: &str) -> Value {
    json!({"choices": [{"text": text}], "usage": null})
}

fn usage(prompt: u32, completion: u32) -> Value {
    json!({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}})
}

#[tokio::test]
async fn sends_the_load_that_the_flags_describe() {
    let mock = Mock::start(3, StatusCode::OK, events(&[token("a"), token("b"), usage(9, 2)])).await;
    let flags = "--concurrency 3 --requests 6 --prompt-tokens 9 --output-tokens 2 --vocabulary 50 --timeout 60";
    let report = figures(&mock.url, &format!("{flags} --model named --api-key secret")).await;

    let mut prompts = HashSet::new();
    for mut request in mock.take_requests() {
        let prompt: Vec<u32> = serde_json::from_value(request["prompt"].take()).unwrap();
        assert!(prompt.len() == 9 && prompt.iter().all(|id| *id < 50), "{prompt:?}");
        prompts.insert(prompt);
        let expected = json!({
            "model": "named", "prompt": null, "max_tokens": 2, "temperature": 0, "ignore_eos": true,
            "stream": true, "stream_options": {"include_usage": true}, "authorization": "Bearer secret",
        });
        assert_eq!(request, expected);
    }
    assert_eq!(prompts.len(), 6);
    let total = |rate: &str| (report[rate].as_f64().unwrap() * report["seconds"].as_f64().unwrap()).round();
    assert_eq!((total("promptTokensPerSecond"), total("outputTokensPerSecond")), (54.0, 12.0));
}

#[tokio::test]
async fn requests_take_several_models_in_turn() {
    let mock = Mock::streaming(&[token("a"), usage(32, 1)]).await;
    assert_eq!(figures(&mock.url, "--output-tokens 1 --requests 3 --model a --model b").await["model"], "a, b");
    assert_eq!(Vec::from_iter(mock.take_requests().iter().map(|request| request["model"].clone())), ["a", "b", "a"]);
}

#[tokio::test]
async fn prompts_repeat_only_with_the_seed() {
    let mock = Mock::streaming(&[token("a"), usage(32, 1)]).await;
    let seed = figures(&mock.url, "--output-tokens 1").await["seed"].take();
    let first = mock.take_requests();
    figures(&mock.url, &format!("--output-tokens 1 --seed {seed}")).await;
    assert_eq!(mock.take_requests(), first);
    figures(&mock.url, "--output-tokens 1").await;
    assert_ne!(mock.take_requests(), first);
}

#[tokio::test]
async fn finds_the_model_and_prints_a_table() {
    let mock = Mock::streaming(&[token("a"), usage(32, 1)]).await;
    for suffix in ["", "/", "/v1", "/v1/"] {
        let table = bench(&format!("{}{suffix}", mock.url), "--output-tokens 1").await.unwrap();
        assert!(table.starts_with("listed: 4 × (32 tokens in, 1 out), 1 at a time"), "{table}");
        assert!(table.contains("time to first token") && table.ends_with('-'), "{table}");
    }
}

#[tokio::test]
async fn a_chunk_without_text_is_a_token_unless_it_follows_the_last() {
    let silent = Mock::streaming(&[token(""), token(""), usage(32, 2)]).await;
    assert!(figures(&silent.url, "--output-tokens 2").await["timeBetweenTokensMs"]["p99"].is_number());
    let closing = Mock::streaming(&[token("a"), token(""), usage(32, 1)]).await;
    assert!(figures(&closing.url, "--output-tokens 1").await["timeBetweenTokensMs"].is_null());
}

#[tokio::test]
async fn a_bad_reply_fails_the_run_and_says_why() {
    let error = json!({"error": {"message": "no room"}});
    let cases = [
        (200, events(&[token("a"), usage(33, 32)]), "counted 33 prompt tokens, and was sent 32"),
        (200, events(&[token("a"), usage(32, 1)]), "made 1 tokens, not 32"),
        (200, events(&[token("a")]), "without `usage`"),
        (200, events(&[token("a"), error.clone()]), "gave up: no room"),
        (200, "data: <html>\n\n".to_owned(), "other than a completion: <html>"),
        (200, token("not streamed").to_string(), "streamed no tokens"),
        (429, error.to_string(), "/v1/completions answered 429 Too Many Requests: no room"),
        (502, "upstream is down".to_owned(), "502 Bad Gateway: upstream is down"),
    ];
    for (status, body, expected) in cases {
        let mock = Mock::start(1, StatusCode::from_u16(status).unwrap(), body).await;
        let error = bench(&mock.url, "").await.unwrap_err();
        assert!(error.starts_with("request 1 failed") && error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn a_silent_server_is_given_up_on() {
    let mock = Mock::start(2, StatusCode::OK, String::new()).await;
    let error = bench(&mock.url, "--model any --timeout 1").await.unwrap_err();
    assert!(error.contains("no answer from") && error.contains("timed out"), "{error}");
}

#[tokio::test]
async fn bad_arguments_are_explained() {
    let mock = Mock::streaming(&[]).await;
    assert!(bench(mock.url.trim_start_matches("http://"), "").await.unwrap_err().contains("is not a URL"));
    assert!(bench(&format!("{}/elsewhere", mock.url), "").await.unwrap_err().contains("--model can name"));
    for flag in ["--concurrency", "--requests", "--prompt-tokens", "--output-tokens", "--vocabulary"] {
        assert!(bench(&mock.url, &format!("{flag} 0")).await.unwrap_err().contains(flag));
    }
}
