//! Tests of the whole parser.

mod calls;
mod properties;
mod reasoning;

use serde_json::{Value, json};

use super::{CallMode, Delta, Function, OutputParser, ParserConfig, ReasoningFormat};
use crate::stop::StopFilter;

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    content: String,
    /// Each call's name and arguments.
    calls: Vec<(String, String)>,
}

impl Parsed {
    fn json_calls(&self) -> Vec<(&str, Value)> {
        self.calls.iter().map(|(name, arguments)| (&**name, serde_json::from_str(arguments).unwrap())).collect()
    }

    /// Each call as its name followed by its arguments.
    fn call_texts(&self) -> Vec<String> {
        self.calls.iter().map(|(name, arguments)| format!("{name}{arguments}")).collect()
    }
}

/// A parser for the functions `add`, which has these parameters, and `now`.
fn parser_for(parameters: &Value, reasoning: ReasoningFormat, calls: CallMode, stops: &[&str]) -> OutputParser {
    let functions =
        [Function { name: "add", parameters: Some(parameters) }, Function { name: "now", parameters: None }];
    let stops = StopFilter::new(stops.iter().map(|stop| stop.to_string()).collect(), false);
    OutputParser::new(ParserConfig { reasoning, calls, functions: &functions, stops })
}

fn parser(reasoning: ReasoningFormat, calls: CallMode) -> OutputParser {
    parser_for(&json!({"properties": {"s": {"type": "string"}}}), reasoning, calls, &[])
}

fn feed<'a>(parser: &OutputParser, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let mut parser = parser.clone();
    let mut deltas: Vec<Delta> = pieces.into_iter().flat_map(|piece| parser.push(piece, true, false)).collect();
    deltas.extend(parser.push("", true, true));
    let mut parsed = Parsed::default();
    for delta in deltas {
        let (Delta::Reasoning(text) | Delta::Content(text) | Delta::Call(text) | Delta::Arguments(text)) = &delta;
        assert!(!text.is_empty(), "{delta:?}");
        match delta {
            Delta::Reasoning(text) => parsed.reasoning += &text,
            Delta::Content(text) => parsed.content += &text,
            Delta::Call(name) => parsed.calls.push((name, String::new())),
            Delta::Arguments(text) => parsed.calls.last_mut().unwrap().1 += &text,
        }
    }
    parsed
}

/// Also checks that the result is the same if the text is cut after every character.
#[track_caller]
fn parse(parser: &OutputParser, text: &str) -> Parsed {
    let whole = feed(parser, [text]);
    assert_eq!(feed(parser, text.split_inclusive(|_| true)), whole, "{text:?}");
    whole
}
