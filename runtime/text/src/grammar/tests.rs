use std::collections::BTreeSet;

use anyhow::Result;
use llguidance::toktrie::ApproximateTokEnv;
use proptest::prelude::*;
use serde_json::{Value, json};
use shardwright_engine::GrammarOutcome;
use tokenizers::AddedToken;

use super::matcher::factory;
use super::{Constraint, Framing, GrammarCompiler, GrammarSource, Matcher, OptionalCalls};
use crate::{CallTemplate, Function, ToolFormat, Vocabulary};

const SPECIAL_TOKENS: [&str; 4] = ["<|channel|>", "<|message|>", "<|call|>", "[CALLS]"];

struct Compiled {
    vocabulary: Vocabulary,
    matcher: Matcher,
    end: u32,
    sequences: usize,
}

/// Compiles as a trial does, and then as the server does.
fn framed(constraint: Constraint, framing: &Framing) -> Result<Compiled> {
    let [mut tokenizer, _] = crate::fuzz::tokenizers();
    tokenizer.add_special_tokens(SPECIAL_TOKENS.map(|text| AddedToken::from(text, true))).unwrap();
    let [end, call] = ["<s>", "<|call|>"].map(|text| tokenizer.token_to_id(text).unwrap());
    let vocabulary = Vocabulary::new(tokenizer, 300);
    let source = GrammarSource::new(constraint, framing, &vocabulary)?;
    Matcher::for_trial(&factory(&ApproximateTokEnv::single_byte_env())?, &source)?;
    let matcher = GrammarCompiler::new(&vocabulary, &BTreeSet::from([end, call])).compile(&source)?;
    Ok(Compiled { vocabulary, matcher, end, sequences: 0 })
}

fn schema(schema: Value) -> Result<Compiled> {
    framed(Constraint::Schema(schema), &Framing::default())
}

fn grammar(text: &str) -> Result<Compiled> {
    framed(Constraint::Grammar(text.into()), &Framing::default())
}

impl Compiled {
    /// Whether the bitmasks allow each token, and then the end.
    fn accepts_tokens(&mut self, tokens: &[u32]) -> bool {
        let allows = |bitmask: &[u32], token: u32| bitmask[token as usize / 32] >> (token % 32) & 1 == 1;
        let mut next = Some(self.matcher.first_bitmask.clone());
        self.sequences += 1;
        for token in tokens {
            if !next.is_some_and(|bitmask| allows(&bitmask, *token)) {
                return false;
            }
            next = match self.matcher.accept_tokens(self.sequences, &[*token], true).unwrap() {
                GrammarOutcome::Complete => None,
                GrammarOutcome::Incomplete(mut bitmasks) => bitmasks.pop(),
            };
        }
        next.is_none_or(|bitmask| allows(&bitmask, self.end))
    }

    fn accepts(&mut self, text: &str) -> bool {
        self.accepts_tokens(self.vocabulary.tokenizer.encode(text, false).unwrap().get_ids())
    }

    #[track_caller]
    fn assert(&mut self, valid: &[&str], invalid: &[&str]) {
        let refused = Vec::from_iter(valid.iter().filter(|text| !self.accepts(text)));
        let accepted = Vec::from_iter(invalid.iter().filter(|text| self.accepts(text)));
        assert!(refused.is_empty() && accepted.is_empty(), "refused {refused:?}, accepted {accepted:?}");
    }
}

#[test]
fn schemas_from_pydantic_and_zod_are_enforced() {
    let mut faults = Vec::new();
    for line in include_str!("schemas.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let mut compiled = schema(case["schema"].clone()).unwrap_or_else(|error| panic!("{}: {error}", case["type"]));
        for (list, is_valid) in [("valid", true), ("invalid", false)] {
            let wrong =
                case[list].as_array().unwrap().iter().filter(|value| compiled.accepts(&value.to_string()) != is_valid);
            faults.extend(wrong.map(|value| format!("{}: {value} is {list}", case["type"])));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn data_that_looks_like_keywords_is_left_alone() {
    let data = json!({"format": "path", "not": {}, "nullable": true, "type": "a"});
    for keywords in [json!({"const": data}), json!({"enum": [data, 1]})] {
        schema(keywords).unwrap().assert(&[&data.to_string()], &["{}"]);
    }
    let named = json!({"properties": {"not": {}, "enum": {"type": "string", "format": "path"}}, "required": ["not"]});
    schema(named).unwrap().assert(&[r#"{"not":1,"enum":"a"}"#], &[r#"{"not":1,"enum":1}"#]);
}

#[test]
fn a_union_of_references_needs_its_tag() {
    let option = |tag| json!({"type": "object", "properties": {"t": {"const": tag, "default": tag}}});
    let mut union =
        json!({"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": option("a"), "b": option("b")}});
    assert!(schema(union.clone()).err().unwrap().to_string().contains("oneOf"));
    let mut required = union.clone();
    required["$defs"]["a"]["required"] = json!(["t"]);
    schema(required).unwrap().assert(&[r#"{"t":"a"}"#, r#"{"t":"b"}"#], &[r#"{"t":"c"}"#]);
    union["discriminator"] = json!({"propertyName": "t"});
    schema(union).unwrap().assert(&[r#"{"t":"a"}"#, r#"{"t":"b"}"#], &["{}"]);
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_refused_by_name() {
    let map = json!({"propertyNames": {"const": "a"}, "additionalProperties": {}});
    let into_values = json!({"$ref": "#/properties/a/additionalProperties"});
    let many = Vec::from_iter(std::iter::repeat_n(json!({"propertyNames": {"$ref": "#/$defs/a"}}), 99));
    let cases = [
        (json!({"uniqueItems": true}), "uniqueItems"),
        (json!({"not": {"type": "string"}}), "not"),
        (json!({"pattern": "^(?!a)"}), "look-around"),
        (json!({"properties": {"b": {}}, "propertyNames": {"enum": ["a"]}}), "propertyNames"),
        (json!({"properties": {"a": map, "b": into_values}}), "propertyNames"),
        (json!({"anyOf": many, "$defs": {"a": {"const": "a".repeat(9999)}}}), "propertyNames"),
    ];
    for (keywords, cause) in cases {
        let error = schema(keywords).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn gbnf_and_lark_are_told_apart() {
    let select = r#"
        # A query
        root ::= "SELECT " column-name (", " column-name){0,1}
               | "é\x21" [^a-y\]-] .
        column-name ::= [a-z]+ "x" |"#;
    grammar(select)
        .unwrap()
        .assert(&["SELECT axx, bx", "SELECT ", "é!z\n"], &["SELECT a", "SELECT ax, ax, ax", "é!]a", "é!-a"]);
    grammar("start: \"a::=\" NUMBER\nNUMBER: /[0-9]+/").unwrap().assert(&["a::=12"], &["a::="]);
}

#[test]
fn recursive_gbnf_leaves_a_newline_for_the_rule_that_needs_it() {
    let sums = r#"
        root ::= (sum "=" ws term "\n")+
        sum  ::= term ([-+*/] ws term)*
        term ::= [a-z] [a-z0-9]* ws | [0-9]+ ws | "(" ws sum ")" ws
        ws   ::= [ \t\n]*"#;
    grammar(sums).unwrap().assert(&["(a1 + (2))* b = 3\n", "1=1 \n2=2\n"], &["(1=1\n", "1=1"]);
    grammar(r#"root ::= "(" root ")" root | """#).unwrap().assert(&["", "(())()"], &["(()"]);
}

#[test]
fn gbnf_can_describe_json() {
    let json = r#"
        root   ::= "{" ws ( string ":" ws value ("," ws string ":" ws value)* )? "}" ws
        value  ::= root | array | string | number | ("true" | "false" | "null") ws
        array  ::= "[" ws ( value ("," ws value)* )? "]" ws
        string ::= "\"" ( [^"\\\x7F\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}) )* "\"" ws
        number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9]+)? ws
        ws     ::= | " " | "\n" [ \t]{0,20}"#;
    grammar(json).unwrap().assert(&["{}", "{\n  \"é\\n\": [10, -2.5e3 , {\"a\":null}]\n}"], &["{,}", "{\"a\": 01}"]);
}

#[test]
fn a_faulty_grammar_is_refused_with_its_cause() {
    let cases = [
        ("a ::= \"b\"", "no rule named `root`"),
        ("root ::= b", "no rule named `b`"),
        ("root ::= \"a\"\nroot ::= \"b\"", "twice"),
        ("root ::= a\na ::= \"b", "line 2 of the grammar: a string is not closed"),
        ("root ::= (\"a\"", "not closed"),
        ("root ::= [z-a]", "backwards"),
        ("root ::= \"\\q\"", "not an escape"),
        ("root ::= \"a\"{3,2}", "minimum"),
        (&format!("root ::= {}", "(".repeat(99_999)), "nested"),
        ("start: missing", "missing"),
    ];
    for (text, cause) in cases {
        let error = grammar(text).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    grammar(&format!("root ::= {}\"a\"{}", "(".repeat(24), ")".repeat(24))).unwrap().assert(&["a"], &[""]);
}

fn or_calls(answer: Constraint, answer_prefix: &str, parallel: bool, texts: [&'static str; 6]) -> Compiled {
    let [start, before_name, before_arguments, after_arguments, separator, end] = texts;
    let template = CallTemplate {
        start,
        before_name,
        before_arguments,
        after_arguments,
        separator,
        end,
        is_start_optional: false,
    };
    let parameters = json!({"properties": {"x": {"type": "integer"}}, "required": ["x"]});
    let functions =
        vec![Function { name: "get", parameters: Some(&parameters) }, Function { name: "get_all", parameters: None }];
    framed(answer, &Framing { answer_prefix, or_calls: Some(OptionalCalls { functions, parallel, template }) }).unwrap()
}

fn person() -> Constraint<'static> {
    Constraint::Schema(json!({
        "type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"],
        "additionalProperties": false,
    }))
}

#[test]
fn the_output_is_the_answer_or_calls_between_tags() {
    let texts = ["", "<c>\n{\"name\": \"", "\", \"arguments\": ", "}\n</c>", "\n", "\n<e>"];
    let [get, all] = [r#""get", "arguments": {"x": 1}"#, r#""get_all", "arguments": {}"#]
        .map(|call| format!("<c>\n{{\"name\": {call}}}\n</c>\n"));
    let [one, two, wrong] = [format!("{get}<e>"), format!("{all}{get}<e>"), format!("{}<e>", get.replace('1', "true"))];
    or_calls(person(), "", true, texts).assert(&[r#"{"name": "a"}"#, &one, &two], &["{}", &wrong, &get]);
    or_calls(Constraint::Regex("<[a-b]+>".into()), "", false, texts).assert(&["<ab>", &one], &[&two]);
}

#[test]
fn a_call_and_an_answer_may_begin_alike() {
    let texts = ["", "{\"name\": \"", "\", \"parameters\": ", "}", "; ", ""];
    let call = r#"{"name": "get", "parameters": {"x": 1}}"#;
    let valid = [call, &format!("{call}; {call}"), r#"{"name": "get"}"#, r#"{"name":"a"}"#, "{\n \"name\": \"a\"}"];
    or_calls(person(), "", true, texts)
        .assert(&valid, &[r#"{"name": "a", "parameters": {"x": 1}}"#, r#"{"name": "get", "parameters": {}}"#]);
    let other = json!({"type": "object", "properties": {"n": {}}, "additionalProperties": false});
    or_calls(Constraint::Schema(other), "", true, texts).assert(&[call, r#"{"n": 1}"#, "{ }"], &[r#"{"name": "a"}"#]);
    or_calls(Constraint::Schema(json!({"type": "object"})), "", true, texts).assert(&valid, &["[]"]);
}

#[test]
fn an_optional_call_is_held_to_as_much_of_its_schema_as_can_be_enforced() {
    let call = |x: &str| format!(r#"{{"name": "f", "parameters": {{"x": {x}}}}}"#);
    for (x, valid, is_enforced) in [
        (json!({"type": "array", "uniqueItems": true}), "[1]", true),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1.5", true),
        (json!({"type": "string", "not": {"const": "a"}}), r#""b""#, true),
        (json!({"type": "string", "pattern": "^(?!a)"}), r#""b""#, false),
        (json!({"$ref": "#/missing"}), "1", false),
    ] {
        let parameters = json!({"properties": {"x": x}});
        let functions =
            vec![Function { name: "f", parameters: Some(&parameters) }, Function { name: "g", parameters: None }];
        let forced = Constraint::Calls { functions: functions.clone(), parallel: false };
        let error = framed(forced, &Framing::default()).err().unwrap().to_string();
        assert!(!["%json", "call_0", "followed: at "].iter().any(|lark| error.contains(lark)), "{error}");

        let calls = OptionalCalls { functions, parallel: false, template: ToolFormat::Llama3Json.call_template() };
        let mut compiled = framed(person(), &Framing { answer_prefix: "", or_calls: Some(calls) }).unwrap();
        let valid = [&call(valid), &format!("<|python_tag|>{}", call(valid)), r#"{"name": "f"}"#];
        compiled.assert(&valid, &["{}", &call("1").replace('f', "g")]);
        assert_eq!(compiled.accepts(&call("true")), !is_enforced, "{x}");
    }
    let error = framed(Constraint::Regex("a(".into()), &Framing::default()).err().unwrap().to_string();
    assert!(error.contains("unclosed group") && !error.contains("start:"), "{error}");
}

#[test]
fn special_tokens_are_matched_as_tokens() {
    let prefix = "<|channel|>final<|message|>";
    let mut harmony = or_calls(person(), prefix, false, ["<|channel|>", "to=", " json<|message|>", "", "", "<|call|>"]);
    let answer = format!(r#"{prefix}{{"name": "a"}}"#);
    harmony.assert(&[&answer, "<|channel|>to=get_all json<|message|>{}<|call|>"], &[r#"{"name": "a"}"#, prefix]);
    assert!(!harmony.accepts_tokens(&Vec::from_iter(answer.bytes().map(u32::from))));

    let texts = ["", "[CALLS]", "", "", "", ""];
    or_calls(Constraint::Choice(vec!["[a]".into()]), "", true, texts)
        .assert(&["[a]", r#"[CALLS]get{"x":1}[CALLS]get_all{}"#], &["[CALLS]get"]);
    let forced = Constraint::Calls { functions: vec![Function { name: "f", parameters: None }], parallel: false };
    let call = r#"{"name": "f", "arguments": {}}"#;
    framed(forced, &Framing { answer_prefix: prefix, or_calls: None })
        .unwrap()
        .assert(&[&format!("{prefix}{call}")], &[call]);
}

const GBNF_PIECES: [&str; 20] = [
    "\"a\"", "\"\"", "\"", "[a-é]", "[^", "]", "\\", "\\u00e9", "(", ")", "|", "*", "{2,", "}", " root", " b",
    "\nb ::= ", "#", ".", "é",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..shardwright_tests::fuzz::seeded() })]

    #[test]
    fn gbnf_is_refused_in_its_own_terms_or_becomes_valid_lark(
        pieces in prop::collection::vec(prop::sample::select(&GBNF_PIECES[..]), 0..6),
    ) {
        let text = format!("root ::= {}", pieces.concat());
        match super::gbnf::to_lark(&text) {
            Err(error) => prop_assert!(error.to_string().contains("the grammar"), "{error}"),
            Ok(lark) => {
                let error = grammar(&lark).err().map(|error| error.to_string()).unwrap_or_default();
                prop_assert!(error.is_empty() || error.contains("no output can satisfy"), "{lark}: {error}");
            }
        }
    }
}
