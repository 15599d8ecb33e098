//! Each family's calls, told from its template and spelled with its special tokens, through each chat API.

use serde_json::json;

use super::answer::{APIS, ask, format, tool};
use super::reciting;
use crate::{CHAT, with};

/// What gives a template away, and the output. In that, `¦` parts the tokens, and `§` starts a special one.
const FAMILIES: [(&str, &str); 14] = [
    ("<tool_call>", r#"<tool_call>¦{"name": "go", ¦"arguments": {"to": "7", ¦"far": 7}}¦</tool_call>"#),
    ("ipython parameters", r#"§<|python_tag|>¦{"name": "go", ¦"parameters": {"to": "7", "far": 7}}"#),
    ("ipython parameters", r#"{"name": "go", ¦"parameters": {"to": "7", "far": 7}}"#),
    ("[TOOL_CALLS] [ARGS]", r#"§[TOOL_CALLS]¦go¦§[ARGS]¦{"to": "7", ¦"far": 7}"#),
    (
        "<tool_call> <function= <parameter=",
        "<tool_call>¦\n<function=go>\n¦<parameter=to>\n7\n¦</parameter>\n<parameter=far>\n7¦\n</parameter>\n</function>\n¦</tool_call>",
    ),
    (
        "<tool_call> <arg_key> <arg_value>",
        "<tool_call>¦go\n<arg_key>to</arg_key>\n¦<arg_value>7</arg_value>\n¦<arg_key>far</arg_key><arg_value>7¦</arg_value>¦</tool_call>",
    ),
    (
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>",
        r#"§<｜tool▁calls▁begin｜>¦§<｜tool▁call▁begin｜>¦go¦§<｜tool▁sep｜>¦{"to": "7", "far": 7}¦§<｜tool▁call▁end｜>¦§<｜tool▁calls▁end｜>"#,
    ),
    (
        "<|tool_calls_section_begin|> <|tool_call_argument_begin|>",
        r#"§<|tool_calls_section_begin|>¦§<|tool_call_begin|>¦functions.go:0¦§<|tool_call_argument_begin|>¦{"to": "7", "far": 7}¦§<|tool_call_end|>¦§<|tool_calls_section_end|>"#,
    ),
    (
        "<minimax:tool_call>",
        "§<minimax:tool_call>¦\n<invoke name=\"go\">\n¦<parameter name=\"to\">7</parameter>\n¦<parameter name=\"far\">7</parameter>\n</invoke>\n¦§</minimax:tool_call>",
    ),
    ("<|tool_call>call:", "§<|tool_call>¦call:go{to:¦<|\"|>7<|\"|>¦,far:7}¦§<tool_call|>"),
    ("<start_function_call>", "§<start_function_call>¦call:go{to:<escape>7<escape>¦,far:7}¦§<end_function_call>"),
    ("<|python_start|>", "[go(¦to='7', ¦far=7)]"),
    ("<|tool_call_start|>", "§<|tool_call_start|>¦[go(to=\"7\", far=7)]¦§<|tool_call_end|>"),
    (
        "<|channel|> <|message|>",
        r#"§<|channel|>¦commentary to=functions.go ¦§<|constrain|>¦json¦§<|message|>¦{"to": "7", "far": 7}"#,
    ),
];

fn server(signs: &str, output: &str) -> shardwright_tests::server::Server {
    let pieces = Vec::from_iter(output.split('¦').map(|piece| piece.trim_start_matches('§')));
    let special = Vec::from_iter(output.split('¦').filter_map(|piece| piece.strip_prefix('§')));
    reciting(&pieces, &special, &format!("{{{{ tools | tojson }}}}{{# {signs} #}}assistant:"), "")
}

#[test]
fn each_family_s_call_has_values_of_the_schema_s_types() {
    let schema = json!({"type": "object", "properties": {"to": {"type": "string"}, "far": {"type": "integer"}}});
    for (signs, output) in FAMILIES {
        let server = server(signs, output);
        for api in APIS {
            let answer = ask(&server, api, tool(api, "go", &schema));
            assert_eq!(
                (answer.texts(), answer.parsed_calls()),
                (("", ""), json!([["go", {"to": "7", "far": 7}]])),
                "{signs}"
            );
        }
    }
}

#[test]
fn in_each_family_a_call_can_take_the_place_of_a_format() {
    let schema = json!({"properties": {"to": {"const": "7"}}, "required": ["to"], "additionalProperties": false});
    // Harmony always thinks before a format, and this model can say `<|channel|>` only once.
    for (signs, output) in &FAMILIES[..13] {
        let more = with(tool(CHAT, "go", &schema), format(CHAT, &json!({"const": "no"})));
        let answer = ask(&server(signs, output), CHAT, with(more, json!({"parallel_tool_calls": false})));
        assert_eq!((answer.texts(), answer.parsed_calls()), (("", ""), json!([["go", {"to": "7"}]])), "{signs}");
    }
}

#[test]
fn harmony_s_channels_become_the_thought_and_the_answer() {
    // The model's second `<|channel|>` is spelled out, since it has one successor for each token.
    let output =
        "§<|channel|>¦analysis¦§<|message|>¦Hm.¦§<|end|>¦§<|start|>¦assistant¦<|chan¦nel|>final<|mes¦sage|>¦Done.";
    let server = server("<|channel|> <|message|>", output);
    assert_eq!(ask(&server, CHAT, json!({"stop": "final"})).texts(), ("Hm.", "Done."));
    assert_eq!(ask(&server, CHAT, format(CHAT, &json!({"const": 1}))).texts(), ("Hm.", "1"));
}
