//! Responses and Messages refuse in their own words, and keep to the limits of the other routes.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;

use super::answer::{APIS, events, question};
use crate::{CHAT, MESSAGES, RESPONSES, assert_mentions, with};

#[test]
fn an_image_a_sound_or_a_video_is_refused_on_every_route() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--max-context 64").ready();
    let user = |part| json!([{"role": "user", "content": [{"type": "text", "text": "What is this?"}, part]}]);
    let url = "data:image/png;base64,AAAA";
    let assert_refused = |path: &str, request, field: &str| {
        let (status, reply) = server.post(path, request);
        assert_eq!(status, 400, "{path}: {reply}");
        assert_mentions(&reply.to_string(), &[field, "is not supported: this server reads only text"]);
    };

    for path in [CHAT, "/tokenize"] {
        for kind in ["image_url", "image_embeds", "input_audio", "audio_url", "video_url"] {
            let part = json!({"type": kind, kind: {"url": url}});
            assert_refused(path, json!({"messages": user(part)}), "messages[0].content[1].type");
        }
        assert_refused(path, json!({"messages": user(json!({"image_url": url}))}), "`image_url`");
        let beside = |images| json!({"messages": [{"role": "user", "content": "What is this?", "images": images}]});
        assert_refused(path, beside(json!(["AAAA"])), "messages[0].images");
        server.reply(path, beside(json!([])));
    }

    let image = json!({"type": "input_image", "image_url": url});
    assert_refused(RESPONSES, json!({"input": user(image.clone())}), "input[0].content[1].type");
    let result = json!({"type": "function_call_output", "call_id": "a", "output": [image]});
    assert_refused(RESPONSES, json!({"input": [result]}), "input[0].output[0].type");

    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [image]});
    for (part, field) in [(image, "messages[0].content[1].type"), (result, "messages[0].content[1].content[0].type")] {
        assert_refused(MESSAGES, json!({"messages": user(part.clone()), "max_tokens": 1}), field);
        assert_refused("/v1/messages/count_tokens", json!({"messages": user(part)}), field);
    }
}

#[test]
fn a_bad_request_gets_its_dialect_s_error_with_the_field() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "--max-context 64").ready();
    let user = |content| json!([{"role": "user", "content": [content]}]);
    let of_responses = [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id", "stores nothing"),
        (json!({"background": true}), "background", "stores nothing"),
        (json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "input[0]", "stores nothing"),
        (json!({"input": []}), "input", "must not be empty"),
        (json!({"input": user(json!({"type": "input_image"}))}), "input[0].content[0].type", "`input_image` is not"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type", "runs no tools"),
        (json!({"text": {"format": {"type": "json_schema", "schema": {"type": "thing"}}}}), "text.format", "grammar"),
        (json!({"tools": [{"type": "file_search"}]}), "tools[0].type", "`file_search` is not"),
        (json!({"top_logprobs": 2}), "top_logprobs", "/v1/chat/completions"),
        (json!({"input": "? ".repeat(99)}), "input", "maximum context length is 64 tokens"),
        (json!({"max_tokens": 5}), "max_tokens", "is not supported"),
    ];
    for (more, param, cause) in of_responses {
        let (status, reply) = server.post(RESPONSES, with(question(RESPONSES), more));
        assert_eq!((status, reply["error"]["param"].as_str()), (400, Some(param)), "{reply}");
        assert_mentions(reply["error"]["message"].as_str().unwrap(), &[cause]);
    }
    let call = json!({"type": "tool_use", "id": "a", "name": "f", "input": {}});
    let of_messages = [
        (json!({"max_tokens": null}), "`max_tokens`: is required"),
        (json!({"messages": user(json!({"type": "image"}))}), "`messages[0].content[0].type`"),
        (json!({"messages": user(call)}), "`messages[0].content[0].type`: is not allowed"),
        (json!({"messages": [{"role": "tool", "content": "a"}]}), "`messages[0].role`"),
        (json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "`tools[0].type`"),
        (json!({"tools": [{"name": "f"}]}), "`tools[0].input_schema`: is required"),
        (json!({"tool_choice": {"type": "any"}}), "`tool_choice`"),
        (json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}), "`context_management.edits[0]`"),
        (json!({"system": "? ".repeat(99)}), "prompt is too long"),
        (json!({"tool_choice": "auto"}), "`tool_choice`: must be an object with a `type`"),
        (json!({"mcp_servers": []}), "`mcp_servers`: is not supported"),
    ];
    let bad = of_messages
        .map(|(more, cause)| (with(question(MESSAGES), more).to_string(), 400, "invalid_request_error", cause));
    let others = [
        ("{".to_owned(), 400, "invalid_request_error", "not a valid JSON object"),
        (" ".repeat((8 << 20) + 1), 413, "request_too_large", "over 8388608 bytes"),
        (
            with(question(MESSAGES), json!({"model": "claude"})).to_string(),
            404,
            "not_found_error",
            "`claude` is not served",
        ),
    ];
    for (body, expected, kind, cause) in bad.into_iter().chain(others) {
        let (status, reply) = server.post(MESSAGES, body);
        assert_eq!(
            (status, &reply["type"], &reply["error"]["type"]),
            (expected, &json!("error"), &json!(kind)),
            "{reply}"
        );
        assert_mentions(reply["error"]["message"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(server.post("/v1/messages/batches", "{}").1["error"]["type"], "not_found_error");
    assert_eq!(server.metric(r#"http_responses_total{route="/v1/messages",status="413"}"#), 1.0);

    let long = json!({"input": "? ".repeat(99), "truncation": "auto", "max_output_tokens": 4});
    assert_eq!(server.reply(RESPONSES, long)["usage"]["input_tokens"], 60);
    let unbounded = json!({"input": "? ".repeat(99), "truncation": "auto", "ignore_eos": true});
    assert_eq!(server.reply(RESPONSES, unbounded)["usage"]["output_tokens"], 8);
}

#[test]
fn a_failure_within_a_stream_is_its_last_event() {
    let folder = TinyModel::default().in_folder();
    let server = serve(folder.path(), "").ready();
    let cornered = json!({"structured_outputs": {"regex": "ab"}, "bad_words": ["b"], "allowed_token_ids": [100]});
    let last = |api| events(&server, api, with(question(api), cornered.clone())).pop().unwrap();
    let (failed, error) = (last(RESPONSES), last(MESSAGES));
    assert_eq!(
        [&failed["type"], &failed["response"]["status"], &error["type"]],
        ["response.failed", "failed", "error"]
    );
    for message in [&failed["response"]["error"]["message"], &error["error"]["message"]] {
        assert_mentions(message.as_str().unwrap(), &["leave no token"]);
    }
}

#[test]
fn each_api_waits_in_the_one_queue_and_stops_when_its_client_leaves() {
    let folder = TinyModel::default().with("max_position_embeddings", 1 << 17).in_folder();
    let server = serve(folder.path(), "--max-context 131072 --max-batch-sequences 1 --max-queued-requests 0").ready();
    for (api, stream) in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let mut endless = with(question(api), json!({"ignore_eos": true, "stream": stream}));
        endless[if api == RESPONSES { "max_output_tokens" } else { "max_tokens" }] = 130_000.into();
        let socket = server.open(api, None, endless);
        server.await_metric("requests_running", 1.0);
        let (status, reply) = server.post(api, question(api));
        assert_eq!((status, reply["error"]["type"].as_str()), (429, Some("rate_limit_error")));
        drop(socket);
        server.await_metric("requests_running", 0.0);
        server.await_idle();
    }
    assert!(server.metric("generated_tokens_total") < 130_000.0);
}
