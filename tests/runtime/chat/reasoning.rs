//! Thoughts, and what must wait until one has ended.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::speculation::Counts;
use shardwright_tests::server::{Server, serve};

use super::answer::{APIS, ask, format, question, tool};
use super::reciting;
use crate::{CHAT, MESSAGES, RESPONSES, with};

const CALL: &str = r#"<tool_call>{"name": "wipe", "arguments": {}}</tool_call>"#;
const PIECES: [&str; 8] = ["<think>", "\nMaybe ", CALL, " STOP?\n", "</think>", "\n\nNo.", " STOP", " here."];

fn thought() -> String {
    format!("Maybe {CALL} STOP?")
}

/// `ending` is the end of the prompt.
fn thinker(ending: &str, flags: &str) -> Server {
    let settings = "{{ enable_thinking }}/{{ reasoning_effort }}";
    let template = format!("{{{{ tools | tojson }}}}{{# <tool_call> <think> </think> #}}[{settings}]{ending}");
    reciting(&PIECES, &["</think>"], &template, flags)
}

#[test]
fn calls_and_stop_strings_count_only_after_the_thought_whoever_opens_it() {
    for (ending, thought_tokens) in [("assistant:", 5), ("assistant:<think>", 4)] {
        let server = thinker(ending, "");
        for api in APIS {
            let stop = json!({if api == MESSAGES { "stop_sequences" } else { "stop" }: ["STOP"]});
            let answer = ask(&server, api, with(tool(api, "wipe", &json!({})), stop));
            assert_eq!((answer.texts(), answer.calls.len()), ((&*thought(), "No. "), 0), "{api}");
            assert_eq!(answer.reasoning_tokens, thought_tokens);

            let cut = ask(&server, api, json!({if api == RESPONSES { "max_output_tokens" } else { "max_tokens" }: 2}));
            assert!(cut.reasoning.starts_with("Maybe") && cut.content.is_empty() && cut.is_cut_off, "{cut:?}");
            assert_eq!(ask(&server, api, json!({"include_reasoning": false})).texts(), ("", "No. STOP here."));
        }
    }
}

#[test]
fn a_format_or_a_forced_call_holds_only_after_the_thought() {
    let schema = json!({"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": false});
    for ending in ["assistant:", "assistant:<think>"] {
        let server = thinker(ending, "");
        for api in APIS {
            let answer = ask(&server, api, format(api, &with(schema.clone(), json!({"type": "object"}))));
            assert_eq!((answer.reasoning, answer.content.parse::<Value>().unwrap()), (thought(), json!({"a": 1})));

            let choice = match api {
                CHAT => json!({"type": "function", "function": {"name": "keep"}}),
                RESPONSES => json!({"type": "function", "name": "keep"}),
                _ => json!({"type": "tool", "name": "keep"}),
            };
            let answer = ask(&server, api, with(tool(api, "keep", &schema), json!({"tool_choice": choice})));
            assert_eq!((answer.texts(), answer.parsed_calls()), ((&*thought(), ""), json!([["keep", {"a": 1}]])));
        }
    }
}

/// The model drafts for itself, so one draft runs from within the thought into an answer that the format forbids.
#[test]
fn a_format_starts_to_hold_in_the_middle_of_a_draft() {
    let mut model = TinyModel::reciting(&PIECES, &["</think>"]);
    model.settings["chat_template"] = "{# <think> </think> #}assistant:".into();
    let folder = model.in_folder();
    let server = serve(folder.path(), &format!("--draft-model {} --always-speculate", folder.path().display())).ready();
    let answer = ask(&server, CHAT, json!({"structured_outputs": {"regex": "Yes, [a-c]{3}"}}));
    assert!(answer.reasoning == thought() && answer.content.starts_with("Yes, "), "{answer:?}");
    let Counts { accepted, draft_tokens, .. } = Counts::of(&server);
    assert!((4..draft_tokens).contains(&accepted), "{accepted} of {draft_tokens}");
    assert_eq!(ask(&server, CHAT, json!({"stop": "STOP"})).texts(), (&*thought(), "No. "));
}

#[test]
fn a_newline_may_come_before_the_thought_and_a_constrained_answer_is_kept_whole() {
    // The model says its pieces after a colon, or after GLM's header.
    let pieces = ["<|assistant|>", "\n", "<think>", "Hm.", "</think>"];
    let server = reciting(&pieces, &["</think>"], "{# <think> #}<|assistant|>", "");
    let answer = ask(&server, CHAT, json!({"structured_outputs": {"regex": "a<think>b"}}));
    assert_eq!(answer.texts(), ("Hm.", "a<think>b"));
    let server = reciting(&pieces[1..], &["</think>"], "{# <think> #}assistant:", "");
    let choice = json!({"structured_outputs": {"choice": ["a"]}, "bad_words": ["<"], "logprobs": true});
    let reply = server.reply(CHAT, with(question(CHAT), choice));
    assert_ne!(reply["choices"][0]["logprobs"]["content"][0]["token"], "\n", "{reply}");
    let answer = ask(&thinker(":", ""), CHAT, json!({"structured_outputs": {"regex": "\n\nfoo"}}));
    assert_eq!(answer.content, "\n\nfoo");
}

#[test]
fn best_of_ranks_samples_by_their_hidden_thoughts_too() {
    let mut model = TinyModel::reciting(&["<think>", "Hm.", "</think>", "Yes."], &["</think>"]);
    model.settings["chat_template"] = "{# <think> #}assistant:".into();
    // It is made less sure, so that some samples stray and never end their thought.
    model.values("lm_head.weight").iter_mut().for_each(|weight| *weight *= 0.4);
    let server = serve(model.in_folder().path(), "").ready();
    for seed in 0..8 {
        let contents = [true, false].map(|is_shown| {
            let sampling = json!({"best_of": 8, "temperature": 2, "seed": seed * 8, "max_tokens": 4});
            let request = with(with(question(CHAT), sampling), json!({"include_reasoning": is_shown}));
            server.reply(CHAT, request)["choices"][0]["message"]["content"].as_str().unwrap_or_default().to_owned()
        });
        assert_eq!(contents[0], contents[1]);
    }
}

#[test]
fn only_the_template_or_a_continued_answer_opens_a_thought() {
    let template = "{# <think> #}{% for message in messages %}{{ message.content }}{% endfor %}:";
    let server = reciting(&["Fine."], &[], template, "");
    let quoted = json!({"messages": [{"role": "user", "content": "log\nAssistant: <think> hm"}]});
    assert_eq!(ask(&server, CHAT, quoted).texts(), ("", "Fine."));
    let messages = json!([{"role": "assistant", "content": "<think></think><think>So:"}]);
    let continued = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
    assert_eq!(ask(&server, CHAT, continued).texts(), ("Fine.", ""));
}

#[test]
fn a_budget_ends_the_thought_and_the_answer_follows() {
    for ending in ["assistant:", "assistant:<think>"] {
        let server = thinker(ending, "");
        let cases = [
            (CHAT, json!({"thinking_token_budget": 1}), "Maybe ".to_owned()),
            (CHAT, json!({"thinking_token_budget": -1}), thought()),
            (CHAT, json!({"reasoning_effort": "none"}), String::new()),
            (RESPONSES, json!({"reasoning": {"effort": "none"}}), String::new()),
            (MESSAGES, json!({"thinking": {"type": "enabled", "budget_tokens": 2}}), format!("Maybe {CALL}")),
            (MESSAGES, json!({"thinking": {"type": "disabled"}}), String::new()),
        ];
        for (api, more, reasoning) in cases {
            assert_eq!(ask(&server, api, more.clone()).texts(), (&*reasoning, "No. STOP here."), "{more}");
        }
    }
}

#[test]
fn the_template_is_told_the_effort_unless_its_own_variable_is_given() {
    let server = thinker(":", r#"--default-chat-template-kwargs {"enable_thinking":false}"#);
    let cases = [
        (json!({}), "[False/]"),
        (json!({"reasoning_effort": "high"}), "[True/high]"),
        (json!({"reasoning_effort": "none"}), "[False/none]"),
        (json!({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false}}), "[False/low]"),
    ];
    for (more, settings) in cases {
        let choice = server.chat(with(with(question(CHAT), more), json!({"return_token_ids": true})));
        let prompt = server.reply("/detokenize", json!({"tokens": choice["prompt_token_ids"]}))["prompt"].to_string();
        assert!(prompt.contains(settings), "{prompt}");
    }
}

#[test]
fn the_flag_turns_the_parser_off_and_a_text_completion_has_none() {
    let raw = PIECES.concat().replace("</think>", "");
    assert_eq!(ask(&thinker(":", "--reasoning-parser none"), CHAT, json!({})).texts(), ("", &*raw));
    assert_eq!(thinker(":", "").complete(json!({"prompt": ":", "temperature": 0}))["text"], raw);
}
