//! The API key, CORS, request ids and the log.

use std::fs;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};

use crate::{CHAT, MESSAGES, RESPONSES, TEXT, assert_mentions};

#[test]
fn the_key_is_demanded_everywhere_but_at_the_probes() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").with_key("s3cret\n").ready();
    for path in [
        TEXT,
        CHAT,
        RESPONSES,
        MESSAGES,
        "/v1/messages/count_tokens",
        "/",
        "/generate",
        "/generate_stream",
        "/tokenize",
        "/detokenize",
        "/nowhere",
    ] {
        for wrong in ["Bearer s3cre", "Bearer ", "Basic s3cret", "s3cret"] {
            assert_eq!(server.send_with(&[("authorization", wrong)], path, "{}").status(), 401, "{path}");
        }
        assert_eq!(server.send_with(&[("x-api-key", "s3cre")], path, "{}").status(), 401, "{path}");
        assert_ne!(server.send_with(&[("x-api-key", "s3cret")], path, "{}").status(), 401, "{path}");
    }
    for path in ["/info", "/v1/models", "/openapi.json", "/version"] {
        assert_eq!(server.get(path).1["error"]["code"], "invalid_api_key");
    }
    assert_eq!(["/readyz", "/livez", "/health", "/ping"].map(|path| server.get(path).0), [200; 4]);
    assert_eq!(server.post(MESSAGES, "{}").1["error"]["type"], "authentication_error");
    assert_eq!(server.metric("ready"), 1.0);
    assert_eq!(server.send_with(&[("authorization", "bearer s3cret")], TEXT, json!({"prompt": "a"})).status(), 200);
    assert!(!server.log().contains("s3cre"));

    assert_mentions(&serve(folder.path(), "").with_key("").refusal(), &["API key is empty"]);
}

#[test]
fn the_keys_follow_their_file_and_a_spoilt_file_admits_nobody() {
    let folder = TinyModel::default().in_folder();
    let file = folder.path().join("keys");
    fs::write(&file, "key-one\n").unwrap();
    let server = serve(folder.path(), "").with_key("key-variable").env("SHARDWRIGHT_API_KEY_FILE", &file).ready();
    let comes_to_admit = |expected: &[&str]| {
        let admits = |key: &&str| server.send_with(&[("x-api-key", key)], "/tokenize", "{}").status() != 401;
        eventually("the keys to change", || {
            assert_eq!(server.get("/v1/models").0, 401);
            let keys = ["key-one", "key-two", "key-variable", "", "# old"];
            (Vec::from_iter(keys.into_iter().filter(admits)) == expected).then_some(())
        });
    };
    comes_to_admit(&["key-one"]);
    fs::write(&file, "\u{feff}key-one\r\n\r\nkey-two\r\n").unwrap();
    comes_to_admit(&["key-one", "key-two"]);
    for spoilt in [Some(""), Some("# old\nkey-two"), None] {
        spoilt.map_or_else(|| fs::remove_file(&file), |text| fs::write(&file, text)).unwrap();
        comes_to_admit(&[]);
        fs::write(&file, "key-two").unwrap();
        comes_to_admit(&["key-two"]);
    }
    let log = server.log();
    assert!(log.contains("no key is admitted") && !log.contains("key-"), "{log}");
}

#[test]
fn a_key_file_that_cannot_be_used_stops_the_start() {
    let folder = TinyModel::default().in_folder();
    let file = folder.path().join("keys");
    let refusal = || serve(folder.path(), "").with_key("key").env("SHARDWRIGHT_API_KEY_FILE", &file).refusal();
    assert_mentions(&refusal(), &["API key file", "No such file"]);
    for (content, cause) in [(&b" \n"[..], "is empty"), (b"\xff\xfek\0", "not UTF-8"), (&[b'k'; 65537], "65536 bytes")]
    {
        fs::write(&file, content).unwrap();
        assert_mentions(&refusal(), &["API key file", cause]);
    }
}

#[test]
fn only_the_allowed_origins_get_cors_headers_and_a_preflight_needs_no_key() {
    let folder = TinyModel::default().in_folder();
    let ask = |server: &Server, method: &str, origin: &str| {
        let preflight = "access-control-request-method: POST\r\naccess-control-request-headers: x-api-key";
        let head = format!(
            "{method} {CHAT} HTTP/1.1\r\nhost: a\r\nconnection: close\r\norigin: {origin}\r\n{preflight}\r\n\r\n"
        );
        std::io::read_to_string(server.connect(&head)).unwrap()
    };
    let closed = serve(folder.path(), "").ready();
    assert!(!ask(&closed, "OPTIONS", "https://app.example").contains("access-control"));

    let open = serve(folder.path(), "--allowed-origins https://App.example/").with_key("key").ready();
    let allowed = "access-control-allow-origin: https://app.example\r\n";
    assert_mentions(&ask(&open, "OPTIONS", "https://app.example"), &["200 OK", allowed, "allow-headers: x-api-key"]);
    assert_mentions(&ask(&open, "POST", "https://app.example"), &["401", allowed]);
    assert!(!ask(&open, "OPTIONS", "https://other.example").contains("allow-origin"));
    assert_mentions(&serve(folder.path(), "--allowed-origins app.example").refusal(), &["is not an origin"]);
}

#[test]
fn the_log_is_json_with_request_ids_and_never_holds_a_prompt() {
    let folder = TinyModel::reciting(&["xyzzy-out"], &[]).in_folder();
    let server = serve(folder.path(), "").env("RUST_LOG", "trace").ready();
    let request = json!({"prompt": "xyzzy:", "temperature": 0});
    let mut response = server.send_with(&[("x-request-id", "mine-1")], TEXT, request);
    assert_eq!(response.headers()["x-request-id"], "mine-1");
    assert_mentions(&response.body_mut().read_to_string().unwrap(), &["cmpl-mine-1", "xyzzy-out"]);
    let refused = [json!({"prompt": "a", "n": "xyzzy"}), json!({"prompt": "xyzzy", "guided_regex": "(xyzzy"})];
    let ids = refused.map(|request| server.send(TEXT, request).headers()["x-request-id"].to_str().unwrap().to_owned());
    assert_ne!(ids[0], ids[1]);

    let line = |id: &str, message: &str| {
        eventually("a line in the log", || {
            let log = server.log();
            let mut lines = log[..log.rfind('\n')?].lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            lines.find(|line| line["request_id"] == id && line["message"] == message)
        })
    };
    assert_eq!([&line("mine-1", "answered")["status"], &line(&ids[1], "answered")["status"]], [200, 400]);
    assert_eq!(line("mine-1", "generated")["completion_tokens"], 2);
    assert!(!server.log().contains("xyzzy"), "{}", server.log());
}
