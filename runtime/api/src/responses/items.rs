//! A response's output items, and the events that stream one.

use schemars::JsonSchema;
use serde::Serialize;

use super::tools::{ClientTool, ClientTools, custom_input};
use crate::blocks::{Block, BlockKind};
use crate::json_writer::Text;

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        content: Vec<OutputPart>,
        summary: [(); 0],
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        arguments: Text,
    },
    CustomToolCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<String>,
        input: Text,
    },
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    ReasoningText { text: Text },
    OutputText { text: Text, annotations: [(); 0], logprobs: [(); 0] },
}

/// Which item an event is about.
#[derive(Clone, Serialize, JsonSchema)]
#[schemars(inline)]
pub struct ItemPosition {
    pub item_id: String,
    pub output_index: usize,
}

/// An item has one part, so its `content_index` is 0.
#[derive(Serialize, JsonSchema, strum::IntoStaticStr)]
#[serde(tag = "type")]
pub enum ItemEvent {
    #[serde(rename = "response.output_item.added")]
    #[strum(serialize = "response.output_item.added")]
    ItemAdded { item: OutputItem },
    #[serde(rename = "response.content_part.added")]
    #[strum(serialize = "response.content_part.added")]
    PartAdded { content_index: usize, part: OutputPart },
    #[serde(rename = "response.reasoning_text.delta")]
    #[strum(serialize = "response.reasoning_text.delta")]
    ReasoningDelta { content_index: usize, delta: Text },
    #[serde(rename = "response.reasoning_text.done")]
    #[strum(serialize = "response.reasoning_text.done")]
    ReasoningDone { content_index: usize, text: Text },
    #[serde(rename = "response.output_text.delta")]
    #[strum(serialize = "response.output_text.delta")]
    TextDelta { content_index: usize, delta: Text, logprobs: [(); 0] },
    #[serde(rename = "response.output_text.done")]
    #[strum(serialize = "response.output_text.done")]
    TextDone { content_index: usize, text: Text, logprobs: [(); 0] },
    #[serde(rename = "response.function_call_arguments.delta")]
    #[strum(serialize = "response.function_call_arguments.delta")]
    ArgumentsDelta { delta: Text },
    #[serde(rename = "response.function_call_arguments.done")]
    #[strum(serialize = "response.function_call_arguments.done")]
    ArgumentsDone { name: String, arguments: Text },
    #[serde(rename = "response.custom_tool_call_input.delta")]
    #[strum(serialize = "response.custom_tool_call_input.delta")]
    InputDelta { delta: Text },
    #[serde(rename = "response.custom_tool_call_input.done")]
    #[strum(serialize = "response.custom_tool_call_input.done")]
    InputDone { input: Text },
    #[serde(rename = "response.content_part.done")]
    #[strum(serialize = "response.content_part.done")]
    PartDone { content_index: usize, part: OutputPart },
    #[serde(rename = "response.output_item.done")]
    #[strum(serialize = "response.output_item.done")]
    ItemDone { item: OutputItem },
}

impl OutputItem {
    pub fn id_prefix(kind: &BlockKind) -> &'static str {
        match kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call { .. } => "fc",
        }
    }

    pub fn new(id: String, status: Status, Block { kind, text }: Block, tools: &ClientTools) -> Self {
        match kind {
            BlockKind::Reasoning => Self::Reasoning {
                id,
                status,
                content: vec![OutputPart::ReasoningText { text: text.into() }],
                summary: [],
            },
            BlockKind::Text => {
                let content = vec![OutputPart::OutputText { text: text.into(), annotations: [], logprobs: [] }];
                Self::Message { id, status, role: "assistant", content }
            }
            BlockKind::Call { id: call_id, name } => match tools.get(&name) {
                ClientTool { namespace, name, is_custom: true } => {
                    Self::CustomToolCall { id, status, call_id, name, namespace, input: custom_input(text).into() }
                }
                ClientTool { namespace, name, .. } => {
                    Self::FunctionCall { id, status, call_id, name, namespace, arguments: text.into() }
                }
            },
        }
    }

    /// An item is announced without its part, which follows.
    pub fn start_events(mut self) -> Vec<ItemEvent> {
        let part = match &mut self {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => content.pop(),
            Self::FunctionCall { .. } | Self::CustomToolCall { .. } => None,
        };
        let part = part.map(|part| ItemEvent::PartAdded { content_index: 0, part });
        [ItemEvent::ItemAdded { item: self }].into_iter().chain(part).collect()
    }

    pub fn end_events(&self) -> Vec<ItemEvent> {
        let mut events = match self.clone() {
            Self::Reasoning { content, .. } | Self::Message { content, .. } => {
                content.into_iter().flat_map(OutputPart::end_events).collect()
            }
            Self::FunctionCall { name, arguments, .. } => vec![ItemEvent::ArgumentsDone { name, arguments }],
            Self::CustomToolCall { input, .. } => {
                vec![ItemEvent::InputDelta { delta: input.clone() }, ItemEvent::InputDone { input }]
            }
        };
        events.push(ItemEvent::ItemDone { item: self.clone() });
        events
    }
}

impl OutputPart {
    fn end_events(self) -> [ItemEvent; 2] {
        let text = match self.clone() {
            Self::ReasoningText { text } => ItemEvent::ReasoningDone { content_index: 0, text },
            Self::OutputText { text, .. } => ItemEvent::TextDone { content_index: 0, text, logprobs: [] },
        };
        [text, ItemEvent::PartDone { content_index: 0, part: self }]
    }
}

impl ItemEvent {
    /// A custom tool's input is sent whole, at its end.
    pub fn delta(kind: &BlockKind, delta: Text, tools: &ClientTools) -> Option<Self> {
        match kind {
            BlockKind::Reasoning => Some(Self::ReasoningDelta { content_index: 0, delta }),
            BlockKind::Text => Some(Self::TextDelta { content_index: 0, delta, logprobs: [] }),
            BlockKind::Call { name, .. } => (!tools.get(name).is_custom).then_some(Self::ArgumentsDelta { delta }),
        }
    }
}
