//! Examples of tool calls, well formed or not.

use clap::ValueEnum;
use serde_json::json;

use super::{parse, parser, parser_for};
use crate::parser::ToolFormat::{self, *};
use crate::parser::{CallMode, Delta, OutputParser, ReasoningFormat};

fn auto(format: ToolFormat) -> OutputParser {
    parser(ReasoningFormat::None, CallMode::Auto(format))
}

#[track_caller]
fn check(format: ToolFormat, text: &str, content: &str, calls: &[&str]) {
    let parsed = parse(&auto(format), text);
    assert_eq!(parsed.call_texts(), calls);
    assert_eq!(parsed.content, content);
}

#[test]
fn json_calls_are_found_in_all_their_spellings() {
    let add = r#"{"name": "add", "arguments": {"a": ["}\"", {}]}}"#;
    let (added, now) = (r#"add{"a": ["}\"", {}]}"#, "now{}");
    check(Hermes, &format!("Let me see.\n<tool_call>\n{add}\n</tool_call>\n"), "Let me see.", &[added]);
    check(Hermes, &format!("<tool_call>{add}</tool_call>\n<tool_call>{{\"name\": \"now\"}}"), "", &[added, now]);
    check(Hermes, &format!("<<tool_call>{add}</tool_call>\nDone."), "<Done.", &[added]);
    check(Hermes, &format!("<tool_call>[{add}, {add}]</tool_call>"), "", &[added, added]);
    check(Hermes, r#"<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>"#, "", &[r#"add{"a":1}"#]);
    check(Hermes, r#"<tool_call>{"name": "unlisted"}"#, "", &["unlisted{}"]);
    check(Hermes, add, "", &[added]);
    check(Llama3Json, &add.replace("arguments", "parameters"), "", &[added]);
    check(Llama3Json, &format!(r#"<|python_tag|>{add}; {{"type": "function", "name": "now"}}"#), "", &[added, now]);
    check(Llama3Json, r#" {"name": "add", "parameters": "{\"a\": 1}"}"#, "", &[r#"add{"a": 1}"#]);
    let with_id = r#"{"name": "now", "arguments": {}, "id": "x"}"#;
    check(Mistral, &format!("[TOOL_CALLS] [{add}, {with_id}]"), "", &[added, now]);
    check(Mistral, r#"Sure.[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now{}"#, "Sure.", &[r#"add{"a": 1}"#, now]);
    check(Mistral, &format!("[TOOL_CALLS][{add}] Done."), "Done.", &[added]);
    check(Mistral, &format!("[TOOL_CALLS][{add}] [1] is it."), "[1] is it.", &[added]);
}

#[test]
fn python_values_become_json() {
    let call = r#"<|python_start|>[add(a=None, b=(True, .5,), c='it\'s \x41\d', d="""x"y""",), now()]<|python_end|>"#;
    check(Pythonic, call, "", &[r#"add{"a":null, "b":[true, 0.5], "c":"it's A\\d", "d":"x\"y"}"#, "now{}"]);
}

#[test]
fn slips_are_repaired() {
    let call = "<tool_call>{\"name\": \"add\", \"arguments\": {\"s\": \"a\nb\\.\",}</tool_call>";
    check(Hermes, call, "", &[r#"add{"s": "a\nb\\."}"#]);
    check(Qwen3Coder, "Hm. <function=add><parameter=s>1</parameter></tool_call>", "Hm.", &[r#"add{"s": "1"}"#]);
    let unclosed = "<tool_call>\n<function=add>\n<parameter=s>\n1\n<parameter=a>\n2\n</function>\n</tool_call>";
    check(Qwen3Coder, unclosed, "", &[r#"add{"s": "1", "a": 2}"#]);
}

#[test]
fn what_only_looks_like_a_call_is_content() {
    for (format, text) in [
        (Hermes, r#"{"name": "Ada"}"#),
        (Llama3Json, r#"{"name": "add", "description": "a game"}"#),
        (Hermes, r#"{"name": "Ada", "arguments": {"a": 1}}"#),
        (Hermes, "Use <tool_call> tags. \n"),
        (Hermes, r#"<tool_call>{"name": "add", "arguments": [1]}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "add", "argum"#),
        (Glm45, "<tool_call>is a tag"),
        (Mistral, "[TOOL_CALLS]Hello there"),
        (Pythonic, "[add(1, 2)]"),
        (Pythonic, "[print(end='')]"),
        (FunctionaryV32, "Try:\n>>> d\n{'a': 1}"),
    ] {
        check(format, text, text, &[]);
    }
}

#[test]
fn a_call_that_is_broken_or_cut_off_stays_incomplete() {
    let start = r#"<tool_call>{"name": "add", "arguments": "#;
    check(Hermes, &format!(r#"{start}{{"s": "a "b" c"}}}}"#), "", &[r#"add{"s": "a "b" c"}"#]);
    check(Hermes, &format!(r#"{start}{{"a": [1, tr"#), "", &[r#"add{"a": [1, tr"#]);
    check(Hermes, &format!("{start}{{}}}}\n</tool_"), "", &["add{}"]);
    check(Qwen3Coder, "<function=add>\n<parameter=a>\n[1,\n", "", &[r#"add{"a": "[1,\n"#]);
    check(Qwen3Coder, "<function=add>\n<parameter=a>\n1\n</parameter>\n</fun", "", &[r#"add{"a": 1"#]);
}

#[test]
fn a_broken_call_keeps_the_rest_of_its_arguments_and_leaks_no_markup() {
    let now = r#"{"name": "now"}"#;
    for broken in [r#"{"a": A, oops}"#, r#"{"a": 1, [b]}"#, r#"{"s": "f { "x" } y"}"#] {
        let (call, calls) =
            (format!(r#"{{"name": "add", "arguments": {broken}}}"#), [&format!("add{broken}"), "now{}"]);
        check(Hermes, &format!("<tool_call>{call}\n</tool_call><tool_call>{now}</tool_call>Done"), "Done", &calls);
        check(Mistral, &format!("[TOOL_CALLS][{call}, {now}]"), "", &calls);
        check(Llama3Json, &format!("{call}; {now}"), "", &calls);
        check(FunctionaryV31, &format!("<function=add>{broken}</function><function=now>{{}}"), "", &calls);
    }
    check(Llama3Json, "{\"name\": \"add\", \"parameters\": {\"a\": A}}\n\nDone", "Done", &[r#"add{"a": A}"#]);
    check(Pythonic, "[add(a=1, b=x), now()]", "", &[r#"add{"a":1, "b":x)"#, "now{}"]);
    for tail in [", oops}", "}}"] {
        check(Hermes, &format!(r#"<tool_call>{{"name": "add", "arguments": {{}}{tail}</tool_call>"#), "", &["add{}"]);
    }
}

#[test]
fn beside_a_format_llama_s_bare_object_is_a_call_only_with_its_parameters() {
    let parser = parser(ReasoningFormat::None, CallMode::CallOrFormat(Llama3Json));
    let call = r#"{"name": "add", "parameters": {"a": 1}}"#;
    assert_eq!(parse(&parser, &format!("{call}; {call}")).call_texts(), [r#"add{"a": 1}"#; 2]);
    let others = [r#"{"name": "add"}"#, r#"{"name": "add", "parameters": null}"#];
    for answer in others.into_iter().chain([&*call.replace("add", "Ada"), &format!("[{call}]")]) {
        assert_eq!(parse(&parser, answer).content, answer);
    }
}

#[test]
fn arguments_are_streamed_before_the_call_ends() {
    let long = "word ".repeat(20);
    for (format, text, arguments) in [
        (Hermes, r#"<tool_call>{"name": "add", "arguments": {"a"#, r#"{"a"#),
        (Qwen3Coder, "<tool_call>\n<function=add>\n<parameter=s>\n1\n2", r#"{"s": "1\n2"#),
        (Glm45, &format!("<tool_call>add<arg_key>a</arg_key><arg_value>{long}"), &format!(r#"{{"a": "{long}"#)),
        (Gemma4, r#"<|tool_call>call:add{s:<|"|>a"b"#, r#"{"s":"a\"b"#),
        (Pythonic, "[add(s='ab", r#"{"s":"ab"#),
    ] {
        assert_eq!(
            auto(format).push(text, true, false),
            [Delta::Call("add".into()), Delta::Arguments(arguments.into())]
        );
    }
}

#[test]
fn xml_values_are_typed_by_the_schema() {
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, value) in [
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "string"}), " true\n", json!(" true\n")),
        (json!({"type": "string"}), "a</parameter>b", json!("a</parameter>b")),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "integer"}), "many", json!("many")),
        (json!({"type": "object"}), "{'a': [None]}", json!({"a": [null]})),
        (json!({"type": ["string", "integer"]}), "12", json!(12)),
        (json!({"type": ["string", "integer"]}), "012", json!("012")),
        (optional.clone(), "None", json!(null)),
        (optional, "12", json!("12")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/id"}), "12", json!("12")),
        (json!({"$ref": "#/$defs/ring"}), "12", json!(12)),
        (json!({}), "\"quoted\"", json!("\"quoted\"")),
    ] {
        let ring = json!({"anyOf": [{"$ref": "#/$defs/ring"}, {"$ref": "#/$defs/ring"}]});
        let parameters = json!({"properties": {"a": schema}, "$defs": {"id": {"type": "string"}, "ring": ring}});
        let parser = parser_for(&parameters, ReasoningFormat::None, CallMode::Auto(Qwen3Coder), &[]);
        let parsed = parse(&parser, &format!("<function=add>\n<parameter=a>\n{text}\n</parameter>\n</function>"));
        assert_eq!(parsed.json_calls(), [("add", json!({"a": value}))], "{schema}");
    }
}

#[test]
fn what_a_grammar_writes_parses_back() {
    let arguments = r#"{"s": "</think> <tool_call>", "a": [1e999]}"#;
    let expected = [format!("add{arguments}"), "now{}".to_owned()];
    for format in ToolFormat::value_variants() {
        let template = format.call_template();
        let call = |name, arguments| {
            [template.before_name, name, template.before_arguments, arguments, template.after_arguments].concat()
        };
        let calls = [template.start, &call("add", arguments), template.separator, &call("now", "{}"), template.end];
        let own = if *format == Harmony { ReasoningFormat::Harmony } else { ReasoningFormat::Think };
        let markers = own.markers().unwrap();
        for (reasoning, thought) in
            [(ReasoningFormat::None, String::new()), (own, [markers.start, markers.end].join("Hm."))]
        {
            let parser = parser(reasoning, CallMode::CallOrFormat(*format));
            let parsed = parse(&parser, &(thought + &calls.concat()));
            assert_eq!((parsed.call_texts(), &*parsed.content), (expected.to_vec(), ""), "{format:?}");

            let quoted = json!([calls.concat()]).to_string();
            for answer in [r#"{"name": "add", "arguments": {}}"#, r#"[{"name": "now"}] "#, &quoted] {
                assert_eq!(parse(&parser, answer).content, answer, "{format:?}");
            }
        }
    }
}

#[test]
fn forced_calls_follow_the_thought_and_the_answer_prefix() {
    for format in ReasoningFormat::value_variants() {
        let prefix =
            format.markers().map(|markers| [markers.start, "Hm.", markers.end, markers.answer_prefix].concat());
        let text = prefix.unwrap_or_default() + "{\"name\": \"add\", \"arguments\": {}}\n{\"name\": \"now\"}";
        let parsed = parse(&parser(*format, CallMode::Forced), &text);
        assert_eq!((parsed.call_texts().concat(), &*parsed.content), ("add{}now{}".into(), ""), "{format:?}");
    }
}

/// A quadratic cost would make this run for hours, and recursion would overflow the stack.
#[test]
fn long_and_deep_outputs_are_parsed() {
    let deep = "[".repeat(50_000) + &"]".repeat(50_000);
    let call = format!(r#"<tool_call>{{"name": "add", "arguments": {{"a": {deep}}}}}"#);
    check(Hermes, &call, "", &[&format!(r#"add{{"a": {deep}}}"#)]);
    let late_name = format!(r#"<tool_call>{{"arguments": {{"a": {deep}}}, "name": "add"}}"#);
    check(Hermes, &late_name, &late_name, &[]);
    for filler in [" ", "a"] {
        let text = format!("<tool_call>{}", filler.repeat(50_000));
        check(Glm45, &text, &text, &[]);
    }
}

#[test]
fn a_template_gives_away_its_format() {
    for (template, format) in [
        ("<tool_call>", Some(Hermes)),
        ("ipython parameters", Some(Llama3Json)),
        ("[TOOL_CALLS]", Some(Mistral)),
        ("<tool_call><function=", Some(Qwen3Coder)),
        ("<tool_call><arg_key>", Some(Glm45)),
        ("ipython parameters <function=", Some(FunctionaryV31)),
        ("<｜tool▁calls▁begin｜>```json", Some(DeepseekV3)),
        ("<｜tool▁calls▁begin｜>", Some(DeepseekV31)),
        ("tools", None),
    ] {
        assert_eq!(ToolFormat::of_template(template), format, "{template}");
    }
}

#[test]
fn the_names_are_those_of_vllm() {
    let names = ["llama3_json", "deepseek_v31", "phi4_mini_json", "kimi_k2", "minimax_m2", "glm47", "qwen3_coder"];
    let formats = [Llama3Json, DeepseekV31, Phi4MiniJson, KimiK2, MinimaxM2, Glm45, Qwen3Coder];
    assert_eq!(names.map(|name| ToolFormat::from_str(name, false)), formats.map(Ok));
}
