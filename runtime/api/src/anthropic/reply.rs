//! Anthropic's replies and stream events.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use shardwright_engine::FinishReason;

use crate::blocks::{Block, BlockEvent, BlockKind, Blocks};
use crate::choice::{CompletionOutput, StopReason};
use crate::generation::Usage;
use crate::ids;
use crate::json_writer::{Array, Text};

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    pub input_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Array<ContentBlock>,
    #[serde(flatten)]
    stop: MessageStop,
    usage: MessageUsage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock {
    Text {
        text: Text,
    },
    Thinking {
        thinking: Text,
        /// Random, and never checked. Clients drop a block that has none.
        signature: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// Arguments that are broken or were cut off come as `{"INVALID_JSON": TEXT}`.
        #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
        input: Box<RawValue>,
    },
}

#[derive(Default, Serialize, JsonSchema)]
pub struct MessageStop {
    stop_reason: Option<MessageStopReason>,
    stop_sequence: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MessageStopReason {
    EndTurn,
    MaxTokens,
    ModelContextWindowExceeded,
    StopSequence,
    ToolUse,
}

#[derive(Serialize, JsonSchema)]
pub struct MessageUsage {
    /// Without those that were read from the cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
}

#[derive(Serialize, JsonSchema)]
struct OutputTokensDetails {
    thinking_tokens: usize,
}

#[derive(Serialize, JsonSchema, strum::IntoStaticStr)]
#[serde(tag = "type", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MessageEvent {
    MessageStart { message: MessageReply },
    ContentBlockStart { index: usize, content_block: ContentBlock },
    ContentBlockDelta { index: usize, delta: BlockDelta },
    ContentBlockStop { index: usize },
    MessageDelta { delta: MessageStop, usage: MessageUsage },
    MessageStop,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "text_delta")]
    Text { text: Text },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: Text },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: Text },
}

pub struct Reply {
    id: String,
    model: String,
    max_tokens: usize,
    blocks: Blocks,
    /// Of the block that is being streamed.
    index: usize,
}

impl Reply {
    pub fn new(id: &str, model: &str, max_tokens: usize) -> Self {
        Self { id: format!("msg_{id}"), model: model.into(), max_tokens, blocks: Blocks::default(), index: 0 }
    }

    pub fn whole(mut self, mut output: CompletionOutput, usage: Usage) -> MessageReply {
        let events = self.blocks.push(std::mem::take(&mut output.deltas), true).into_iter();
        let blocks = events.filter_map(|event| match event {
            BlockEvent::Stop { block, .. } => Some(ContentBlock::new(block, ids::random())),
            _ => None,
        });
        self.message(Array::new(blocks), self.stop(output, usage), usage)
    }

    pub fn events(&mut self, mut output: CompletionOutput, usage: Usage) -> Vec<MessageEvent> {
        let start = output.prefill_output.as_ref().map(|_| self.message(Array::new([]), MessageStop::default(), usage));
        let mut events = Vec::from_iter(start.map(|message| MessageEvent::MessageStart { message }));
        for event in self.blocks.push(std::mem::take(&mut output.deltas), output.finish.is_some()) {
            let index = self.index;
            let delta = |delta| MessageEvent::ContentBlockDelta { index, delta };
            match event {
                BlockEvent::Start(kind) => {
                    let content_block = ContentBlock::new(Block { kind, text: String::new() }, String::new());
                    events.push(MessageEvent::ContentBlockStart { index, content_block });
                }
                BlockEvent::More(kind, text) => events.push(delta(match kind {
                    BlockKind::Reasoning => BlockDelta::Thinking { thinking: text.into() },
                    BlockKind::Text => BlockDelta::Text { text: text.into() },
                    BlockKind::Call { .. } => BlockDelta::InputJson { partial_json: text.into() },
                })),
                BlockEvent::Stop { block, .. } => {
                    let signature = (block.kind == BlockKind::Reasoning).then(ids::random);
                    events.extend(signature.map(|signature| delta(BlockDelta::Signature { signature })));
                    events.push(MessageEvent::ContentBlockStop { index });
                    self.index += 1;
                }
            }
        }
        if output.finish.is_some() {
            let last = MessageEvent::MessageDelta { delta: self.stop(output, usage), usage: usage.into() };
            events.extend([last, MessageEvent::MessageStop]);
        }
        events
    }

    fn message(&self, content: Array<ContentBlock>, stop: MessageStop, usage: Usage) -> MessageReply {
        let (id, model) = (self.id.clone(), self.model.clone());
        MessageReply { id, r#type: "message", role: "assistant", model, content, stop, usage: usage.into() }
    }

    fn stop(&self, output: CompletionOutput, usage: Usage) -> MessageStop {
        let (reason, stop_sequence) = match (output.finish, output.stop_reason) {
            (Some(FinishReason::Length), _) if usage.completion_tokens < self.max_tokens => {
                (MessageStopReason::ModelContextWindowExceeded, None)
            }
            (Some(FinishReason::Length), _) => (MessageStopReason::MaxTokens, None),
            (_, Some(StopReason::String(stop))) => (MessageStopReason::StopSequence, Some(stop)),
            _ if self.blocks.has_calls => (MessageStopReason::ToolUse, None),
            _ => (MessageStopReason::EndTurn, None),
        };
        MessageStop { stop_reason: Some(reason), stop_sequence }
    }
}

impl ContentBlock {
    fn new(Block { kind, text }: Block, signature: String) -> Self {
        match kind {
            BlockKind::Reasoning => Self::Thinking { thinking: text.into(), signature },
            BlockKind::Text => Self::Text { text: text.into() },
            BlockKind::Call { id, name } => Self::ToolUse { id, name, input: input_of(text) },
        }
    }
}

/// An empty object in place of broken arguments would have the tool run as if all were well.
fn input_of(arguments: String) -> Box<RawValue> {
    let object = match serde_json::from_str::<&RawValue>(&arguments) {
        Ok(valid) if valid.get().starts_with('{') => return valid.to_owned(),
        _ if arguments.is_empty() => json!({}),
        _ => json!({"INVALID_JSON": arguments}),
    };
    to_raw_value(&object).unwrap_or_default()
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        Self {
            input_tokens: usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            output_tokens_details: OutputTokensDetails { thinking_tokens: usage.reasoning_tokens },
        }
    }
}
