//! The response object, and the stream of events that builds it.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use shardwright_engine::{FinishReason, Reservation, Sampling};

use super::items::{ItemEvent, ItemPosition, OutputItem, Status};
use super::tools::ClientTools;
use crate::blocks::{Block, BlockEvent, Blocks};
use crate::body::Body;
use crate::choice::CompletionOutput;
use crate::error::ApiError;
use crate::generation::Usage;
use crate::ids;
use crate::json_writer::Array;
use crate::openai::CompletionTokensDetails;

/// The settings are kept, and a stream's first token may bring three events that repeat them, in buffers that double.
const SETTINGS_COPIES: usize = 8;

#[derive(Serialize, JsonSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    completed_at: Option<i64>,
    model: String,
    status: Status,
    error: Option<ResponseError>,
    incomplete_details: Option<IncompleteDetails>,
    output: Array<OutputItem>,
    usage: Option<ResponseUsage>,
    temperature: f32,
    top_p: f32,
    store: bool,
    background: bool,
    previous_response_id: (),
    #[serde(flatten)]
    settings: Arc<Settings>,
}

#[derive(Serialize, JsonSchema)]
struct ResponseError {
    code: &'static str,
    message: String,
}

#[derive(Serialize, JsonSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens: usize,
    output_tokens_details: CompletionTokensDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputTokensDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

/// The fields of a request that its response repeats.
#[derive(Serialize, JsonSchema)]
pub struct Settings {
    instructions: Box<RawValue>,
    max_output_tokens: Box<RawValue>,
    metadata: Box<RawValue>,
    parallel_tool_calls: Box<RawValue>,
    reasoning: Box<RawValue>,
    text: Box<RawValue>,
    tool_choice: Box<RawValue>,
    tools: Box<RawValue>,
    truncation: Box<RawValue>,
}

impl Settings {
    pub fn of(body: &Body, memory: &Reservation) -> Result<Self, ApiError> {
        let given = |name: &str, default: Value| {
            let text = to_raw_value(body.get(name).unwrap_or(&default)).map_err(ApiError::internal)?;
            memory.grow(SETTINGS_COPIES * text.get().len()).map(|()| text).map_err(ApiError::from)
        };
        Ok(Self {
            instructions: given("instructions", Value::Null)?,
            max_output_tokens: given("max_output_tokens", Value::Null)?,
            metadata: given("metadata", json!({}))?,
            parallel_tool_calls: given("parallel_tool_calls", json!(true))?,
            reasoning: given("reasoning", Value::Null)?,
            text: given("text", json!({"format": {"type": "text"}}))?,
            tool_choice: given("tool_choice", json!("auto"))?,
            tools: given("tools", json!([]))?,
            truncation: given("truncation", json!("disabled"))?,
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseEvent {
    #[serde(flatten)]
    content: EventContent,
    sequence_number: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EventContent {
    /// The `type` is `response.created`, or `response.` and its status.
    OfResponse { r#type: &'static str, response: ResponseObject },
    OfItem {
        #[serde(flatten)]
        event: ItemEvent,
        #[serde(flatten)]
        position: ItemPosition,
    },
}

impl ResponseEvent {
    pub fn name(&self) -> &'static str {
        match &self.content {
            EventContent::OfResponse { r#type, .. } => r#type,
            EventContent::OfItem { event, .. } => event.into(),
        }
    }
}

pub struct Reply {
    id: String,
    model: String,
    created_at: i64,
    settings: Arc<Settings>,
    sampling: Sampling,
    tools: ClientTools,
    blocks: Blocks,
    /// Those that are done.
    items: Vec<OutputItem>,
    open_item_id: String,
    sent_events: usize,
}

impl Reply {
    pub fn new(id: &str, model: &str, settings: Settings, sampling: Sampling, tools: ClientTools) -> Self {
        Self {
            id: format!("resp_{id}"),
            model: model.into(),
            created_at: chrono::Utc::now().timestamp(),
            settings: settings.into(),
            sampling,
            tools,
            blocks: Blocks::default(),
            items: Vec::new(),
            open_item_id: String::new(),
            sent_events: 0,
        }
    }

    pub fn whole(mut self, output: CompletionOutput, usage: Usage) -> ResponseObject {
        let status = status_of(output.finish);
        self.blocks.push(output.deltas, true).into_iter().for_each(|event| drop(self.follow(event, status)));
        self.response(status, Some(usage))
    }

    pub fn events(&mut self, output: Result<CompletionOutput, ApiError>, usage: Usage) -> Vec<ResponseEvent> {
        let mut all = Vec::new();
        if self.sent_events == 0 {
            let start = |r#type| EventContent::OfResponse { r#type, response: self.response(Status::InProgress, None) };
            all.extend(["response.created", "response.in_progress"].map(start));
        }
        match output {
            Ok(CompletionOutput { deltas, finish, .. }) => {
                let status = status_of(finish);
                for event in self.blocks.push(deltas, finish.is_some()) {
                    all.extend(self.follow(event, status));
                }
                let r#type =
                    if finish == Some(FinishReason::Length) { "response.incomplete" } else { "response.completed" };
                all.extend(
                    finish.map(|_| EventContent::OfResponse { r#type, response: self.response(status, Some(usage)) }),
                );
            }
            Err(error) => {
                let error = Some(ResponseError { code: error.responses_code(), message: error.to_string() });
                let response = ResponseObject { error, ..self.response(Status::Failed, Some(usage)) };
                all.push(EventContent::OfResponse { r#type: "response.failed", response });
            }
        }
        let numbers = self.sent_events..;
        self.sent_events += all.len();
        all.into_iter()
            .zip(numbers)
            .map(|(content, sequence_number)| ResponseEvent { content, sequence_number })
            .collect()
    }

    /// `status` is that of the response, if it ends here.
    fn follow(&mut self, event: BlockEvent, status: Status) -> Vec<EventContent> {
        let output_index = self.items.len();
        let events = match event {
            BlockEvent::Start(kind) => {
                self.open_item_id = format!("{}_{}", OutputItem::id_prefix(&kind), ids::random());
                self.item(Status::InProgress, Block { kind, text: String::new() }).start_events()
            }
            BlockEvent::More(kind, text) => Vec::from_iter(ItemEvent::delta(&kind, text.into(), &self.tools)),
            BlockEvent::Stop { block, is_last } => {
                let item = self.item(if is_last { status } else { Status::Completed }, block);
                self.items.push_mut(item).end_events()
            }
        };
        let position = ItemPosition { item_id: self.open_item_id.clone(), output_index };
        events.into_iter().map(|event| EventContent::OfItem { event, position: position.clone() }).collect()
    }

    fn item(&self, status: Status, block: Block) -> OutputItem {
        OutputItem::new(self.open_item_id.clone(), status, block, &self.tools)
    }

    /// Takes the items. There are none at the start, and the end needs them last.
    fn response(&mut self, status: Status, usage: Option<Usage>) -> ResponseObject {
        let usage = usage.map(|usage| ResponseUsage {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputTokensDetails { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: CompletionTokensDetails { reasoning_tokens: usage.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
        });
        let is_cut_off = matches!(status, Status::Incomplete);
        ResponseObject {
            id: self.id.clone(),
            object: "response",
            created_at: self.created_at,
            completed_at: matches!(status, Status::Completed).then(|| chrono::Utc::now().timestamp()),
            model: self.model.clone(),
            status,
            error: None,
            incomplete_details: is_cut_off.then_some(IncompleteDetails { reason: "max_output_tokens" }),
            output: Array::new(std::mem::take(&mut self.items)),
            usage,
            temperature: self.sampling.temperature,
            top_p: self.sampling.top_p,
            store: false,
            background: false,
            previous_response_id: (),
            settings: self.settings.clone(),
        }
    }
}

fn status_of(finish: Option<FinishReason>) -> Status {
    match finish {
        None => Status::InProgress,
        Some(FinishReason::Length) => Status::Incomplete,
        Some(_) => Status::Completed,
    }
}
