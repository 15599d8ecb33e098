//! Requests that are legal and large. The server stays within its planned host memory.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{eventually, serve};

use crate::lifecycle::{request, start};
use crate::{CHAT, TEXT, assert_mentions, with};

const MIB: usize = 1 << 20;
/// The byte 0xE2, which starts a character and never ends one.
const LEAD_BYTE: usize = 3 + 0xe2;

#[test]
fn only_the_end_of_a_long_prompt_is_tokenized_for_truncation() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let (end, before) = ("7,a b-".repeat(20), server.peak_memory());
    let kept = |prompt: &str| {
        let request =
            json!({"prompt": prompt, "truncate_prompt_tokens": 50, "max_tokens": 1, "return_token_ids": true});
        server.complete(request)["prompt_token_ids"].take()
    };
    assert_eq!(kept(&("1.".repeat(3 * MIB) + &end)), kept(&end));
    assert!(server.peak_memory() < before + 64 * MIB);
}

#[test]
fn a_long_text_has_the_tokens_of_its_parts_and_comes_back_whole() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let tokens =
        |text: &str| server.reply("/tokenize", json!({"prompt": text, "add_special_tokens": false}))["tokens"].take();
    let (part, count) = ("a \u{fffd}語 1.b", 8000);
    let (text, of_part) = (vec![part; count].join(" "), tokens(part));
    let whole = tokens(&text);
    assert!(whole == Value::from_iter(vec![of_part.as_array().unwrap().clone(); count].concat()));
    assert!(server.reply("/detokenize", json!({"tokens": whole}))["prompt"] == text);
}

#[test]
fn an_echo_of_broken_characters_is_checked_for_length_first_and_then_written_whole() {
    let folder = TinyModel::default().with("max_position_embeddings", 2048).in_folder();
    let server = serve(folder.path(), "").ready();
    let echo = |count: usize| json!({"prompt": vec![LEAD_BYTE; count], "echo": true, "max_tokens": 0});
    assert_eq!(server.post(TEXT, echo(500_000)).1["error"]["code"], "context_length_exceeded");
    assert!(server.complete(echo(2000))["text"] == "\u{fffd}".repeat(2000));
}

#[test]
fn a_long_reply_is_written_as_it_is_made() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let (prompt, before) = ("1.".repeat(MIB), server.peak_memory());
    let parameters = json!({
        "truncate": 5, "max_new_tokens": 1, "return_full_text": true, "best_of": 64, "do_sample": true, "details": true,
    });
    let mut response = server.send("/generate", json!({"inputs": prompt, "parameters": parameters}));
    let bytes = std::io::copy(&mut response.body_mut().as_reader(), &mut std::io::sink()).unwrap() as usize;
    assert!(bytes > 128 * MIB && server.peak_memory() < before + 64 * MIB);

    let before = server.peak_memory();
    let scored = json!({"n": 128, "logprobs": true, "top_logprobs": 20, "max_tokens": 40, "ignore_eos": true});
    let mut response = server.send(CHAT, with(json!({"messages": [{"role": "user", "content": "a"}]}), scored));
    let reply: Value = serde_json::from_reader(std::io::BufReader::new(response.body_mut().as_reader())).unwrap();
    assert_eq!(reply["choices"][127]["logprobs"]["content"][39]["top_logprobs"].as_array().unwrap().len(), 20);
    assert!(server.peak_memory() < before + 16 * MIB);
}

#[test]
fn what_could_never_fit_gets_400_on_every_route() {
    let (server, _folder) = start("");
    let objects = format!("[{}0]", "[],".repeat(MIB));
    let call = json!({"function": {"name": "f", "arguments": objects}});
    let cases = [
        (TEXT, with(request(199_000), json!({"n": 128, "logprobs": 20})).to_string()),
        (TEXT, json!({"prompt": vec![vec![5; 100_000]; 8], "n": 128}).to_string()),
        (TEXT, format!(r#"{{"prompt": "a", "metadata": {objects}}}"#)),
        (CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}).to_string()),
        ("/tokenize", format!(r#"{{"messages": {objects}}}"#)),
        ("/detokenize", format!(r#"{{"tokens": [{}5]}}"#, "5,".repeat(3 * MIB))),
        ("/generate", format!(r#"{{"inputs": {objects}}}"#)),
    ];
    for (path, body) in cases {
        let (status, reply) = server.post(path, body);
        assert_eq!(status, if path == "/generate" { 422 } else { 400 }, "{reply}");
        assert_mentions(&reply.to_string(), &["MiB of memory or more, and a request may have"]);
    }
    server.assert_within_plan();
}

#[test]
fn long_bodies_get_429_when_memory_is_spent_and_short_ones_are_still_served() {
    let (server, _folder) = start("--client-timeout 600");
    let padded = request(1).to_string() + &" ".repeat(8 * MIB - 100);
    let count = server.metric("request_memory_budget_bytes") as usize / (8 * MIB);
    let unfinished: Vec<_> = (0..count).map(|_| server.open(TEXT, Some(8 * MIB), &padded)).collect();
    let refusal = eventually("a refusal", || Some(server.send(TEXT, &padded)).filter(|reply| reply.status() == 429));
    assert_eq!(refusal.headers()["retry-after"], "1");
    assert_eq!(server.post(TEXT, request(1)).0, 200);
    server.assert_within_plan();

    drop(unfinished);
    server.await_idle();
    assert_eq!(server.post(TEXT, &padded).0, 200);
}

#[test]
fn new_requests_cannot_take_the_memory_that_a_running_one_grows_into() {
    let (server, _folder) = start("--client-timeout 600");
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut stream = server.stream(TEXT, with(request(199_000), json!({"n": 16, "repetition_penalty": 1.1})));
    let (padding, count) = (" ".repeat(200_000), server.metric("request_memory_budget_bytes") as usize / 300_000);
    let _unfinished = Vec::from_iter((0..count).map(|_| server.open(TEXT, Some(MIB), &padding)));
    assert!(stream.by_ref().take(16 * 700).all(|chunk| chunk["error"].is_null()));
    assert_eq!(server.get("/livez").0, 200);
    server.assert_within_plan();
}

#[test]
fn templating_stops_when_the_client_leaves_or_at_its_limit() {
    let mut model = TinyModel::default();
    model.settings["chat_template"] =
        "{% for _ in range(99999) %}{{ word }}{% for _ in range(99999) %}{% endfor %}{% endfor %}".into();
    let server = serve(model.in_folder().path(), "").ready();
    let chat = |word| json!({"messages": [{"role": "user", "content": "a".repeat(MIB * 3 / 4)}], "chat_template_kwargs": {"word": word}});
    let start = server.cpu_time()[0];
    assert_mentions(&server.post(CHAT, chat("")).1.to_string(), &["limit of 20000000 instructions"]);
    let of_all = server.cpu_time()[0] - start;

    server.await_idle();
    let (start, leaving) = (server.cpu_time()[0], server.open("/tokenize", None, chat("a")));
    let reserved = || server.metric("request_memory_reserved_bytes") as usize;
    eventually("the work to start", || (reserved() > 4 * MIB).then_some(()));
    drop(leaving);
    server.await_idle();
    assert!(server.cpu_time()[0] - start < of_all / 2, "the work went on");
}
