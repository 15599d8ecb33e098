//! Turns Anthropic's messages, which are lists of blocks, into a chat's.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardwright_protocol::without_billing_header;

use crate::body::StringOr;
use crate::chat::{FunctionCall, Message, Role, ToolCall};
use crate::error::ApiError;

#[derive(Deserialize, JsonSchema)]
pub struct InputMessage {
    role: Role,
    content: StringOr<Vec<InputBlock>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    /// Left out, since only Anthropic can read it.
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Texts>,
        is_error: Option<bool>,
    },
}

pub type Texts = StringOr<Vec<TextBlock>>;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum TextBlock {
    Text {
        text: String,
    },
    /// Becomes the name. The model is shown all tools from the start.
    ToolReference {
        tool_name: String,
    },
}

pub fn messages(system: Option<Texts>, given: Vec<InputMessage>) -> Result<Vec<Message>, ApiError> {
    if given.is_empty() {
        return Err(ApiError::invalid("messages", "must not be empty"));
    }
    let parts = Vec::from_iter(texts(system));
    let system = Vec::from_iter(parts.iter().map(|text| without_billing_header(text)).filter(|text| !text.is_empty()));
    let mut all = Vec::from_iter((!system.is_empty()).then(|| Message::new(Role::System, system.join("\n"))));
    for (at, InputMessage { role, content }) in given.into_iter().enumerate() {
        for (index, block) in content.into_list(|text| InputBlock::Text { text }).into_iter().enumerate() {
            if block.role().is_some_and(|own| own != role) {
                let problem = format!("is not allowed in a message of the role `{}`", <&str>::from(role));
                return Err(ApiError::invalid(&format!("messages[{at}].content[{index}].type"), problem));
            }
            block.add_to(&mut all, role);
        }
    }
    Ok(all)
}

impl InputBlock {
    /// The only role that may have it.
    fn role(&self) -> Option<Role> {
        match self {
            Self::Text { .. } => None,
            Self::Thinking { .. } | Self::RedactedThinking {} | Self::ToolUse { .. } => Some(Role::Assistant),
            Self::ToolResult { .. } => Some(Role::User),
        }
    }

    /// As at Anthropic, messages of one role in a row are one turn.
    fn add_to(self, messages: &mut Vec<Message>, role: Role) {
        match self {
            Self::Text { text } => Message::turn_of(role, messages).add_text(&text),
            Self::Thinking { thinking } => Message::turn_of(role, messages).reasoning += &thinking,
            Self::RedactedThinking {} => {}
            Self::ToolUse { id, name, input } => {
                let call = ToolCall { id: Some(id.into()), function: FunctionCall { name, arguments: input.into() } };
                Message::turn_of(role, messages).tool_calls.push(call);
            }
            Self::ToolResult { tool_use_id, content, is_error } => {
                // No template has a place for `is_error`.
                let label = if is_error == Some(true) { "Error: " } else { "" };
                let text = label.to_owned() + &Vec::from_iter(texts(content)).join("\n");
                messages.push(Message::tool_result(tool_use_id, text));
            }
        }
    }
}

fn texts(given: Option<Texts>) -> impl Iterator<Item = String> {
    let blocks = given.into_iter().flat_map(|given| given.into_list(|text| TextBlock::Text { text }));
    blocks.map(|(TextBlock::Text { text } | TextBlock::ToolReference { tool_name: text })| text)
}
