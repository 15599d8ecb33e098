//! The assistant's message in a chat completion, or the part of it that one chunk has.

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;
use shardwright_text::Delta;

use super::request::ReplyOptions;
use crate::choice::CompletionOutput;
use crate::ids;
use crate::json_writer::{Array, Text};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChatOutput {
    Message(AssistantMessage),
    Delta(AssistantDelta),
}

#[derive(Serialize, JsonSchema)]
pub struct AssistantMessage {
    role: &'static str,
    content: Option<Text>,
    reasoning: Option<Text>,
    /// An older name for `reasoning`.
    reasoning_content: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Array<ToolCallOutput>>,
    refusal: (),
    annotations: [(); 0],
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
pub struct AssistantDelta {
    role: Option<&'static str>,
    #[serialize_always]
    content: Option<Text>,
    reasoning: Option<Text>,
    reasoning_content: Option<Text>,
    tool_calls: Option<Array<ToolCallOutput>>,
}

/// In a stream, only a call's first part has its `id`, `type` and `name`.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
struct ToolCallOutput {
    index: Option<usize>,
    id: Option<String>,
    r#type: Option<&'static str>,
    function: FunctionOutput,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
struct FunctionOutput {
    name: Option<String>,
    arguments: Text,
}

impl ChatOutput {
    /// `started` counts the choice's calls so far, and is updated.
    pub fn new(output: &mut CompletionOutput, started: &mut usize, options: &ReplyOptions) -> Self {
        let &ReplyOptions { stream: is_streamed, is_for_tgi, .. } = options;
        // Other clients join the strings of all chunks, so a field that is sent again is empty.
        let again = is_for_tgi.then_some("");
        let (mut content, mut reasoning) = (String::new(), String::new());
        // Each call's index, its name if the call starts in this output, and its arguments.
        let mut calls: Vec<(usize, Option<String>, String)> = Vec::new();
        for delta in std::mem::take(&mut output.deltas) {
            match (delta, calls.last_mut()) {
                (Delta::Content(text), _) => content += &text,
                (Delta::Reasoning(text), _) => reasoning += &text,
                (Delta::Call(name), _) => {
                    calls.push((*started, Some(name), String::new()));
                    *started += 1;
                }
                (Delta::Arguments(more), Some((.., arguments))) => *arguments += &more,
                (Delta::Arguments(more), None) => calls.push((started.saturating_sub(1), None, more)),
            }
        }
        let call = move |(index, name, arguments): (usize, Option<String>, String)| ToolCallOutput {
            index: is_streamed.then_some(index),
            id: name.as_ref().map(|_| ids::of_call()).or(again.map(Into::into)),
            r#type: (name.is_some() || is_for_tgi).then_some("function"),
            function: FunctionOutput { name: name.or(again.map(Into::into)), arguments: arguments.into() },
        };
        let content = (!content.is_empty() || (*started == 0 && reasoning.is_empty())).then(|| content.into());
        let reasoning = (!reasoning.is_empty()).then(|| Text::from(reasoning));
        let (reasoning_content, role) = (reasoning.clone(), "assistant");
        let tool_calls = (!calls.is_empty()).then(|| Array::new(calls.into_iter().map(call)));
        if is_streamed {
            let role = output.prefill_output.as_ref().map(|_| role).or(again);
            return Self::Delta(AssistantDelta { role, content, reasoning, reasoning_content, tool_calls });
        }
        let (refusal, annotations) = ((), []);
        Self::Message(AssistantMessage {
            role,
            content,
            reasoning,
            reasoning_content,
            tool_calls,
            refusal,
            annotations,
        })
    }
}
