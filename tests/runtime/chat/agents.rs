//! An agent's loop: what it sends back makes the same prompt in each API, and extends the cached one.

use serde_json::{Value, json};
use shardwright_tests::agent::{self, ANSWER, REPORT, THOUGHT};
use shardwright_tests::server::{Server, serve};

use super::answer::{APIS, ask, events, format, question, tool};
use super::reciting;
use crate::{CHAT, MESSAGES, RESPONSES, with};

fn start() -> Server {
    serve(agent::model().in_folder().path(), "").ready()
}

fn forecast(api: &str) -> Value {
    let properties = json!({"city": {"const": "Oslo"}, "days": {"const": 2}});
    tool(
        api,
        "forecast",
        &json!({"properties": properties, "required": ["city", "days"], "additionalProperties": false}),
    )
}

/// The messages or items to add after a reply: the reply itself, and its call's result.
fn with_result(api: &str, reply: &Value) -> Vec<Value> {
    match api {
        CHAT => {
            let message = &reply["choices"][0]["message"];
            vec![
                message.clone(),
                json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "-5"}),
            ]
        }
        RESPONSES => {
            let result =
                json!({"type": "function_call_output", "call_id": reply["output"][1]["call_id"], "output": "-5"});
            [reply["output"].as_array().unwrap().clone(), vec![result]].concat()
        }
        _ => {
            let result = json!({"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": "-5"});
            vec![
                json!({"role": "assistant", "content": reply["content"]}),
                json!({"role": "user", "content": [result]}),
            ]
        }
    }
}

/// The prompt's tokens, those of them that were cached, and the output's.
fn counts(api: &str, reply: &Value) -> [u64; 3] {
    let count = |pointer: &str| reply["usage"].pointer(pointer).unwrap().as_u64().unwrap();
    match api {
        CHAT => ["/prompt_tokens", "/prompt_tokens_details/cached_tokens", "/completion_tokens"].map(count),
        RESPONSES => ["/input_tokens", "/input_tokens_details/cached_tokens", "/output_tokens"].map(count),
        _ => {
            let [new, cached, output] = ["/input_tokens", "/cache_read_input_tokens", "/output_tokens"].map(count);
            [new + cached, cached, output]
        }
    }
}

#[test]
fn the_second_turn_computes_only_its_new_tokens() {
    let server = start();
    let computed = || server.metric("prompt_tokens_total") - server.metric("prefix_cache_hit_tokens_total");
    // The paddings put the end of the first reply at each place in a block of the cache.
    for padding in 0..16 {
        let prompts = APIS.map(|api| {
            let list = if api == RESPONSES { "input" } else { "messages" };
            let mut request =
                with(with(question(api), forecast(api)), json!({"cache_salt": format!("{api}{padding}")}));
            request[list][0]["content"] = "?".repeat(padding + 1).into();
            let first = server.reply(api, request.clone());
            request[list].as_array_mut().unwrap().extend(with_result(api, &first));

            let before = computed();
            let ([prompt, _, output], [next_prompt, cached, _]) =
                (counts(api, &first), counts(api, &server.reply(api, request.clone())));
            // The reply's last token was never fed to the model, and only whole blocks are kept.
            assert_eq!(cached, (prompt + output - 1) / 16 * 16, "{api}");
            assert_eq!(computed() - before, (next_prompt - cached) as f64);
            assert_eq!(ask(&server, api, request).content, ANSWER);
            next_prompt
        });
        assert_eq!(prompts, [prompts[0]; 3]);
    }
}

#[test]
fn with_tools_and_a_format_the_reply_is_a_call_or_else_has_the_format() {
    let (server, schema) = (start(), json!({"type": "object", "required": ["sky"]}));
    for api in APIS {
        let mut request = with(with(question(api), forecast(api)), format(api, &schema));
        let list = if api == RESPONSES { "input" } else { "messages" };
        request[list][0]["content"] = "Answer in JSON.".into();
        let answer = ask(&server, api, request.clone());
        assert_eq!(
            (answer.texts(), answer.parsed_calls()),
            ((THOUGHT, ""), json!([["forecast", {"city": "Oslo", "days": 2}]]))
        );

        let added = with_result(api, &server.reply(api, request.clone()));
        request[list].as_array_mut().unwrap().extend(added);
        assert_eq!(ask(&server, api, request).content, REPORT);
    }
}

fn count_tokens(server: &Server, messages: Value) -> u64 {
    server.reply("/tokenize", json!({"messages": messages}))["count"].as_u64().unwrap()
}

#[test]
fn a_request_in_the_shape_of_claude_code_s_is_served_and_counted() {
    let server = start();
    let cached = json!({"type": "ephemeral"});
    let prompt = json!({
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=abcde;"},
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;\nBe brief.", "cache_control": cached},
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": cached}]}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "u"},
    });
    let expected =
        count_tokens(&server, json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]));
    assert_eq!(server.reply("/v1/messages/count_tokens?beta=true", prompt.clone()), json!({"input_tokens": expected}));
    let reply = server.reply("/v1/messages?beta=true", with(prompt, json!({"max_tokens": 64000, "temperature": 0})));
    assert_eq!((counts(MESSAGES, &reply)[0], reply["stop_reason"].as_str()), (expected, Some("end_turn")));
}

#[test]
fn a_request_in_the_shape_of_codex_s_is_served_with_its_namespaces() {
    let server = reciting(
        &[r#"<tool_call>{"name": "mcp__read", "arguments": {}}</tool_call>"#],
        &[],
        "{{ messages | length }}:",
        "",
    );
    let message =
        |role, text| json!({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]});
    let request = json!({
        "instructions": "Be brief.", "input": [message("developer", "Ask first."), message("user", "go")],
        "tools": [{"type": "namespace", "name": "mcp", "description": "", "tools": [{"type": "function", "name": "read", "strict": false}]}],
        "tool_choice": "auto", "parallel_tool_calls": false, "reasoning": {"effort": "medium", "summary": "auto"},
        "store": false, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "temperature": 0,
    });
    let response = events(&server, RESPONSES, request.clone()).pop().unwrap()["response"].take();
    assert_eq!([&response["output"][0]["namespace"], &response["output"][0]["name"]], ["mcp", "read"]);
    assert_eq!([&response["tools"], &response["instructions"]], [&request["tools"], &request["instructions"]]);
}

#[test]
fn a_message_says_why_it_stopped_and_continues_the_assistant_s_words() {
    let server = serve(agent::model().in_folder().path(), "--max-context 64").ready();
    let reply = |more| server.reply(MESSAGES, with(question(MESSAGES), more));
    let stopped = reply(json!({"stop_sequences": ["snow"]}));
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "snow"]);
    assert_eq!(reply(json!({"ignore_eos": true}))["stop_reason"], "model_context_window_exceeded");
    let begun = json!({"messages": [{"role": "user", "content": "go"}, {"role": "assistant", "content": "It will"}]});
    assert_eq!(reply(begun)["content"], json!([{"type": "text", "text": " snow."}]));
}

#[test]
fn a_custom_tool_takes_free_text_and_its_call_can_be_sent_back() {
    let call = r#"<tool_call>{"name": "patch", "arguments": {"input": "+a\n"}}</tool_call>"#;
    let server = reciting(&[call], &[], "{% for m in messages %}{{ m.content }}{% endfor %}:", "");
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    let tools = json!([{"type": "custom", "name": "patch", "format": grammar}, {"type": "web_search", "external_web_access": false}]);
    let mut request = with(question(RESPONSES), json!({"tools": tools}));
    let events = events(&server, RESPONSES, request.clone());
    let deltas = Vec::from_iter(events.iter().filter_map(|event| event["delta"].as_str()));
    let item = events.last().unwrap()["response"]["output"][0].clone();
    assert_eq!(
        (deltas, [&item["type"], &item["input"]].map(Value::as_str)),
        (vec!["+a\n"], [Some("custom_tool_call"), Some("+a\n")])
    );

    let result = json!({"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "done"});
    request["input"].as_array_mut().unwrap().extend([item, result]);
    assert_eq!(server.reply(RESPONSES, request)["status"], "completed");
}

#[test]
fn later_instructions_and_repeated_roles_are_fitted_to_a_strict_template() {
    let strict = "{% for m in messages %}{% if not loop.first and m.role in ['system', loop.previtem.role] %}\
                  {{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}:";
    let server = reciting(&["Yes"], &[], strict, "");
    let say = |(role, content)| json!({"role": role, "content": content});
    let given = json!(
        [("system", "a"), ("developer", "b"), ("user", "c"), ("user", "d"), ("assistant", "e"), ("system", "f")]
            .map(say)
    );
    let expected = count_tokens(
        &server,
        json!([("system", "a\n\nb"), ("user", "c\n\nd"), ("assistant", "e"), ("user", "f")].map(say)),
    );
    assert_eq!(counts(RESPONSES, &server.reply(RESPONSES, json!({"input": given, "temperature": 0})))[0], expected);
    // A message's blocks are joined by one newline.
    assert_eq!(server.reply("/v1/messages/count_tokens", json!({"messages": given}))["input_tokens"], expected - 1);
    assert_eq!(server.post(CHAT, json!({"messages": given})).0, 400);
}

#[test]
fn a_call_that_is_cut_off_is_not_made_to_look_whole() {
    let server = start();
    for api in APIS {
        let limit = json!({if api == RESPONSES { "max_output_tokens" } else { "max_tokens" }: 7});
        let answer = ask(&server, api, with(forecast(api), limit));
        let written = r#"{"city": "Oslo","#;
        let expected = if api == MESSAGES { json!({"INVALID_JSON": written}).to_string() } else { written.into() };
        assert_eq!((answer.is_cut_off, answer.calls[0].1.replace(", ", ",")), (true, expected.replace(", ", ",")));
    }
}

#[test]
fn a_hidden_thought_is_counted_but_not_among_the_tokens() {
    let more = json!({"include_reasoning": false, "logprobs": true, "return_token_ids": true});
    let reply = start().reply(CHAT, with(with(question(CHAT), forecast(CHAT)), more));
    assert!(!reply.to_string().contains("I need"), "{reply}");
    assert_eq!((counts(CHAT, &reply)[2], reply["choices"][0]["token_ids"].as_array().unwrap().len()), (10, 6));
    assert_eq!(reply["prompt_token_ids"].as_array().unwrap().len() as u64, counts(CHAT, &reply)[0]);
}

#[test]
fn tgi_s_client_finds_each_field_that_it_requires_in_each_chunk() {
    let request = with(
        with(question(CHAT), forecast(CHAT)),
        json!({"model": "tgi", "tool_choice": "forecast", "tool_prompt": null}),
    );
    let (server, mut calls) = (start(), 0);
    for chunk in server.stream(CHAT, request) {
        let delta = &chunk["choices"][0]["delta"];
        assert!(chunk["system_fingerprint"].is_string() && delta["role"].is_string(), "{chunk}");
        if let Some(call) = delta["tool_calls"].get(0) {
            assert!(
                [&call["id"], &call["type"], &call["function"]["name"]].iter().all(|field| field.is_string()),
                "{call}"
            );
            calls += 1;
        }
    }
    assert!(calls > 1);
}
