use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use shardwright_engine::MemoryBudget;
use shardwright_loader::ModelFiles;
use tempfile::TempDir;

use super::{Chat, Conversation};
use crate::fuzz::memory;
use crate::parser::{CallMode, Delta, Function, OutputParser, ParserConfig, ReasoningFormat, ToolFormat};
use crate::stop::StopFilter;

/// Like Gemma's: no tools, and roles must alternate.
const ALTERNATING: &str = "{% for m in messages %}\
    {{ raise_exception('no system role') if m.role == 'system' }}\
    {{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}\
    [{{ m.role }}]{{ m.content | trim }}.{% endfor %}{{ '[assistant]' if add_generation_prompt }}";

/// Like those of DeepSeek's distilled models: calls but no tools, and another turn for any content that is not null.
const CALLS_ONLY: &str = "{% for m in messages %}{% if m.tool_calls %}[assistant]{% for call in m.tool_calls %}\
    [TOOL_CALLS]{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}[end]{% endif %}\
    {% if m.content is not none %}[{{ m.role }}]{{ m.content }}[end]{% endif %}{% endfor %}";

async fn load(files: &[(&str, &str)], own_template: Option<&str>) -> Result<Option<Chat>> {
    load_for(None, files, own_template).await
}

async fn load_for(
    parsed: Option<ToolFormat>,
    files: &[(&str, &str)],
    own_template: Option<&str>,
) -> Result<Option<Chat>> {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    let files = ModelFiles::open(folder.path().to_str().unwrap(), &Default::default(), Box::new(|_, _, _| ())).await?;
    Chat::load(&files, own_template, parsed).await
}

async fn chat(template: &str) -> Chat {
    load(&[], Some(template)).await.unwrap().unwrap()
}

fn conversation(messages: &[Value], tools: &[Value]) -> Conversation {
    let (messages, tools, variables) = (messages.to_vec(), tools.to_vec(), Map::new());
    Conversation { messages, tools, add_generation_prompt: true, continue_final_message: false, variables }
}

fn render(chat: &Chat, messages: &[Value], tools: &[Value]) -> String {
    chat.render(conversation(messages, tools), &memory()).unwrap_or_else(|error| error.to_string())
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn add() -> [Value; 1] {
    [json!({"type": "function", "function": {"name": "add"}})]
}

/// Calls `add` with each of `numbers`.
fn calls(content: &str, numbers: &[u32]) -> Value {
    let call = |n| json!({"id": format!("call_abcdefgh_{n}"), "function": {"name": "add", "arguments": {"a": n}}});
    json!({"role": "assistant", "content": content, "tool_calls": Vec::from_iter(numbers.iter().map(call))})
}

fn result(n: u32) -> Value {
    json!({"role": "tool", "tool_call_id": format!("call_abcdefgh_{n}"), "content": format!("r{n}")})
}

/// `tests/reference/chat_templates.py --write` makes the renderings.
#[tokio::test]
async fn prompts_equal_those_of_transformers() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/templates");
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let fixture: Value = serde_json::from_str(&read("renderings.json")).unwrap();
    let entries = |part: &str| fixture[part].as_object().unwrap().iter();
    let config = fixture["tokenizer_config"].to_string();
    let mut templates =
        Vec::from_iter(entries("snippets").map(|(line, prompt)| (line.clone(), vec![("values", prompt)])));
    for name in ["json.jinja", "python.jinja"] {
        templates.push((read(name), entries(name).map(|(case, prompt)| (case.as_str(), prompt)).collect()));
    }
    let mut differences = String::new();
    for (source, cases) in templates {
        let chat = load(&[("tokenizer_config.json", &config)], Some(&source)).await.unwrap().unwrap();
        for (name, expected) in cases {
            let case = &fixture["conversations"][name];
            let conversation = Conversation {
                add_generation_prompt: case["add_generation_prompt"] == true,
                continue_final_message: case["continue_final_message"] == true,
                variables: case["variables"].as_object().unwrap().clone(),
                ..conversation(case["messages"].as_array().unwrap(), case["tools"].as_array().unwrap())
            };
            let prompt = chat.render(conversation, &memory());
            if prompt.as_deref().ok() != expected.as_str() {
                differences += &format!("{source:.150}, {name}:\n{prompt:?}\n{:?}\n\n", expected.as_str());
            }
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[tokio::test]
async fn templates_are_found_with_the_precedence_of_transformers() {
    let named = r#"{"chat_template": [{"name": "tool_use", "template": "{{ tools | length }} named"},
        {"name": "default", "template": "config"}]}"#;
    let files = [
        ("chat_template.json", r#"{"chat_template": "{{ tools and 1 or 0 }} json"}"#),
        ("tokenizer_config.json", named),
        ("chat_template.jinja", "{{ tools and 1 or 0 }} jinja"),
        ("additional_chat_templates/tool_use.jinja", "{{ tools | length }} additional"),
    ];
    let expected = [["0 json", "1 json"], ["config", "1 named"], ["0 jinja", "1 jinja"], ["0 jinja", "1 additional"]];
    for (count, expected) in (1..).zip(expected) {
        let chat = load(&files[..count], None).await.unwrap().unwrap();
        assert_eq!([&[][..], &add()].map(|tools| render(&chat, &[say("user", "q")], tools)), expected);
        assert!(chat.source().ends_with(&expected[1][1..]) && chat.reads("tools") && !chat.reads("thinking"));
    }
    assert_eq!(load(&files, Some("own")).await.unwrap().unwrap().source(), "own");
    assert!(load(&[], None).await.unwrap().is_none());
    let error = load(&[("chat_template.json", r#"{"chat_template": "{% if %}"}"#)], None).await.err().unwrap();
    assert!(format!("{error:#}").starts_with("chat_template.json: the chat template is not valid"), "{error:#}");
}

#[tokio::test]
async fn the_map_of_special_tokens_wins_only_over_an_old_config() {
    let map = ("special_tokens_map.json", r#"{"bos_token": {"content": "map"}, "eos_token": "."}"#);
    let configs = [
        (r#"{"bos_token": "config"}"#, "map."),
        (r#"{"bos_token": "config", "added_tokens_decoder": {}}"#, "config."),
        (r#"{"bos_token": null, "added_tokens_decoder": {}}"#, "."),
    ];
    for (config, expected) in configs {
        let chat = load(&[map, ("tokenizer_config.json", config)], Some("{{ bos_token }}{{ eos_token }}")).await;
        assert_eq!(render(&chat.unwrap().unwrap(), &[say("user", "q")], &[]), expected);
    }
}

#[tokio::test]
async fn inlined_calls_and_results_keep_the_roles_alternating() {
    let chat = chat(ALTERNATING).await;
    let messages =
        [say("user", "q"), say("assistant", "So"), calls("", &[1, 2]), result(1), result(2), say("user", "z")];
    let prompt = render(&chat, &messages, &add());
    let (instructions, turns) = prompt.split_once("\n\nq.").unwrap();
    assert!(instructions.starts_with("[user]") && instructions.contains(r#"{"name": "add"}"#), "{prompt}");
    let expected = r#"[assistant]So
<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>
<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>.[user]<tool_response>r1</tool_response>
<tool_response>r2</tool_response>
z.[assistant]"#;
    assert_eq!(turns, expected);
    assert!(chat.inlines_calls());

    assert!(render(&chat, &[say("user", "a"), say("user", "b")], &add()).contains("roles must alternate"));
    for role in ["system", "developer"] {
        assert!(render(&chat, &[say(role, "a"), say("user", "b")], &add()).contains("no system role"));
    }
}

#[tokio::test]
async fn the_next_prompt_extends_a_call_that_was_written_as_instructed() {
    let chat = chat(ALTERNATING).await;
    let first = render(&chat, &[say("user", "q")], &add());
    let example = &first[first.find("<tool_call>").unwrap()..first.find(" and stop").unwrap()];
    let call = example.replace("its name", "add").replace('…', r#""a": 1"#);
    for text in ["", "So\n\n"] {
        let second = render(&chat, &[say("user", "q"), calls(text, &[1]), result(1)], &add());
        assert!(second.starts_with(&format!("{first}{text}{call}")), "{second}");
    }
}

#[tokio::test]
async fn tools_are_not_described_in_a_message_that_the_template_drops() {
    let chat = chat("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}").await;
    assert!(render(&chat, &[say("system", "s"), say("user", "q")], &add()).contains(r#"{"name": "add"}"#));
}

#[tokio::test]
async fn a_template_that_shows_calls_but_no_tools_keeps_its_format() {
    let chat = chat(
        "{% for m in messages %}[{{ m.role }}]{% if m.content is none %}{% for call in m.tool_calls %}\
         {{ '<' + call.function.name + call.function.arguments + '>' }}{% endfor %}\
         {% else %}{{ m.content }}{% endif %}.{% endfor %}",
    )
    .await;
    let prompt = render(&chat, &[say("user", "q"), calls("So", &[1]), result(1)], &add());
    let turns = r#"q.[assistant]So.[assistant]<add{"a": 1}>.[tool]r1."#;
    let example = r#"write <function_name{"parameter_name": "value"}> and stop"#;
    assert!(prompt.contains(example) && prompt.ends_with(turns), "{prompt}");
    assert!(prompt.contains(r#"{"name": "add"}"#) && !chat.inlines_calls(), "{prompt}");
}

#[tokio::test]
async fn messages_are_adapted_to_what_the_template_can_take() {
    let refuse = |condition: &str| format!("{{{{ raise_exception('no') if {condition} }}}}{{{{ m.content }}}}");
    let cases = [
        ("{{ m.content }}".into(), "q So(1)(2) r2 r1 z "),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}".into(), "q So(1)(2) r2 r1 z "),
        ("{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}".into(), "q So(1)(2) add:r2 add:r1 z "),
        (refuse("m.tool_calls | length > 1"), "q So(1) r1 (2) r2 z "),
        (refuse("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"), "q So(1)(2) r2 r1  z "),
        (
            refuse("m.tool_call_id | length not in (0, 9) or m.tool_calls and m.tool_calls[0].id | length != 9")
                + "{{ m.tool_call_id }}",
            "q So(1)(2) r2abcdefgh2 r1abcdefgh1 z ",
        ),
        (
            "{{ m.thinking }}{{ m.reasoning_content }}{{ m.reasoning }}{{ m.content }}".into(),
            "q HmHmHmSo(1)(2) r2 r1 z ",
        ),
        ("{{ m.tool_plan }}{{ m['thought'] }}{{ m.content }}".into(), "q HmHmSo(1)(2) r2 r1 z "),
        (refuse("m.thinking and m.content") + "{{ m.thinking }}", "q Hm\n\nSo(1)(2) r2 r1 z "),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}\
             [THINK]{{ m.content[0].thinking }},{{ m.content[1].text }}{% endif %}"
                .into(),
            "q [THINK]Hm,So(1)(2) r2 r1 z ",
        ),
    ];
    let mut messages = [say("user", "q"), calls("So", &[1, 2]), result(2), result(1), say("user", "z")];
    messages[1]["reasoning"] = "Hm".into();
    for (body, expected) in cases {
        let calls =
            "{% for call in m.tool_calls %}({{ call.function.arguments.a or call.function.arguments }}){% endfor %}";
        let source = format!("{{% set _ = tools %}}{{% for m in messages %}}{body}{calls} {{% endfor %}}");
        assert_eq!(render(&chat(&source).await, &messages, &add()), expected, "{body}");
    }
}

#[tokio::test]
async fn a_schema_is_repaired_only_for_a_template_that_fails_on_it() {
    let with = |parameter| json!({"name": "f", "parameters": {"properties": {"a": parameter}}});
    let cases = [
        ("{{ '' + f.description }}", json!({"name": "f"}), r#""description": "", "parameters": {"type": "object""#),
        ("{{ '' + p.description if p }}", with(json!({"type": "string"})), r#""description": """#),
        ("{{ 1 % 0 if 'null' in p.type }}", with(json!({"type": ["integer", "null"]})), r#"["integer"]"#),
        ("{{ '' + p.default if p.enum }}", with(json!({"enum": [2], "default": 2})), r#""default": "2""#),
        ("{{ p.additionalProperties.type if p.type == 'object' }}", with(json!({"type": "object"})), "true"),
    ];
    for (body, function, repaired) in cases {
        for body in [body, ""] {
            let source = format!(
                "{{% set f = tools[0].function %}}\
                 {{% set p = f.parameters.properties.a or {{}} if f.parameters else {{}} %}}\
                 {body}{{{{ f | tojson }}}}"
            );
            let prompt = render(&chat(&source).await, &[say("user", "q")], &[json!({"function": function})]);
            assert!(prompt.contains(r#"{"name": "f""#), "{prompt}");
            assert_eq!(prompt.contains(repaired), !body.is_empty(), "{prompt}");
        }
    }
}

#[tokio::test]
async fn tools_reach_a_template_that_calls_them_functions() {
    let chat = chat("{{ '' + functions }} {{ datetime | length }}").await;
    assert_eq!(render(&chat, &[say("user", "q")], &add()), r#"[{"name": "add"}] 11"#);
}

#[tokio::test]
async fn a_final_message_that_the_template_drops_cannot_be_continued() {
    let unfinished = Conversation { continue_final_message: true, ..conversation(&[say("user", "a")], &[]) };
    let error = chat("a").await.render(unfinished, &memory()).unwrap_err();
    assert!(error.to_string().contains("leaves out the final message"), "{error}");
}

#[tokio::test]
async fn the_copies_of_thoughts_are_reserved() {
    for (count, length) in [(1, 1 << 18), (1 << 12, 1)] {
        let thoughts = vec![json!({"role": "assistant", "content": "", "reasoning": "a".repeat(length)}); count];
        let error = chat("a").await.render(conversation(&thoughts, &[]), &MemoryBudget::new(1 << 20).reservation());
        assert!(error.unwrap_err().to_string().contains("MiB of memory"));
    }
}

#[tokio::test]
async fn the_orders_of_roles_that_a_template_takes_are_found() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let last_system = "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}";
    for (source, expected) in [
        (each("{{ m.content }}"), [true, true]),
        (each("{{ m.content if m.role != 'system' or loop.first }}"), [false, true]),
        (each("{{ raise_exception('no') if m.role == 'system' and not loop.first }}{{ m.content }}"), [false, true]),
        (each("{{ m.content if m.role != 'system' }}") + last_system, [false, true]),
        (each("{{ m.content if loop.first or loop.previtem.role != m.role }}"), [true, false]),
        (ALTERNATING.into(), [false, false]),
    ] {
        let chat = chat(&source).await;
        assert_eq!([chat.takes_later_system(), chat.takes_repeated_user()], expected, "{source}");
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).and_then(|(_, rest)| rest.split_once(end)).unwrap_or_else(|| panic!("{text}")).0
}

/// The names and arguments of the calls in `text`, which must have nothing else.
fn parse(format: ToolFormat, text: &str) -> Value {
    let functions = ["add", "function_name", "its name"].map(|name| Function { name, parameters: None });
    let (reasoning, stops) = (ReasoningFormat::None, StopFilter::new(Vec::new(), false));
    let mut parser =
        OutputParser::new(ParserConfig { reasoning, calls: CallMode::Auto(format), functions: &functions, stops });
    let mut calls = Vec::<(String, String)>::new();
    for delta in parser.push(text, true, true) {
        match delta {
            Delta::Call(name) => calls.push((name, String::new())),
            Delta::Arguments(more) => calls.last_mut().unwrap().1 += &more,
            other => panic!("{format:?} reads {other:?} in {text}"),
        }
    }
    calls.iter().map(|(name, arguments)| json!([name, serde_json::from_str::<Value>(arguments).unwrap()])).collect()
}

#[tokio::test]
async fn the_example_and_earlier_calls_are_in_the_format_that_is_parsed() {
    let arguments = [json!({"a": [true, null, {"b": "'\"\n"}], "c": 1.5}), json!({"no name": false})];
    let mut messages = [say("user", "q"), calls("", &[1, 2]), result(1), result(2)];
    for (index, arguments) in arguments.iter().enumerate() {
        messages[1]["tool_calls"][index]["function"]["arguments"] = arguments.clone();
    }
    for (source, end) in [(ALTERNATING, ".[user]"), (CALLS_ONLY, "[end]")] {
        for &format in ToolFormat::value_variants() {
            let chat = load_for(Some(format), &[], Some(source)).await.unwrap().unwrap();
            assert_eq!(chat.inlines_calls(), (source, format) != (CALLS_ONLY, ToolFormat::Mistral));
            let prompt = render(&chat, &messages, &add());
            let example = between(&prompt, "write ", " and stop").replace('…', "").replace("=value", "=1");
            assert_eq!(parse(format, &example).as_array().unwrap().len(), 1, "{prompt}");
            let earlier = between(&prompt, "[assistant]", end);
            assert_eq!(parse(format, earlier), json!([["add", arguments[0]], ["add", arguments[1]]]), "{prompt}");
            assert!(format != ToolFormat::Pythonic || earlier.starts_with("[add(a=[True, None, {"), "{earlier}");
        }
    }
}

#[tokio::test]
async fn an_example_does_not_end_the_turn() {
    let prompt = render(&chat(CALLS_ONLY).await, &[say("user", "q"), calls("", &[1]), result(1)], &add());
    assert_eq!(between(&prompt, "write ", " and stop"), r#"[TOOL_CALLS]function_name{"parameter_name": "value"}"#);
    assert!(prompt.ends_with(r#"q[end][assistant][TOOL_CALLS]add{"a": 1}[end][tool]r1[end]"#), "{prompt}");
}

#[tokio::test]
async fn a_result_has_the_id_that_kimi_sees_on_its_call() {
    let messages = [say("user", "q"), calls("", &[1, 2]), result(2), result(1), calls("", &[3]), result(3)];
    for (id, last) in [("functions.{{ call.function.name }}:{{ loop.index0 }}", 0), ("{{ call.id }}", 2)] {
        let source = format!(
            "{{% set _ = [tools, '<|tool_calls_section_begin|>'] %}}{{% for m in messages %}}\
             {{% for call in m.tool_calls %}}({id}){{% endfor %}}{{{{ m.tool_call_id }}}}{{{{ m.content }}}} {{% endfor %}}"
        );
        let prompt = render(&chat(&source).await, &messages, &add()).replace("functions.add", "f");
        assert_eq!(prompt, format!("q (f:0)(f:1) f:1r2 f:0r1 (f:{last}) f:{last}r3 "));
        let same_ids = [say("user", "q"), calls("", &[1, 1]), result(1), result(1)];
        let prompt = render(&chat(&source).await, &same_ids, &add()).replace("functions.add", "f");
        assert_eq!(prompt, "q (f:0)(f:1) f:0r1 f:1r1 ");
    }
}
