//! The conversation of a chat completion: its messages and its tools.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::body::{List, StringOr, is_media, only_text};
use crate::chat::{ChatRequest, Ending, Message, ReasoningEffort, ThinkingFields, Tool, ToolCall, ToolChoice, Tools};
use crate::error::ApiError;
use crate::limits;

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct ConversationFields {
    messages: Vec<ChatMessage>,
    #[schemars(with = "Option<List<ChatTool, { limits::TOOLS }>>")]
    tools: Option<List<Value, { limits::TOOLS }>>,
    tool_choice: Option<StringOr<NamedToolChoice, ToolMode>>,
    /// True by default.
    parallel_tool_calls: Option<bool>,
    /// `none` turns thinking off, and any other turns it on. A template that knows of efforts is told which.
    reasoning_effort: Option<ReasoningEffort>,
    /// For a template that reads it.
    verbosity: Option<String>,
    /// For a template that reads them.
    documents: Option<Vec<Map<String, Value>>>,
    /// True by default, unless the final message is continued.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `role`")]
struct ChatMessage {
    role: String,
    content: Option<StringOr<Vec<ChatContentPart>>>,
    /// An earlier reply's thoughts.
    #[schemars(with = "Option<String>")]
    reasoning: Option<Value>,
    /// An older name for `reasoning`.
    #[schemars(with = "Option<String>")]
    reasoning_content: Option<Value>,
    tool_calls: Option<Vec<ToolCall>>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
enum ChatContentPart {
    Text { text: String },
    InputText { text: String },
    OutputText { text: String },
    Refusal { refusal: String },
    Thinking { thinking: String },
}

// These two only describe a tool, which the template gets as it was sent.
#[derive(JsonSchema)]
#[schemars(tag = "type", rename_all = "snake_case")]
#[expect(dead_code)]
enum ChatTool {
    Function { function: FunctionDefinition },
}

#[derive(JsonSchema)]
#[expect(dead_code)]
struct FunctionDefinition {
    name: String,
    description: Option<String>,
    /// A JSON schema.
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolMode {
    None,
    Auto,
    Required,
    /// A function's name, as TGI takes it.
    #[serde(untagged)]
    Name(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "none, auto, required, or a function by its name")]
struct NamedToolChoice {
    function: FunctionName,
}

#[derive(Deserialize, JsonSchema)]
struct FunctionName {
    name: String,
}

impl From<ToolMode> for ToolChoice {
    fn from(mode: ToolMode) -> Self {
        match mode {
            ToolMode::None => Self::None,
            ToolMode::Auto => Self::Auto,
            ToolMode::Required => Self::Required,
            ToolMode::Name(name) => Self::Named(name),
        }
    }
}

impl ConversationFields {
    pub fn into_chat(self, thinking: ThinkingFields) -> Result<ChatRequest, ApiError> {
        let ending = match (self.continue_final_message.unwrap_or(false), self.add_generation_prompt) {
            (true, Some(true)) => {
                return Err(ApiError::invalid("continue_final_message", "cannot be used with `add_generation_prompt`"));
            }
            (true, _) => Ending::Continued,
            (false, Some(false)) => Ending::Nothing,
            (false, _) => Ending::GenerationPrompt,
        };
        let tools = Tools {
            all: self.tools.unwrap_or_default().0.into_iter().map(Tool::verbatim).collect(),
            choice: match self.tool_choice {
                None => ToolChoice::Auto,
                Some(StringOr::String(mode)) => mode.into(),
                Some(StringOr::Other(named)) => ToolChoice::Named(named.function.name),
            },
            parallel: self.parallel_tool_calls.unwrap_or(true),
        };
        let (thinking, mut variables) = thinking.check(self.reasoning_effort)?;
        variables.extend(self.documents.map(|documents| ("documents".into(), documents.into())));
        variables.extend(self.verbosity.map(|verbosity| ("verbosity".into(), verbosity.into())));
        let messages = self.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?;
        Ok(ChatRequest {
            param: "messages",
            messages,
            has_free_roles: false,
            ending,
            tools,
            format: None,
            thinking,
            variables,
        })
    }
}

fn message((at, given): (usize, ChatMessage)) -> Result<Message, ApiError> {
    let ChatMessage { role, content, reasoning, reasoning_content, tool_calls, other_fields } = given;
    let is_given = |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
    if let Some((name, _)) = other_fields.iter().find(|(name, value)| is_media(name) && is_given(value)) {
        return Err(ApiError::invalid(&format!("messages[{at}].{name}"), only_text(name)));
    }
    if content.is_none() && role != "assistant" {
        return Err(ApiError::invalid(&format!("messages[{at}].content"), "must be a string, or a list of text parts"));
    }
    let mut thoughts =
        [reasoning, reasoning_content].into_iter().flatten().filter_map(|own| String::deserialize(own).ok());
    let (mut texts, mut reasoning) = (Vec::new(), thoughts.find(|text| !text.is_empty()).unwrap_or_default());
    for part in content.into_iter().flat_map(|content| content.into_list(|text| ChatContentPart::Text { text })) {
        match part {
            ChatContentPart::Text { text }
            | ChatContentPart::InputText { text }
            | ChatContentPart::OutputText { text }
            | ChatContentPart::Refusal { refusal: text } => texts.push(text),
            ChatContentPart::Thinking { thinking } => reasoning += &thinking,
        }
    }
    Ok(Message { role, content: texts.join("\n"), reasoning, tool_calls: tool_calls.unwrap_or_default(), other_fields })
}
