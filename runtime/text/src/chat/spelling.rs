//! Writes calls as text, in the format that the model's output is parsed in.
//!
//! The example and earlier calls both come from here, so an agent's next prompt repeats what the model wrote, and is
//! found in the prefix cache.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::parser::{CallTemplate, ToolFormat};
use crate::template::dumps;

pub fn example(format: ToolFormat) -> String {
    let CallTemplate { start, before_name, before_arguments, after_arguments, end, .. } = template(format);
    let (name, arguments) = match format {
        ToolFormat::Pythonic => return "[function_name(parameter_name=value)]".into(),
        ToolFormat::Hermes => ("its name", "{…}"),
        _ => ("function_name", "{…}"),
    };
    [start, before_name, name, before_arguments, arguments, after_arguments, end].concat()
}

/// The calls of one message.
pub fn calls(format: ToolFormat, calls: &[Value]) -> Result<String> {
    let CallTemplate { start, before_name, before_arguments, after_arguments, separator, end, .. } = template(format);
    let call = |call: &Value| {
        let Value::String(name) = &call["function"]["name"] else { bail!("a tool call must have a name") };
        let arguments = &call["function"]["arguments"];
        if format == ToolFormat::Pythonic
            && let Some(arguments) = arguments.as_object().filter(|all| all.keys().all(|key| is_identifier(key)))
        {
            return Ok(format!("{name}({})", join(arguments, |(key, value)| Ok(format!("{key}={}", python(value)?)))?));
        }
        let quoted = dumps(&name.as_str().into())?;
        Ok([before_name, &quoted[1..quoted.len() - 1], before_arguments, &dumps(arguments)?, after_arguments].concat())
    };
    Ok([start, &calls.iter().map(call).collect::<Result<Vec<_>>>()?.join(separator), end].concat())
}

/// Hermes's has no newlines within a call here, because the instructions were tuned without them.
fn template(format: ToolFormat) -> CallTemplate {
    match format.call_template() {
        own if format == ToolFormat::Hermes => {
            CallTemplate { start: "<tool_call>", separator: "</tool_call>\n<tool_call>", end: "</tool_call>", ..own }
        }
        own => own,
    }
}

fn is_identifier(key: &str) -> bool {
    key.starts_with(|first: char| !first.is_ascii_digit()) && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn python(value: &Value) -> Result<String> {
    Ok(match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Array(items) => format!("[{}]", join(items, python)?),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, _)| Ok(format!("{}: {}", Value::from(key.as_str()), python(value)?));
            format!("{{{}}}", join(entries, entry)?)
        }
        Value::Number(_) | Value::String(_) => dumps(value)?,
    })
}

fn join<T>(items: impl IntoIterator<Item = T>, write: impl Fn(T) -> Result<String>) -> Result<String> {
    Ok(items.into_iter().map(write).collect::<Result<Vec<_>>>()?.join(", "))
}
