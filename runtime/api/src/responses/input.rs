//! Turns a response's input items into a chat's messages.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::tools::{custom_arguments, qualified_name};
use crate::body::{StringOr, optional_type};
use crate::chat::{FunctionCall, Message, Role, ToolCall};
use crate::error::ApiError;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum InputItem {
    #[serde(alias = "")]
    #[schemars(transform = optional_type)]
    Message {
        role: Role,
        content: Texts,
    },
    /// Its `content` is used, or else its `summary`.
    Reasoning {
        content: Option<Vec<TextPart>>,
        summary: Option<Vec<TextPart>>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    FunctionCallOutput {
        call_id: String,
        output: Texts,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    CustomToolCallOutput {
        call_id: String,
        output: Texts,
    },
    /// Refused, since nothing is stored.
    ItemReference {},
}

type Texts = StringOr<Vec<TextPart>>;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum TextPart {
    Text { text: String },
    InputText { text: String },
    OutputText { text: String },
    ReasoningText { text: String },
    SummaryText { text: String },
    Refusal { refusal: String },
}

pub fn messages(instructions: Option<String>, input: StringOr<Vec<InputItem>>) -> Result<Vec<Message>, ApiError> {
    let items = input.into_list(|text| InputItem::Message { role: Role::User, content: StringOr::String(text) });
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut all = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    // A reply's thought, text and calls are separate items, and go back into one message.
    for (at, item) in items.into_iter().enumerate() {
        match item {
            InputItem::Message { role: Role::Assistant, content } => {
                Message::turn_of(Role::Assistant, &mut all).add_text(&text_of(content));
            }
            InputItem::Message { role, content } => all.push(Message::new(role, text_of(content))),
            InputItem::Reasoning { content, summary } => {
                let parts = content.filter(|parts| !parts.is_empty()).or(summary).unwrap_or_default();
                if !parts.is_empty() {
                    Message::turn_of(Role::Assistant, &mut all).reasoning += &text_of(StringOr::Other(parts));
                }
            }
            InputItem::FunctionCall { call_id, name, namespace, arguments } => {
                add_call(&mut all, call_id, qualified_name(namespace.as_deref(), &name), arguments.into());
            }
            InputItem::CustomToolCall { call_id, name, namespace, input } => {
                add_call(&mut all, call_id, qualified_name(namespace.as_deref(), &name), custom_arguments(input));
            }
            InputItem::FunctionCallOutput { call_id, output } | InputItem::CustomToolCallOutput { call_id, output } => {
                all.push(Message::tool_result(call_id, text_of(output)))
            }
            InputItem::ItemReference {} => return Err(not_stored(&format!("input[{at}]"))),
        }
    }
    Ok(all)
}

fn add_call(messages: &mut Vec<Message>, id: String, name: String, arguments: Value) {
    let call = ToolCall { id: Some(id.into()), function: FunctionCall { name, arguments } };
    Message::turn_of(Role::Assistant, messages).tool_calls.push(call);
}

pub fn not_stored(param: &str) -> ApiError {
    ApiError::invalid(param, "is not supported: this server stores nothing, so send the whole conversation as `input`")
}

fn text_of(content: Texts) -> String {
    let texts = content.into_list(|text| TextPart::Text { text }).into_iter().map(|part| match part {
        TextPart::Text { text }
        | TextPart::InputText { text }
        | TextPart::OutputText { text }
        | TextPart::ReasoningText { text }
        | TextPart::SummaryText { text }
        | TextPart::Refusal { refusal: text } => text,
    });
    Vec::from_iter(texts).join("\n")
}
