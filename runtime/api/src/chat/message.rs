//! A message, and the form in which chat templates expect it.

use serde_json::{Map, Value, json};

use crate::body::JsonParser;
use crate::error::ApiError;

#[derive(Default)]
pub struct Message {
    pub role: String,
    pub content: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// Such as `name` and `tool_call_id`. They go to the template as they are.
    pub other_fields: Map<String, Value>,
}

/// The roles that Responses and Messages know. A chat completion may have any role that its template knows.
#[derive(Clone, Copy, PartialEq, serde::Deserialize, schemars::JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct ToolCall {
    #[schemars(with = "Option<String>")]
    pub id: Option<Value>,
    pub function: FunctionCall,
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct FunctionCall {
    pub name: String,
    /// JSON, as a string or as itself.
    #[serde(default)]
    pub arguments: Value,
}

impl Message {
    pub fn new(role: Role, content: String) -> Self {
        Self { role: <&str>::from(role).into(), content, ..Self::default() }
    }

    pub fn tool_result(call_id: String, content: String) -> Self {
        let other_fields = Map::from_iter([("tool_call_id".into(), call_id.into())]);
        Self { role: "tool".into(), content, other_fields, ..Self::default() }
    }

    /// The last message if it has this role, and otherwise a new one.
    pub fn turn_of(role: Role, messages: &mut Vec<Self>) -> &mut Self {
        let last = messages.pop_if(|last| last.is(role));
        messages.push_mut(last.unwrap_or_else(|| Self::new(role, String::new())))
    }

    pub fn is(&self, role: Role) -> bool {
        self.role == <&str>::from(role)
    }

    /// Adds a line to the content.
    pub fn add_text(&mut self, text: &str) {
        self.content.extend((!self.content.is_empty() && !text.is_empty()).then_some('\n'));
        self.content += text;
    }

    /// Empty fields are left out. Clients send them back with earlier replies, and a template would take them as set.
    pub(super) fn for_template(self, parser: &JsonParser) -> Result<Value, ApiError> {
        let mut fields = Map::from_iter([("role".into(), self.role.into()), ("content".into(), self.content.into())]);
        fields.extend(self.other_fields.into_iter().filter(|(_, value)| !value.is_null()));
        if !self.reasoning.is_empty() {
            fields.insert("reasoning".into(), self.reasoning.into());
        }
        if !self.tool_calls.is_empty() {
            let calls = self.tool_calls.into_iter().map(|call| call.for_template(parser));
            fields.insert("tool_calls".into(), calls.collect::<Result<_, _>>()?);
        }
        Ok(fields.into())
    }
}

impl ToolCall {
    fn for_template(self, parser: &JsonParser) -> Result<Value, ApiError> {
        let mut call = Value::Object(self.id.map(|id| ("id".into(), id)).into_iter().collect());
        (call["type"], call["function"]["name"]) = ("function".into(), self.function.name.into());
        // Templates expect parsed arguments. Invalid JSON, as from a truncated reply, stays a string.
        call["function"]["arguments"] = match self.function.arguments {
            Value::String(text) if !text.is_empty() => parser.embedded(&text)?.unwrap_or(text.into()),
            Value::String(_) | Value::Null => json!({}),
            parsed => parsed,
        };
        Ok(call)
    }
}
