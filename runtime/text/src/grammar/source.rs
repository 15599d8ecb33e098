//! Writes a constraint on the output as a grammar for llguidance.

use anyhow::Result;
use llguidance::api::TopLevelGrammar;
use serde_json::{Value, json};

use super::framing::Framing;
use super::{gbnf, lark, schema};
use crate::parser::Function;
use crate::vocabulary::Vocabulary;

pub enum Constraint<'a> {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In GBNF or in Lark.
    Grammar(String),
    /// A call to one of these functions, in the format [`ToolFormat::Llama3Json`](crate::ToolFormat::Llama3Json).
    Calls {
        functions: Vec<Function<'a>>,
        parallel: bool,
    },
}

/// llguidance's `TopLevelGrammar` as JSON, which is small to keep and can be sent to a trial.
#[derive(Debug)]
pub struct GrammarSource(pub(super) String);

impl GrammarSource {
    pub fn new(constraint: Constraint, framing: &Framing, vocabulary: &Vocabulary) -> Result<Self> {
        let answer = match constraint {
            Constraint::Schema(schema) => TopLevelGrammar::from_json_schema(schema::prepare(&schema)?),
            Constraint::Regex(pattern) => TopLevelGrammar::from_regex(&pattern),
            Constraint::Choice(choices) => {
                let literals: Vec<String> = choices.iter().map(|choice| lark::literal(choice)).collect();
                TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
            }
            Constraint::Grammar(text) if gbnf::is_gbnf(&text) => TopLevelGrammar::from_lark(gbnf::to_lark(&text)?),
            Constraint::Grammar(text) => TopLevelGrammar::from_lark(text),
            Constraint::Calls { functions, parallel } => TopLevelGrammar::from_lark(calls(&functions, parallel)?),
        };
        Ok(Self(serde_json::to_string(&framing.around(answer, vocabulary))?))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A Lark grammar for tool calls as bare JSON.
fn calls(functions: &[Function], parallel: bool) -> Result<String> {
    let more = if parallel { r#"("\n" call)*"# } else { "" };
    let names: Vec<String> = (0..functions.len()).map(|index| format!("call_{index}")).collect();
    let rules = functions.iter().zip(&names).map(|(function, rule)| {
        let head = lark::literal(&format!(r#"{{"name": {}, "arguments": "#, json!(function.name)));
        Ok(format!("{rule}: {head} {rule}_arguments \"}}\"\n{rule}_arguments: {}\n", lark::arguments(function)?))
    });
    Ok(format!("start: call {more}\ncall: {}\n{}", names.join(" | "), rules.collect::<Result<String>>()?))
}
