//! Grammars that are deep, wide, self-referring or slow. Each finishes or gets 400, and harms nobody else.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Map, Value, json};
use shardwright_tests::fuzz::seeded;
use shardwright_tests::server::{Server, eventually};

use crate::lifecycle::{request, start};
use crate::{CHAT, TEXT, assert_mentions, with};

fn guided(param: &str, grammar: impl Into<Value>) -> Value {
    with(request(4), json!({param: grammar.into()}))
}

fn refusal(server: &Server, path: &str, body: Value) -> String {
    let (status, reply) = server.post(path, body);
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().to_owned()
}

fn property(inner: Value) -> Value {
    json!({"type": "object", "properties": {"a": inner}})
}

/// Each definition wraps a reference to the next. The last refers to definition `last`, or to none.
fn chain(length: usize, last: Option<usize>, wrap: impl Fn(Value) -> Value) -> Value {
    let reference = |at: usize| json!({"$ref": format!("#/$defs/d{at}")});
    let mut definitions = Map::from_iter((0..length).map(|at| (format!("d{at}"), wrap(reference(at + 1)))));
    definitions.insert(format!("d{length}"), last.map_or(json!({}), |at| wrap(reference(at % (length + 1)))));
    with(reference(0), json!({"$defs": definitions}))
}

/// llguidance compares each pair of its patterns, which takes minutes.
fn slow_schema(salt: usize) -> Value {
    json!({"patternProperties": Map::from_iter((0..9000).map(|at| (format!("^{salt}k{at}x"), json!({}))))})
}

#[test]
fn each_limit_on_compiling_is_named_on_every_route() {
    let (server, _folder) = start("");
    let long = chain(2000, None, property);
    assert_eq!(server.post(TEXT, guided("guided_json", chain(100, None, property))).0, 200);
    let format = json!({"type": "json_schema", "json_schema": {"schema": long}});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": long}}]);
    for more in [json!({"response_format": format}), json!({"tools": tools, "tool_choice": "required"})] {
        let body = with(json!({"messages": [{"role": "user", "content": "a"}]}), more);
        assert_mentions(&refusal(&server, CHAT, body), &["depth limit of 256 references"]);
    }
    let of_tgi = json!({"inputs": "a", "parameters": {"grammar": {"type": "json", "value": long.to_string()}}});
    assert_mentions(&server.post("/generate", of_tgi).1.to_string(), &["depth limit of 256 references"]);

    let nested = |inner| (0..25).fold(inner, |inner, _| property(inner));
    let huge = json!({"prefixItems": vec![json!({}); 4000], "items": {"const": "a".repeat(100_000)}});
    let cases = [
        (chain(200, None, nested), "limit of depth, 8 MiB of stack"),
        (
            json!({"allOf": [{"type": "array", "items": {"const": "a".repeat(100_000)}}, huge]}),
            "limit of 64 MiB of memory",
        ),
        (slow_schema(0), "limit of 3s of CPU time"),
    ];
    for (schema, cause) in cases {
        assert_mentions(&refusal(&server, TEXT, guided("guided_json", schema)), &["`guided_json`", cause]);
    }
    server.assert_within_plan();
}

#[test]
fn slow_schemas_keep_no_other_request_waiting() {
    let (server, _folder) = start("");
    let slow = Vec::from_iter((0..12).map(|salt| server.open(TEXT, None, guided("guided_json", slow_schema(salt)))));
    eventually("the slow line", || (server.metric("request_memory_reserved_bytes") > 78e6).then_some(()));
    assert_eq!(server.complete(request(5))["finish_reason"], "length");
    assert_eq!(server.complete(guided("guided_choice", ["yes"]))["text"], "yes");
    assert!(server.log().matches("\"status\":400").count() < slow.len() / 2, "they waited for the slow ones");
}

#[test]
fn a_trial_ends_when_its_client_leaves() {
    let (server, _folder) = start("");
    let leaving = server.open(TEXT, None, guided("guided_json", slow_schema(0)));
    eventually("the second trial", || (server.metric("request_memory_reserved_bytes") > 78e6).then_some(()));
    drop(leaving);
    server.await_idle();
    eventually("the trial to end", || (server.children() == 0).then_some(()));
    assert!(server.cpu_time()[1] < 290, "it ran to its limit of 3 s");
}

#[test]
fn the_prompts_of_a_request_share_one_grammar() {
    let (server, _folder) = start("");
    let (choices, before) = (Vec::from_iter((0..1500).map(|at| format!("{at:04}"))), server.peak_memory());
    let reply = server.reply(TEXT, json!({"prompt": vec!["a"; 400], "guided_choice": choices}));
    for choice in reply["choices"].as_array().unwrap() {
        assert!(choices.contains(&choice["text"].as_str().unwrap().to_owned()) && choice["finish_reason"] == "stop");
    }
    assert!(server.peak_memory() < before + (48 << 20));
}

#[test]
fn constraints_that_cannot_be_met_while_generating_get_400() {
    let (server, _folder) = start("");
    let cornered = with(guided("guided_regex", "1{9}"), json!({"no_repeat_ngram_size": 1}));
    assert_mentions(&refusal(&server, TEXT, cornered), &["leave no token"]);
    let exploding = guided("guided_regex", "1(((a{1,99}){1,99}){1,99}){1,99}b");
    let only_a = json!({"max_tokens": 999, "logit_bias": {"260": 100}});
    assert_mentions(&refusal(&server, TEXT, with(exploding, only_a)), &["`guided_regex`", "cannot be followed"]);
}

/// One level of a schema around `inner`.
fn wrap(kind: usize, width: usize, inner: Value) -> Value {
    let names = || (0..width).map(|at| format!("p{at}"));
    match kind {
        0 => property(inner),
        1 => json!({"type": "array", "items": inner, "minItems": width, "maxItems": width * width * 1000}),
        2 => json!({"anyOf": [inner, {"type": "null"}]}),
        3 => json!({"allOf": [inner, property(inner.clone())]}),
        4 => json!({"oneOf": [property(inner), {"enum": Vec::from_iter(names())}]}),
        5 => json!({"properties": Map::from_iter(names().map(|name| (name, inner.clone()))), "minProperties": 1}),
        6 => json!({"prefixItems": [inner, {"$ref": "#"}]}),
        _ => inner,
    }
}

fn schemas() -> impl Strategy<Value = Value> {
    let size = || prop_oneof![1..5usize, 1..400usize];
    let levels = prop::collection::vec(0..8usize, 1..4);
    (size(), size(), any::<Option<usize>>(), levels).prop_map(|(length, width, last, levels)| {
        // It is deep or wide, as both would only be refused for its size.
        let width = (width / length).clamp(1, if levels.len() > 1 { 12 } else { 400 });
        chain(length, last, |inner| levels.iter().fold(inner, |inner, kind| wrap(*kind, width, inner)))
    })
}

fn regexes() -> impl Strategy<Value = String> {
    let atom = prop::sample::select(&[r"\w+", "a", ".", ".*[a-m]", r"\p{L}", "", r"[ab]?"][..]).prop_map(String::from);
    atom.prop_recursive(5, 12, 3, |inner| {
        prop_oneof![
            (inner.clone(), 0..3u32, 0..7u32)
                .prop_map(|(own, least, digits)| format!("({own}){{{least},{}}}", 2 + 10u32.pow(digits))),
            (inner.clone(), 1..400usize).prop_map(|(own, depth)| "(".repeat(depth) + &own + &")+".repeat(depth)),
            (prop::collection::vec(inner, 2..4), "[|]?").prop_map(|(parts, between)| parts.join(&between)),
        ]
    })
}

fn generated_grammars_finish_or_get_400(cases: u32) {
    let ((server, _folder), statuses) = (start(""), std::cell::RefCell::new(Vec::new()));
    let bodies = prop_oneof![
        schemas().prop_map(|schema| guided("guided_json", schema)),
        regexes().prop_map(|regex| guided("guided_regex", regex)),
    ];
    let outcome = TestRunner::new(ProptestConfig { cases, max_shrink_iters: 0, ..seeded() }).run(&bodies, |body| {
        let (status, reply) = server.post(TEXT, body);
        prop_assert!(status == 200 || (status == 400 && reply.to_string().contains("`guided_")), "{reply}");
        statuses.borrow_mut().push(status);
        Ok(())
    });
    outcome.unwrap();
    assert!([200, 400].iter().all(|status| statuses.borrow().contains(status)));
    server.await_idle();
    server.assert_within_plan();
}

#[test]
fn a_few_generated_grammars_finish_or_get_400() {
    generated_grammars_finish_or_get_400(24);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn many_generated_grammars_finish_or_get_400() {
    generated_grammars_finish_or_get_400(200);
}
