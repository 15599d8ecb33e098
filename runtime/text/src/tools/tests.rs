//! Tests of the tool-call parser, for each format.

use proptest::prelude::*;

use super::ToolFormat::{self, Hermes, Llama3Json, Mistral};
use super::{Delta, ToolCallParser};

/// The content, and each call as its name followed by its arguments.
fn parse<'a>(format: ToolFormat, pieces: impl Iterator<Item = &'a str>) -> (String, Vec<String>) {
    let mut parser = ToolCallParser::new(format, vec!["add".into(), "now".into()]);
    let mut deltas: Vec<Delta> = pieces.flat_map(|piece| parser.push(piece, false)).collect();
    deltas.extend(parser.push("", true));
    let (mut content, mut calls) = (String::new(), Vec::new());
    for delta in deltas {
        match delta {
            Delta::Content(text) => content += &text,
            Delta::Call(name) => calls.push(name),
            Delta::Arguments(text) => *calls.last_mut().unwrap() += &text,
        }
    }
    (content, calls)
}

#[test]
fn each_format_gives_its_calls_whole_or_a_character_at_a_time() {
    let add = r#"{"name": "add", "arguments": {"a": ["}\"", {}]}}"#;
    let (added, now) = (r#"add{"a": ["}\"", {}]}"#, "now{}");
    let cases: [(_, String, &str, &[&str]); 13] = [
        (Hermes, format!("Let me see.\n<tool_call>\n{add}\n</tool_call>\n"), "Let me see.", &[added]),
        (Hermes, format!("<tool_call>{add}</tool_call>\n<tool_call>{{\"name\": \"now\"}}"), "", &[added, now]),
        (Hermes, format!("<<tool_call>{add}</tool_call>\nDone."), "<Done.", &[added]),
        (Hermes, r#"<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>"#.into(), "", &[r#"add{"a":1}"#]),
        (Hermes, r#"<tool_call>{"name": "unlisted"}"#.into(), "", &["unlisted{}"]),
        (Hermes, add.into(), "", &[added]),
        (Hermes, r#"{"name": "Ada"}"#.into(), r#"{"name": "Ada"}"#, &[]),
        (Llama3Json, add.replace("arguments", "parameters"), "", &[added]),
        (Llama3Json, format!(r#"<|python_tag|>{add}; {{"type": "function", "name": "now"}}"#), "", &[added, now]),
        (Llama3Json, r#" {"name": "add", "parameters": "{\"a\": 1}"}"#.into(), "", &[r#"add{"a": 1}"#]),
        (
            Mistral,
            format!(r#"[TOOL_CALLS] [{add}, {{"name": "now", "arguments": {{}}, "id": "x"}}]"#),
            "",
            &[added, now],
        ),
        (Mistral, r#"Sure.[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]now{}"#.into(), "Sure.", &[r#"add{"a": 1}"#, now]),
        (Mistral, format!("[TOOL_CALLS][{add}] Done."), "Done.", &[added]),
    ];
    for (format, text, content, calls) in cases {
        let whole = parse(format, [text.as_str()].into_iter());
        assert_eq!(
            (whole.0.as_str(), &whole.1[..]),
            (content, &Vec::from_iter(calls.iter().map(|call| call.to_string()))[..])
        );
        assert_eq!(parse(format, text.split_inclusive(|_| true)), whole);
    }
}

#[test]
fn arguments_are_streamed_before_the_call_ends() {
    let mut parser = ToolCallParser::new(Hermes, Vec::new());
    let deltas = parser.push(r#"<tool_call>{"name": "add", "arguments": {"a"#, false);
    assert_eq!(deltas, [Delta::Call("add".into()), Delta::Arguments(r#"{"a"#.into())]);
}

#[test]
fn a_template_gives_away_its_format() {
    let templates = ["<tool_call>", "ipython parameters", "[TOOL_CALLS]", "<tool_call><function=", "tools"];
    assert_eq!(templates.map(ToolFormat::of_template), [Some(Hermes), Some(Llama3Json), Some(Mistral), None, None]);
}

const FRAGMENTS: [&str; 18] = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "\\",
    " ",
    "é",
    ",",
    "add",
    r#"{"name": "add", "arguments": "#,
    r#"{"name": "Ada", "age": {}}"#,
];

proptest! {
    #![proptest_config(shardwright_tests::fuzz::seeded())]

    #[test]
    fn nothing_is_lost_without_a_call_and_the_cuts_do_not_matter(
        pieces in prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 0..14),
    ) {
        let text = pieces.concat();
        for format in [Hermes, Llama3Json, Mistral] {
            let (content, calls) = parse(format, pieces.iter().copied());
            prop_assert!(!calls.is_empty() || content == text, "{content:?}");
            prop_assert_eq!(parse(format, text.split_inclusive(|_| true)), (content, calls));
        }
    }
}
