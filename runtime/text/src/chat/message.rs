//! A message as templates see it, and readers for its fields.

use serde_json::{Map, Value};

pub type Message = Map<String, Value>;

pub fn new(role: &str, content: impl Into<Value>) -> Message {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// Empty unless the field is a string.
pub fn text<'a>(message: &'a Message, field: &str) -> &'a str {
    message.get(field).and_then(Value::as_str).unwrap_or_default()
}

pub fn role(message: &Message) -> &str {
    text(message, "role")
}

pub fn calls(message: &Message) -> &[Value] {
    message.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub fn calls_mut(message: &mut Message) -> impl Iterator<Item = &mut Message> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().filter_map(Value::as_object_mut)
}

/// Adds to the content in place, so that joining many messages takes linear time.
pub fn append(message: &mut Message, more: &str) {
    match message.entry("content").or_insert(Value::Null) {
        Value::String(content) => content.push_str(more),
        other => *other = more.into(),
    }
}
