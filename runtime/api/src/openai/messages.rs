//! Validates a chat's messages, and converts them to the form that chat templates expect.

use serde_json::{Value, json};
use shardwright_text::Conversation;

use crate::error::ApiError;
use crate::fields::{Fields, JsonParser};
use crate::limits;

pub fn conversation(fields: &mut Fields) -> Result<Conversation, ApiError> {
    let mut messages: Vec<Value> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    for (index, message) in messages.iter_mut().enumerate() {
        normalise(message, index, &fields.parser)?;
    }
    let continue_final_message = fields.flag("continue_final_message")?;
    let add_generation_prompt = fields.take("add_generation_prompt")?.unwrap_or(!continue_final_message);
    if continue_final_message && add_generation_prompt {
        return Err(ApiError::invalid("continue_final_message", "cannot be used with `add_generation_prompt`"));
    }
    let (tools, variables) =
        (fields.list("tools", limits::TOOLS)?, fields.take("chat_template_kwargs")?.unwrap_or_default());
    Ok(Conversation { messages, tools, add_generation_prompt, continue_final_message, variables })
}

fn normalise(message: &mut Value, index: usize, parser: &JsonParser) -> Result<(), ApiError> {
    let refuse = |field: &str, problem: &str| ApiError::invalid(&format!("messages[{index}].{field}"), problem);
    let no_role = || refuse("role", "must be a string");
    let fields = message.as_object_mut().ok_or_else(no_role)?;
    // Clients send earlier replies back with empty fields, which a template would treat as present.
    fields.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    let is_assistant = fields.get("role").and_then(Value::as_str).ok_or_else(no_role)? == "assistant";
    let text = fields.get("content").map_or(is_assistant.then(String::new), text_of);
    let text = text.ok_or_else(|| refuse("content", "must be a string, or a list of text parts"))?;
    fields.insert("content".into(), text.into());

    let bad_calls = || refuse("tool_calls", "must be a list of calls, each with a `function` that has a `name`");
    let Some(calls) = fields.get_mut("tool_calls") else { return Ok(()) };
    for call in calls.as_array_mut().ok_or_else(bad_calls)? {
        let function =
            call.get_mut("function").filter(|function| function["name"].is_string()).ok_or_else(bad_calls)?;
        // Templates expect parsed arguments. Invalid JSON, as from a truncated reply, stays a string.
        let parsed = match &function["arguments"] {
            Value::String(text) if !text.is_empty() => parser.embedded(text)?,
            Value::String(_) | Value::Null => Some(json!({})),
            _ => None,
        };
        if let Some(arguments) = parsed {
            function["arguments"] = arguments;
        }
    }
    Ok(())
}

fn text_of(content: &Value) -> Option<String> {
    let Value::Array(parts) = content else { return content.as_str().map(str::to_owned) };
    let texts = parts.iter().map(|part| match part["type"].as_str()? {
        kind @ ("text" | "refusal") => part[kind].as_str(),
        _ => None,
    });
    Some(texts.collect::<Option<Vec<_>>>()?.join("\n"))
}
