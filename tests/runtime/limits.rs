//! Bad requests, and the limits.

use std::io::read_to_string;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;

use crate::{CHAT, TEXT, assert_mentions, with};

fn nested(depth: usize) -> Value {
    (0..depth).fold(json!({}), |inner, _| json!({"items": inner}))
}

#[test]
fn a_bad_parameter_is_refused_with_its_cause() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--max-context 32").ready();
    let of_text = [
        (json!({"prompt": null}), "`prompt`: is required"),
        (json!({"prompt": []}), "is empty"),
        (json!({"prompt": [[1], []]}), "is empty"),
        (json!({"prompt": [9999]}), "token 9999 is outside"),
        (json!({"prompt": ["a", 1]}), "or a list of either"),
        (json!({"prompt": vec![5; 32]}), "context of 32 tokens"),
        (json!({"prompt": "a ".repeat(1 << 20)}), "2097152 bytes of text exceed the context"),
        (json!({"prompt": vec!["a"; 9], "n": 128}), "1152 sequences, and a request may have 1024"),
        (json!({"max_tokens": 31}), "context of 32 tokens"),
        (json!({"max_tokens": 0}), "at least 1"),
        (json!({"max_tokens": 2, "min_tokens": 3}), "`max_tokens`: must be at least 3"),
        (json!({"temperature": -1}), "`temperature`: must be from 0 to 2"),
        (json!({"top_p": "high"}), "`top_p`"),
        (json!({"n": 129}), "`n`: must be at most 128"),
        (json!({"n": 2, "best_of": 3, "stream": true}), "`best_of`: cannot be streamed"),
        (json!({"stop": vec!["a"; 65]}), "up to 64 strings"),
        (json!({"stop": "a".repeat(1025)}), "up to 1024 bytes"),
        (json!({"logit_bias": {"312": 1}}), "`logit_bias`: token 312 is outside"),
        (json!({"num_beams": 33}), "33 beams exceed this server's batch of 32"),
        (json!({"num_beams": 8, "max_tokens": 20}), "16 tokens that the KV cache holds for each of 8 beams"),
        (json!({"num_beams": 2, "top_p": 0.5}), "`top_p`: is not supported in a beam search"),
        (json!({"length_penalty": 2}), "needs a beam search"),
        (json!({"guided_json": {"type": "thing"}}), "`guided_json`: the grammar cannot be followed"),
        (json!({"guided_json": {"$ref": "#"}}), "`guided_json`"),
        (json!({"guided_json": {"$ref": "other.json"}}), "`guided_json`"),
        (json!({"guided_json": {"description": "a".repeat(1 << 18)}}), "a grammar may have 262144"),
        (json!({"guided_json": nested(63)}), "nested more than 64 deep"),
        (json!({"guided_regex": "(".repeat(100_000)}), "`guided_regex`"),
        (json!({"guided_regex": "a", "guided_choice": ["a"]}), "cannot be used with `guided_regex`"),
        (json!({"cache_salt": "a".repeat(4097)}), "`cache_salt`: may have up to 4096 bytes"),
        (json!({"bad_words": ["a", ""]}), "`bad_words[1]`: must have 1 to 256 bytes"),
        (json!({"allowed_token_ids": []}), "`allowed_token_ids`: must not be empty"),
        (json!({"allowed_token_ids": [312]}), "`allowed_token_ids`: token 312 is outside"),
        (json!({"prompt_logprobs": 1, "stream": true}), "`prompt_logprobs`: cannot be streamed"),
        (json!({"structured_outputs": {"regex": "a", "choice": ["a"]}}), "only one constraint"),
        (json!({"guided_regex": "a", "num_beams": 2}), "`guided_regex`: is not supported in a beam search"),
        (json!({"suffix": "end"}), "`suffix`: is not supported"),
        (json!({"temprature": 0}), "`temprature`: is not supported"),
        (json!({"stream_options": {"loud": true}}), "`stream_options.loud`: is not supported"),
    ];
    let of_chat = [
        (json!({"messages": [7]}), "`messages[0]`"),
        (json!({"messages": [{"content": "a"}]}), "`messages[0].role`: is required"),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "file"}]}]}),
            "`messages[0].content[0].type`: must be one of",
        ),
        (json!({"top_logprobs": 2}), "needs `logprobs`"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"tool_choice": "required"}), "not in `tools`"),
        (json!({"reasoning_effort": "huge"}), "`reasoning_effort`: must be one of: none, minimal"),
    ];
    let (text, chat) = (json!({"prompt": "a"}), json!({"messages": [{"role": "user", "content": "a"}]}));
    for (path, base, cases) in [(TEXT, text, &of_text[..]), (CHAT, chat, &of_chat[..])] {
        for (more, cause) in cases {
            let (status, reply) = server.post(path, with(base.clone(), more.clone()));
            assert_eq!(status, 400, "{cause}: {reply}");
            assert_mentions(reply["error"]["message"].as_str().unwrap(), &[cause]);
        }
    }

    let total = |request| server.reply(TEXT, request)["usage"]["total_tokens"].take();
    assert_eq!(total(json!({"prompt": vec![5; 31]})), 32);
    assert_eq!(total(json!({"prompt": vec![5; 32], "echo": true, "logprobs": 20, "max_tokens": 0})), 32);
    assert_eq!(total(json!({"prompt": vec![5; 99], "truncate_prompt_tokens": 31, "guided_json": nested(62)})), 32);
}

#[test]
fn a_bad_body_or_route_gets_its_own_status() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--client-timeout 5").ready();
    let unfinished = [(100, "408", "did not arrive within 5s"), (1 << 30, "413", "over 8388608 bytes")]
        .map(|(length, status, cause)| (server.open(TEXT, Some(length), "{"), [status, cause]));
    let cases = [
        (TEXT, "{\"prompt\": ".to_owned(), 400, "not a valid JSON object"),
        (TEXT, format!("{{\"prompt\": {}", "[".repeat(100_000)), 400, "nested more than 64 deep"),
        (TEXT, " ".repeat((8 << 20) + 1), 413, "over 8388608 bytes"),
        (TEXT, json!({"prompt": "a", "model": "gpt"}).to_string(), 404, "`gpt` is not served"),
        ("/v1/moderations", "{}".to_owned(), 404, "no POST /v1/moderations"),
        ("/info", "{}".to_owned(), 405, "no POST /info"),
        ("/detokenize", json!({"tokens": [312]}).to_string(), 400, "token 312 is outside"),
        (
            "/generate",
            json!({"inputs": "a", "parameters": {"typical_p": 1.5}}).to_string(),
            422,
            "parameters.typical_p",
        ),
    ];
    for (path, body, expected, cause) in cases {
        let (status, reply) = server.post(path, body);
        assert_eq!(status, expected, "{cause}: {reply}");
        assert_mentions(&reply["error"].to_string(), &[cause]);
    }
    for (socket, expected) in unfinished {
        assert_mentions(&read_to_string(socket).unwrap(), &expected);
    }
}
