//! Properties that hold for every format.

use clap::ValueEnum;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Map, Value, json};
use shardwright_tests::fuzz::{seeded, values};

use super::{feed, parse, parser_for};
use crate::parser::{CallMode, ReasoningFormat, ToolFormat};

type Fields = Map<String, Value>;

fn joined<T>(items: impl IntoIterator<Item = T>, separator: &str, write: impl Fn(T) -> String) -> String {
    items.into_iter().map(write).collect::<Vec<_>>().join(separator)
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(value) => if *value { "True" } else { "False" }.into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n")),
        Value::Array(items) => format!("[{}]", joined(items, ", ", python)),
        Value::Object(fields) => {
            format!(
                "{{{}}}",
                joined(fields, ", ", |(key, value)| format!("{}: {}", python(&json!(key)), python(value)))
            )
        }
    }
}

fn gemma(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => format!("[{}]", joined(items, ",", |item| gemma(item, quote))),
        Value::Object(fields) => {
            let key = |key: &String| {
                if key.chars().all(char::is_alphabetic) { key.clone() } else { gemma(&json!(key), quote) }
            };
            format!("{{{}}}", joined(fields, ",", |(name, value)| format!("{}:{}", key(name), gemma(value, quote))))
        }
        _ => value.to_string(),
    }
}

/// Two calls to `add`, as a model writes them. This is independent of the table of formats.
fn two_calls(format: ToolFormat, fields: &Fields) -> String {
    use ToolFormat::*;
    let object = Value::Object(fields.clone());
    let named = format!(r#"{{"name": "add", "arguments": {object}}}"#);
    let cohere = format!(r#"{{"tool_call_id": "0", "tool_name": "add", "parameters": {object:#}}}"#);
    let keywords = format!("add({})", joined(fields, ", ", |(key, value)| format!("{key}={}", python(value))));
    let xml = |parameter: &str, spell: fn(&Value) -> String| {
        joined(fields, "", |(key, value)| {
            let parameter = parameter.replace("KEY", key).replace("IS_STRING", &value.is_string().to_string());
            parameter.replace("VALUE", &value.as_str().map_or_else(|| spell(value), str::to_owned))
        })
    };
    let dsml =
        xml("<｜DSML｜parameter name=\"KEY\" string=\"IS_STRING\">VALUE</｜DSML｜parameter>\n", Value::to_string);
    let dsml = format!("<｜DSML｜invoke name=\"add\">\n{dsml}</｜DSML｜invoke>\n");
    // The whole, with `$` for each call, and then a call.
    let (whole, call) = match format {
        Apertus => ("<|tools_prefix|>[$, $]<|tools_suffix|>", format!(r#"{{"add": {object}}}"#)),
        CohereCommand3 => ("<|START_ACTION|>[\n $,\n $\n]<|END_ACTION|>", cohere),
        CohereCommandR => ("\nAction:\n```json\n[\n$,\n$\n]```\n", cohere),
        DeepseekV3 => (
            "<｜tool▁calls▁begin｜>$\n$<｜tool▁calls▁end｜>",
            format!("<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{object}\n```<｜tool▁call▁end｜>"),
        ),
        DeepseekV31 => (
            "<｜tool▁calls▁begin｜>$$<｜tool▁calls▁end｜>",
            format!("<｜tool▁call▁begin｜>add<｜tool▁sep｜>{object}<｜tool▁call▁end｜>"),
        ),
        DeepseekV32 => ("\n\n<｜DSML｜function_calls>\n$$</｜DSML｜function_calls>", dsml),
        DeepseekV4 => ("\n\n<｜DSML｜tool_calls>\n$$</｜DSML｜tool_calls>", dsml),
        FunctionaryV31 => ("$$", format!("<function=add>{object}</function>")),
        FunctionaryV32 => ("$$", format!(">>>add\n{object}")),
        Functiongemma => {
            ("$$", format!("<start_function_call>call:add{}<end_function_call>", gemma(&object, "<escape>")))
        }
        Gemma4 => ("$$", format!("<|tool_call>call:add{}<tool_call|>", gemma(&object, "<|\"|>"))),
        Gigachat3 => ("<|message_sep|>\n\nfunction call<|role_sep|>\n$<|function_call|>$", named),
        Glm45 => (
            "\n<tool_call>add\n$</tool_call><tool_call>add$</tool_call>",
            xml("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>", Value::to_string),
        ),
        Granite => ("<|tool_call|>[$, $]", named),
        Harmony => (
            " to=functions.add<|channel|>commentary$<|call|><|start|>assistant<|channel|>commentary to=functions.add$",
            format!(" <|constrain|>json<|message|>{object}"),
        ),
        Hermes => ("\n$\n$", format!("<tool_call>\n{named}\n</tool_call>")),
        Internlm => ("$$", format!("<|action_start|><|plugin|>\n{named}<|action_end|>")),
        KimiK2 => (
            "<|tool_calls_section_begin|>$$<|tool_calls_section_end|>",
            format!("<|tool_call_begin|>functions.add:12<|tool_call_argument_begin|>{object}<|tool_call_end|>"),
        ),
        Lfm2 => ("<|tool_call_start|>[$, $]<|tool_call_end|>", keywords),
        Llama3Json => ("<|python_tag|>$; $", named),
        Longcat => ("$\n$", format!("<longcat_tool_call>\n{named}\n</longcat_tool_call>")),
        Minimax => ("<tool_calls>\n$\n$\n</tool_calls>", named),
        MinimaxM2 => (
            "<minimax:tool_call>\n<invoke name=\"add\">\n$</invoke>\n<invoke name=add>$</invoke>\n</minimax:tool_call>",
            xml("<parameter name=\"KEY\">VALUE</parameter>\n", Value::to_string),
        ),
        Mirothinker => (
            "\n<use_mcp_tool>$$\n</use_mcp_tool>",
            format!(
                "\n<server_name>a b</server_name>\n<tool_name>add</tool_name>\n<arguments>\n{object}\n</arguments>"
            ),
        ),
        Mistral => ("[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]$[TOOL_CALLS]add[ARGS]$", object.to_string()),
        Phi4MiniJson => (" functools[$, $]", named),
        Pythonic => ("<function_calls>$\n$</function_calls>", keywords),
        Qwen3Coder => {
            let parameters = xml("<parameter=KEY>\nVALUE\n</parameter>\n", python);
            ("\n\n$\n$", format!("<tool_call>\n<function=add>\n{parameters}</function>\n</tool_call>"))
        }
        SeedOss => {
            let parameters = xml("<parameter=KEY>VALUE</parameter>\n", python);
            ("$\n$", format!("<seed:tool_call>\n<function=add>\n{parameters}</function>\n</seed:tool_call>"))
        }
        Step3 => {
            let parameters = xml("<steptml:parameter name=\"KEY\">VALUE</steptml:parameter>", Value::to_string);
            let invoke = format!("<steptml:invoke name=\"add\">{parameters}</steptml:invoke>");
            (
                "<｜tool_calls_begin｜>$$<｜tool_calls_end｜>",
                format!("<｜tool_call_begin｜>function<｜tool_sep｜>{invoke}<｜tool_call_end｜>"),
            )
        }
    };
    whole.replace('$', &call)
}

fn arguments() -> impl Strategy<Value = Fields> {
    let awkward = prop_oneof![r#"[ \n\\"'<>/{}\[\],a1é]{0,12}"#, "[a \n]{60,80}"].prop_map(Value::from);
    let value = prop_oneof![values("name arguments true None 12 </think> <tool_call>"), awkward];
    prop::collection::vec((select(&["a", "b_2", "name", "é"][..]), value), 0..4)
        .prop_map(|fields| fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
}

/// The formats' own markers with their placeholders filled, and the parts of values.
fn fragments(reasoning: ReasoningFormat, format: ToolFormat) -> Vec<String> {
    let fill = |marker: &str| {
        ["{name}", "{word}", "{key}", "{any}"]
            .iter()
            .fold(marker.replace("{end}", ""), |text, hole| text.replace(hole, "add"))
    };
    let others = r#"<·[·]·{·}·(·)·"·'·\·\u00· ·é·,·:·=·1·add·a=·{}·{"a": "#;
    let objects = vec![r#"{"name": "add", "arguments": "#, r#"{"name": "Ada", "age": {}}"#, "\n"];
    let markers = [reasoning.syntax().markers(), format.syntax().markers(), objects].concat();
    markers.into_iter().map(fill).chain(others.split('·').map(String::from)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

    #[test]
    fn any_arguments_round_trip_in_every_format(fields in arguments(), cut: Index) {
        let typed = |(key, value): (&String, &Value)| {
            (key.clone(), if value.is_string() { json!({"type": "string"}) } else { json!({}) })
        };
        let schema = json!({"properties": Fields::from_iter(fields.iter().map(typed))});
        // Reading a float may change its last digit, so the expected value is read from text too.
        let expected: Value = serde_json::from_str(&json!(fields).to_string()).unwrap();
        for format in ToolFormat::value_variants() {
            let parser = parser_for(&schema, ReasoningFormat::Think, CallMode::Auto(*format), &[]);
            let text = format!("<think>\nHm.\n</think>\n\nSure.{}", two_calls(*format, &fields));
            let parsed = parse(&parser, &text);
            prop_assert_eq!((&*parsed.reasoning, &*parsed.content), ("Hm.", "Sure."), "{}", text);
            prop_assert_eq!(parsed.json_calls(), [("add", expected.clone()), ("add", expected.clone())], "{}", text);

            let (head, tail) = text.split_at(text.floor_char_boundary(cut.index(text.len())));
            prop_assert_eq!(feed(&parser, [head, tail]), parsed);
            parse(&parser, head);
        }
    }

    #[test]
    fn any_thought_round_trips_in_every_format(thought in "a[a <>\\[\n]{0,9}b", answer in "é[a <>\\[\n]{0,9}") {
        for format in ReasoningFormat::value_variants() {
            let Some(markers) = format.markers() else { continue };
            let text = [markers.start, &thought, markers.end, markers.answer_prefix, &answer].concat();
            let parsed = parse(&parser_for(&json!({}), *format, CallMode::None, &[]), &text);
            prop_assert_eq!((&parsed.reasoning, &parsed.content), (&thought, &answer));
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn nothing_is_lost_without_a_call(picks in prop::collection::vec(any::<Index>(), 0..14)) {
        for format in ToolFormat::value_variants() {
            let fragments = fragments(ReasoningFormat::None, *format);
            let text: String = picks.iter().map(|pick| &**pick.get(&fragments)).collect();
            let parsed = parse(&parser_for(&json!({}), ReasoningFormat::None, CallMode::Auto(*format), &[]), &text);
            prop_assert!(!parsed.calls.is_empty() || parsed.content == text, "{format:?}: {text:?} gave {parsed:?}");
        }
    }

    #[test]
    fn no_cut_matters_whatever_the_text(
        picks in prop::collection::vec(any::<Index>(), 0..12), format in select(ToolFormat::value_variants()),
        mode in 0..4usize, is_open: bool,
    ) {
        for reasoning in ReasoningFormat::value_variants() {
            let format = if *reasoning == ReasoningFormat::Harmony { ToolFormat::Harmony } else { format };
            let modes = [CallMode::Auto(format), CallMode::CallOrFormat(format), CallMode::Forced, CallMode::None];
            let mut parser = parser_for(&json!({}), *reasoning, modes[mode], &["1,", "é"]);
            if is_open {
                parser.start_in_thought();
            }
            let fragments = fragments(*reasoning, format);
            let text: String = picks.iter().map(|pick| &**pick.get(&fragments)).collect();
            let whole = parse(&parser, &text);
            // One format per case also gets every cut into two pieces, which costs the square of the length.
            for (cut, _) in text.char_indices().filter(|_| *reasoning == ReasoningFormat::Think) {
                prop_assert_eq!(&feed(&parser, [&text[..cut], &text[cut..]]), &whole);
            }
        }
    }
}
