//! Parses the parameters that ask for structured output: OpenAI's, vLLM's and TGI's.

use serde_json::{Value, json};
use shardwright_text::{Constraint, GrammarSource};

use crate::error::ApiError;
use crate::fields::{Fields, JsonParser};
use crate::limits;

/// A constraint on the output, with the name of its parameter for error messages.
#[derive(Debug)]
pub struct StructuredOutput {
    pub param: &'static str,
    pub source: GrammarSource,
}

impl StructuredOutput {
    /// Reads `response_format`, `structured_outputs` or a `guided_*` parameter. At most one may be given.
    pub fn in_openai(fields: &mut Fields) -> Result<Option<Self>, ApiError> {
        let mut all = Vec::from_iter(Self::in_format(fields, "response_format")?);
        let (mut structured, parser) = (fields.nested("structured_outputs")?, fields.parser.clone());
        for (kind, old_name) in [("json", "guided_json"), ("regex", "guided_regex"), ("choice", "guided_choice")] {
            for (param, value) in [(old_name, fields.take(old_name)?), ("structured_outputs", structured.take(kind)?)] {
                all.extend(value.map(|value| Self::parse(param, kind, value, &parser)).transpose()?);
            }
        }
        structured.finish()?;
        match &all[..] {
            [first, second, ..] => {
                Err(ApiError::invalid(second.param, format!("cannot be used with `{}`", first.param)))
            }
            _ => Ok(all.pop()),
        }
    }

    /// Reads an object such as `response_format`. OpenAI puts its schema in `json_schema`, and TGI in `value`.
    pub fn in_format(fields: &mut Fields, param: &'static str) -> Result<Option<Self>, ApiError> {
        if !fields.has(param) {
            return fields.take::<()>(param).map(|_| None);
        }
        let mut format = fields.nested(param)?;
        let (kind, value): (String, Option<Value>) = (format.require("type")?, format.take("value")?);
        let asked = match (kind.as_str(), value) {
            ("text", None) => None,
            ("json_object", None) => Some(("json", format.take("schema")?.unwrap_or(json!({"type": "object"})))),
            ("json_schema", None) => Some(("json", format.nested("json_schema")?.require("schema")?)),
            ("json_schema", Some(mut named)) if named["schema"].is_object() => Some(("json", named["schema"].take())),
            ("json" | "json_object" | "json_schema", Some(schema)) => Some(("json", schema)),
            ("regex", Some(pattern)) => Some(("regex", pattern)),
            _ => {
                return Err(
                    format.invalid("type", "must be text, json_object or json_schema, or json or regex with a `value`")
                );
            }
        };
        format.finish()?;
        asked.map(|(kind, value)| Self::parse(param, kind, value, &fields.parser)).transpose()
    }

    pub fn new(param: &'static str, constraint: Constraint) -> Result<Self, ApiError> {
        Ok(Self { param, source: GrammarSource::new(constraint).map_err(|error| ApiError::invalid(param, error))? })
    }

    fn parse(param: &'static str, kind: &str, value: Value, parser: &JsonParser) -> Result<Self, ApiError> {
        check_size(param, value.to_string().len())?;
        let (constraint, expected) = match kind {
            "regex" => (value.as_str().map(|pattern| Constraint::Regex(pattern.to_owned())), "a regex, as a string"),
            "choice" => {
                let choices = serde_json::from_value(value).ok().filter(|choices: &Vec<String>| !choices.is_empty());
                (choices.map(Constraint::Choice), "a list of strings")
            }
            _ => {
                let schema = if let Value::String(text) = &value { parser.embedded(text)? } else { Some(value) };
                (schema.filter(Value::is_object).map(Constraint::Schema), "a JSON schema, as an object")
            }
        };
        Self::new(param, constraint.ok_or_else(|| ApiError::invalid(param, format!("needs {expected}")))?)
    }
}

pub fn check_size(param: &str, bytes: usize) -> Result<(), ApiError> {
    let problem = || format!("has {bytes} bytes, and a grammar may have {}", limits::GRAMMAR_BYTES);
    if bytes > limits::GRAMMAR_BYTES { Err(ApiError::invalid(param, problem())) } else { Ok(()) }
}
