//! Pieces of llguidance's Lark syntax.

use anyhow::Result;
use serde_json::{Value, json};

use super::schema;
use crate::parser::Function;

pub fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that DEL must be escaped too.
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// A function's arguments. Each schema is a `%json` of its own, so its `$ref`s still resolve.
pub fn arguments(function: &Function) -> Result<String> {
    Ok(format!("%json {}", object_schema(function)?))
}

/// The same, but a keyword that cannot be enforced is ignored, and `oneOf` may be taken as `anyOf`.
pub fn lenient_arguments(function: &Function) -> String {
    let Ok(mut schema) = object_schema(function) else { return any_object() };
    schema["x-guidance"] = json!({"whitespace_pattern": schema::WHITESPACE, "lenient": true});
    format!("%json {schema}")
}

pub fn any_object() -> String {
    format!("%json {}", json!({"type": "object", "x-guidance": {"whitespace_pattern": schema::WHITESPACE}}))
}

fn object_schema(function: &Function) -> Result<Value> {
    let mut schema = schema::prepare(function.parameters.unwrap_or(&json!({"additionalProperties": false})))?;
    schema["type"] = "object".into();
    Ok(schema)
}
