//! Writes a constraint on the output as a grammar for llguidance.

use anyhow::Result;
use llguidance::api::TopLevelGrammar;
use serde_json::{Value, json};

use super::references::check_chains;
use crate::tools::Function;

/// The whitespace allowed in JSON: enough to indent, but bounded, so that a model cannot emit it for ever.
const WHITESPACE: &str = r"[ ]|\n[ \t]{0,24}";

pub enum Constraint<'a> {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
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
    pub fn new(constraint: Constraint) -> Result<Self> {
        let grammar = match constraint {
            Constraint::Schema(schema) => TopLevelGrammar::from_json_schema(prepare(schema)?),
            Constraint::Regex(pattern) => TopLevelGrammar::from_regex(&pattern),
            Constraint::Choice(choices) => {
                let literals: Vec<String> = choices.iter().map(|choice| json!(choice).to_string()).collect();
                TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", literals.join(" | ")))
            }
            Constraint::Calls { functions, parallel } => TopLevelGrammar::from_lark(calls(&functions, parallel)?),
        };
        Ok(Self(serde_json::to_string(&grammar)?))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn prepare(mut schema: Value) -> Result<Value> {
    check_chains(&schema)?;
    if let Some(fields) = schema.as_object_mut() {
        fields.entry("x-guidance").or_insert(json!({"whitespace_pattern": WHITESPACE}));
    }
    Ok(schema)
}

/// A Lark grammar for tool calls. Each function's schema is a separate `%json` rule, so its `$ref`s still resolve.
fn calls(functions: &[Function], parallel: bool) -> Result<String> {
    let more = if parallel { r#"("\n" call)*"# } else { "" };
    let names: Vec<String> = (0..functions.len()).map(|index| format!("call_{index}")).collect();
    let rules = functions.iter().zip(&names).map(|(function, rule)| {
        let head = json!(format!(r#"{{"name": {}, "arguments": "#, json!(function.name)));
        let mut schema = prepare(function.parameters.cloned().unwrap_or(json!({"additionalProperties": false})))?;
        schema["type"] = "object".into();
        Ok(format!("{rule}: {head} {rule}_arguments \"}}\"\n{rule}_arguments: %json {schema}\n"))
    });
    Ok(format!("start: call {more}\ncall: {}\n{}", names.join(" | "), rules.collect::<Result<String>>()?))
}
