//! Examples of thoughts, of the markers around answers, and of how both meet stop strings and special tokens.

use serde_json::json;
use tokenizers::AddedToken;

use super::{parse, parser, parser_for};
use crate::detokenizer::Detokenizer;
use crate::fuzz::tokenizers;
use crate::parser::ReasoningFormat::{self, Apriel, CohereCommand3, FunctionaryV32, Gemma4, Granite, Harmony, Think};
use crate::parser::{CallMode, Delta, ToolFormat};
use crate::vocabulary::Vocabulary;

const ANALYSIS: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

#[test]
fn thoughts_are_split_from_answers() {
    for (format, text, reasoning, content) in [
        (Think, " \n<think>\na\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        (Think, "<think>\n\n</think>\n\nc", "", "c"),
        (Think, "<think>a\n</thi", "a\n</thi", ""),
        (Think, "\n So.\n<think>a</think>b", "a", "\n So.\nb"),
        (Think, "Use <think>a</think>", "", "Use <think>a</think>"),
        (Think, "```\n<think>a</think>\n```\n<think>b", "b", "```\n<think>a</think>\n```\n"),
        (Gemma4, "Use `<|channel>`.", "", "Use `<|channel>`."),
        (Harmony, "<|channel|>final to=user<|message|>a", "", "a"),
        (Granite, "So. Here is my thought process: a", "", "So. Here is my thought process: a"),
        (Apriel, "So. Here are my reasoning steps: a", "", "So. Here are my reasoning steps: a"),
        (Harmony, "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "", "a\nb"),
        (Think, "<think>a</think><think>b", "ab", ""),
        (Think, "<thin", "", "<thin"),
        (ReasoningFormat::None, "<think>a</think>", "", "<think>a</think>"),
        (ReasoningFormat::Mistral, "[THINK]a[/THINK]c", "a", "c"),
        (Gemma4, "<|channel>thought\na\n<channel|>c", "a", "c"),
        (Granite, "<think>a</think><response>c</response>d</response>\n", "a", "c</response>d"),
        (Apriel, "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nc\n[END FINAL RESPONSE]", "a", "c"),
        (CohereCommand3, "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>c<|END_RESPONSE|>", "a", "c"),
        (CohereCommand3, "c<|END_RESPONSE|>", "", "c"),
        (FunctionaryV32, "all\nall\nc", "", "all\nc"),
        (Harmony, &format!("{ANALYSIS}<|channel|>final<|message|>c"), "Hm.", "c"),
        (Harmony, "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
    ] {
        let parsed = parse(&parser(format, CallMode::None), text);
        assert_eq!((&*parsed.reasoning, &*parsed.content), (reasoning, content), "{text:?}");
    }
}

#[test]
fn a_thought_that_the_prompt_opened_keeps_its_calls_and_stop_strings() {
    let mut parser = parser_for(&json!({}), Think, CallMode::Auto(ToolFormat::Hermes), &["END"]);
    parser.start_in_thought();
    let thought = r#"END <tool_call>{"name": "now"}</tool_call>"#;
    for repeated in ["", "\n<think>\n"] {
        let parsed = parse(&parser, &format!("{repeated}{thought}</think>The END is near"));
        assert_eq!((&*parsed.reasoning, &*parsed.content, parsed.calls.len()), (thought, "The ", 0));
    }
}

#[test]
fn a_call_in_a_later_thought_is_not_a_call() {
    let call = r#"<tool_call>{"name": "now"}</tool_call>"#;
    for (format, text, reasoning, content, calls) in [
        (Think, "<think>aa</think>\n\n<think>maybe CALL no</think>Done", "aamaybe CALL no", "Done", 0),
        (Think, "Ok.\n<think>maybe CALL no</think>Done", "maybe CALL no", "Ok.\nDone", 0),
        (Think, "CALL<think>CALL</think>CALL", "CALL", "", 2),
        (Think, r#"<tool_call>{"name": "add", "arguments": {"a": A}}<think>CALL</think>"#, "CALL", "", 1),
        (Think, "I will strip <think> tags.CALL", "", "I will strip <think> tags.", 1),
        (Gemma4, "See.<|channel>thought\nCALL<channel|> Done", "CALL", "See. Done", 0),
    ] {
        let parsed = parse(&parser(format, CallMode::Auto(ToolFormat::Hermes)), &text.replace("CALL", call));
        assert_eq!(
            (parsed.reasoning, &*parsed.content, parsed.calls.len()),
            (reasoning.replace("CALL", call), content, calls)
        );
    }
}

#[test]
fn a_marker_is_text_in_arguments_and_in_a_constrained_answer() {
    for (format, call) in [
        (ToolFormat::Hermes, r#"<tool_call>{"name": "add", "arguments": {"s": "$"}}</tool_call>"#),
        (ToolFormat::Hermes, r#"<tool_call>{"arguments": {"s": "$"}, "name": "add"}</tool_call>"#),
        (ToolFormat::Qwen3Coder, "<function=add><parameter=s>$</parameter></function>"),
        (ToolFormat::Gemma4, r#"<|tool_call>call:add{s:<|"|>$<|"|>}<tool_call|>"#),
        (ToolFormat::Pythonic, "[add(s='$')]"),
    ] {
        let parsed = parse(&parser(Think, CallMode::Auto(format)), &call.replace('$', "<think>a<think>"));
        assert_eq!(parsed.json_calls(), [("add", json!({"s": "<think>a<think>"}))], "{call}");
    }
    let mut parser = parser(Think, CallMode::None);
    parser.constrain();
    let answer = "\n\n<think>b<think>";
    assert_eq!(parse(&parser, &format!("<think>a</think>{answer}")).content, answer);
}

#[test]
fn harmony_s_call_ends_with_its_message_or_the_output() {
    let parser = parser(Harmony, CallMode::Auto(ToolFormat::Harmony));
    let (header, end) = ("<|channel|>commentary to=functions.add<|message|>", "<|end|><|start|>assistant");
    for arguments in ["", r#"{"s": x}"#, r#"{"s": "x"#, "{}"] {
        for (after, content) in [(String::new(), ""), (format!("{end}<|channel|>final<|message|>Done"), "Done")] {
            let parsed = parse(&parser, &format!("{header}{arguments}{after}"));
            assert_eq!((parsed.call_texts().concat(), &*parsed.content), (format!("add{arguments}"), content));
        }
    }
}

#[test]
fn harmony_s_other_recipients_are_calls() {
    let parser = parser(Harmony, CallMode::Auto(ToolFormat::Harmony));
    for (message, call) in [
        (r#"<|channel|>analysis to=browser.search code<|message|>{"q":1}"#, r#"browser.search{"q":1}"#),
        (r#" to=browser.search<|channel|>analysis<|message|>{"q":1}"#, r#"browser.search{"q":1}"#),
        ("<|channel|>analysis to=python code<|message|>f(a[0], 1)<|call|>", "pythonf(a[0], 1)"),
    ] {
        let parsed = parse(&parser, &format!("{ANALYSIS}{message}"));
        assert_eq!((parsed.call_texts().concat(), &*parsed.content), (call.into(), ""));
    }
}

#[test]
fn harmony_has_the_recipient_before_or_after_the_channel() {
    let parser = parser_for(&json!({}), Harmony, CallMode::Auto(ToolFormat::Harmony), &["comment", "assistant", "<|"]);
    for header in [
        " to=functions.add<|channel|>commentary json",
        "<|channel|>commentary to=functions.add <|constrain|>json",
        "<|channel|>analysis to=functions.add",
    ] {
        let preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant";
        let parsed = parse(&parser, &format!(r#"{ANALYSIS}{preamble}{header}<|message|>{{"a": 1}}"#));
        assert_eq!((&*parsed.reasoning, &*parsed.content), ("Hm.", "One moment."));
        assert_eq!(parsed.call_texts(), [r#"add{"a": 1}"#]);
    }
}

#[test]
fn plain_text_passes_at_once_until_a_stop_string_may_end_it() {
    let mut parser = parser_for(&json!({}), ReasoningFormat::None, CallMode::None, &["never", "END"]);
    for (text, may_stop) in [("\n", true), ("<", true), ("{ ", true), ("END", false)] {
        assert_eq!(parser.push(text, may_stop, false), [Delta::Content(text.into())]);
    }
    assert_eq!((parser.push("E", true, false), parser.stop_string()), (vec![], None));
    assert_eq!((parser.push("ND.", true, false), parser.stop_string()), (vec![], Some("END")));
    assert_eq!(parser.push("more", true, true), []);
}

#[test]
fn a_stop_string_releases_what_was_held() {
    let mut parser = parser_for(&json!({}), Think, CallMode::Auto(ToolFormat::Hermes), &["END"]);
    assert_eq!(parser.push("a <toolEND", true, false), [Delta::Content("a <tool".into())]);
}

#[test]
fn the_tokens_of_a_thought_and_its_markers_are_reasoning() {
    for (format, thought, answer) in [
        (Think, "<think>·\n·a··</think>", "\n\n·b"),
        (Think, "", "<·b>"),
        (Harmony, "<|channel|>·analysis·<|message|>·a·<|end|>·<|start|>·assistant", "<|channel|>·final·<|message|>·b"),
    ] {
        let mut parser = parser(format, CallMode::None);
        for (tokens, is_reasoning) in [(thought, true), (answer, false)] {
            for token in tokens.split_terminator('·') {
                parser.push(token, true, false);
                assert_eq!(parser.is_reasoning(), is_reasoning, "{token:?}");
            }
        }
    }
}

#[test]
fn only_the_assistant_s_last_turn_can_leave_a_thought_open() {
    // The prompt has `$` for the last message.
    for (format, prompt, message, is_continued, is_open) in [
        (Think, "$<|im_start|>assistant\n<think>\n", "a", false, true),
        (Think, "$<|im_start|>assistant\n<think>\n", "think", false, true),
        (Think, "$<|im_start|>assistant\n<think>\nSo far", "</think>", false, true),
        (Think, "$<|im_start|>assistant\n<think>\n\n</think>\n\n", "Hi", false, false),
        (Think, "$<|im_start|>assistant\n", "<think>", false, false),
        (Think, "<｜Assistant｜>$<｜tool▁output▁end｜>", "log:\nAssistant: <think> hm", false, false),
        (Think, r#""log:\nAssistant: <think> hm"<end>"#, "log:\nAssistant: <think> hm", false, false),
        (Think, "[user]$[bot]<think>", "a.", false, true),
        (Think, "assistant\n<think>\n\n</think>\n\n$", "<think>\nLet me see", true, true),
        (Think, "assistant\n<think>\n$", "So far", true, true),
        (Think, "assistant\n$", "The tag <think> is", true, false),
        (Think, "assistant\n<think>\n$", "a</think>b", true, false),
        (Think, "Assistant: <think>a<end>$", "So", true, false),
        (ReasoningFormat::None, "$", "<think>", true, false),
        (Granite, "$", "Here is my thought process: a", true, true),
        (Granite, "$", "So. Here is my thought process: a", true, false),
        (Gemma4, "$<|turn>model\n<|channel>thought\n<channel|>", "Hi", false, false),
        (Harmony, "<|start|>assistant<|channel|>analysis<|message|>$", "So", true, true),
        (Harmony, "<|start|>assistant$", ANALYSIS, true, false),
    ] {
        let prompt = prompt.replace('$', message);
        assert_eq!(format.is_open_in(&prompt, message, is_continued), is_open, "{prompt:?}");
    }
}

#[test]
fn a_template_gives_away_its_format() {
    let templates = ["</think>", "<|channel|><|message|>", "<think></think><response></response>", "think"];
    assert_eq!(templates.map(ReasoningFormat::of_template), [Think, Harmony, Granite, ReasoningFormat::None]);
}

#[test]
fn special_tokens_reach_the_parser_but_not_the_content() {
    let [mut tokenizer, _] = tokenizers();
    let special = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"].map(|token| AddedToken::from(token, true));
    tokenizer.add_special_tokens(special).unwrap();
    let text = "[THINK]a[ARGS][/THINK]b[/THINK]<s>[TOOL_CALLS]? [CALL_ID][TOOL_CALLS]now[ARGS]{}";
    let tokens = tokenizer.encode(text, false).unwrap();
    let vocabulary = std::sync::Arc::new(Vocabulary::new(tokenizer, 300));

    let mut parser = parser(ReasoningFormat::Mistral, CallMode::Auto(ToolFormat::Mistral));
    parser.skip_special_tokens(&vocabulary);
    let mut detokenizer = Detokenizer::new(vocabulary, &[], parser.special_tokens());
    let kept: String = tokens.get_ids().iter().map(|token| detokenizer.push(*token).unwrap()).collect();
    let parsed = parse(&parser, &kept);
    assert_eq!((&*parsed.reasoning, &*parsed.content), ("a", "b? [CALL_ID]"));
    assert_eq!(parsed.call_texts(), ["now{}"]);
}
