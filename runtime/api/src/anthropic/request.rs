//! The bodies of `/v1/messages` and of `count_tokens`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardwright_text::Constraint;

use super::messages::{InputMessage, Texts, messages};
use crate::body::{Count, Ignored, JsonParser, List, merged, optional_type};
use crate::chat::{ChatRequest, Ending, ReasoningEffort, Role, ThinkingFields, Tool, ToolChoice, Tools};
use crate::constraint::{OutputConstraint, StructuredOutputs, at_most_one};
use crate::error::ApiError;
use crate::limits;
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};
use crate::sampling::{SamplingFields, Stops};

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
#[expect(dead_code, reason = "nothing reads the labels")]
pub struct MessagesRequest(PromptFields, ThinkingFields, OutputFields, SamplingFields, Labels);

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
#[expect(dead_code, reason = "nothing reads the labels")]
pub struct CountTokensRequest(PromptFields, ThinkingFields, Labels);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct PromptFields {
    model: Option<String>,
    system: Option<Texts>,
    /// If the last is the assistant's, the reply continues it.
    messages: Vec<InputMessage>,
    tools: Option<List<AnthropicTool, { limits::TOOLS }>>,
    tool_choice: Option<AnthropicToolChoice>,
    /// By default the model thinks if its template has it do so.
    thinking: Option<ThinkingConfig>,
    output_config: Option<OutputConfig>,
    /// An older name for `output_config.format`.
    output_format: Option<OutputFormat>,
    structured_outputs: Option<StructuredOutputs>,
    context_management: Option<ContextManagement>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct OutputFields {
    /// Lowered to what the context has room for.
    max_tokens: Count<1>,
    stop_sequences: Option<Stops>,
    stream: Option<bool>,
}

/// These label a request, or are hints for Anthropic's own servers. None can change the output.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
#[expect(dead_code)]
struct Labels {
    metadata: Ignored,
    cache_control: Ignored,
    service_tier: Ignored,
    speed: Ignored,
    inference_geo: Ignored,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
enum AnthropicTool {
    #[serde(alias = "")]
    #[schemars(transform = optional_type)]
    Custom { name: String, description: Option<String>, input_schema: Map<String, Value> },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[schemars(tag = "type")]
enum AnthropicToolChoice {
    None { disable_parallel_tool_use: Option<bool> },
    Auto { disable_parallel_tool_use: Option<bool> },
    Any { disable_parallel_tool_use: Option<bool> },
    Tool { name: String, disable_parallel_tool_use: Option<bool> },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[schemars(tag = "type")]
enum ThinkingConfig {
    Enabled {
        budget_tokens: Count<0>,
        display: Option<ThinkingDisplay>,
    },
    Adaptive {
        display: Option<ThinkingDisplay>,
    },
    Disabled {},
    /// The same as `disabled`, as in vLLM.
    BetweenTools {},
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum ThinkingDisplay {
    /// The whole thought is given.
    Summarized,
    /// The same.
    Updates,
    Omitted,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OutputConfig {
    effort: Option<ReasoningEffort>,
    format: Option<OutputFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
enum OutputFormat {
    JsonSchema { schema: Map<String, Value> },
}

/// The server removes nothing from a conversation, so it takes only edits that keep all.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ContextManagement {
    #[serde(default)]
    edits: Vec<Map<String, Value>>,
}

pub struct ReplyOptions {
    pub model: Option<String>,
    pub stream: bool,
    pub max_tokens: usize,
}

impl MessagesRequest {
    pub fn parse(self, model: &ModelInfo, parser: &JsonParser) -> Result<(GenerationRequest, ReplyOptions), ApiError> {
        let Self(prompt, thinking, output, mut sampling, _) = self;
        if output.stop_sequences.is_some() && sampling.stop.is_some() {
            return Err(ApiError::invalid("stop", "cannot be used with `stop_sequences`"));
        }
        sampling.stop = output.stop_sequences.or(sampling.stop);
        let (chat, name) = prompt.into_chat(thinking, parser)?;
        let mut request = chat.into_generation(sampling.check(model)?, model, parser)?;
        // The field is required, so agents send the largest that Anthropic's models take.
        request.set_max_tokens("max_tokens", MaxTokens::Default(output.max_tokens.0))?;
        let stream = output.stream.unwrap_or(false);
        Ok((request, ReplyOptions { model: name, stream, max_tokens: output.max_tokens.0 }))
    }
}

impl CountTokensRequest {
    /// Also returns the model's name.
    pub fn parse(self, parser: &JsonParser) -> Result<(ChatRequest, Option<String>), ApiError> {
        self.0.into_chat(self.1, parser)
    }
}

impl PromptFields {
    fn into_chat(
        self,
        thinking: ThinkingFields,
        parser: &JsonParser,
    ) -> Result<(ChatRequest, Option<String>), ApiError> {
        let mut edits = self.context_management.iter().flat_map(|own| &own.edits);
        let keeps_all = |keep: &Value| keep == "all" || keep["type"] == "all";
        if let Some(at) = edits.position(|edit| !edit.get("keep").is_some_and(keeps_all)) {
            let problem = "is not supported: this server removes nothing from a conversation";
            return Err(ApiError::invalid(&format!("context_management.edits[{at}]"), problem));
        }
        let OutputConfig { effort, format } = self.output_config.unwrap_or_default();
        let formats =
            [("output_config.format", format), ("output_format", self.output_format)].map(|(param, format)| {
                let schema = format.map(|OutputFormat::JsonSchema { schema }| Constraint::Schema(schema.into()));
                schema.map(|schema| OutputConstraint::new(param, schema)).transpose()
            });
        let of_vllm = self.structured_outputs.map(|own| own.constraint("structured_outputs", parser));
        let format = at_most_one(formats.into_iter().chain(of_vllm))?;

        let (mut thinking, variables) = thinking.check(effort)?;
        if let Some(config) = self.thinking {
            let (is_enabled, budget, display) = match config {
                ThinkingConfig::Enabled { budget_tokens, display } => (true, Some(budget_tokens.0), display),
                ThinkingConfig::Adaptive { display } => (true, None, display),
                ThinkingConfig::Disabled {} | ThinkingConfig::BetweenTools {} => (false, None, None),
            };
            (thinking.is_enabled, thinking.max_tokens) = (Some(is_enabled), budget.or(thinking.max_tokens));
            thinking.is_hidden |= display == Some(ThinkingDisplay::Omitted);
        }
        let messages = messages(self.system, self.messages)?;
        let is_prefilled = messages
            .last()
            .is_some_and(|last| last.is(Role::Assistant) && !last.content.is_empty() && last.tool_calls.is_empty());
        let ending = if is_prefilled { Ending::Continued } else { Ending::GenerationPrompt };
        let tools = tools(self.tools.unwrap_or_default().0, self.tool_choice)?;
        Ok((
            ChatRequest {
                param: "messages",
                messages,
                has_free_roles: true,
                ending,
                tools,
                format,
                thinking,
                variables,
            },
            self.model,
        ))
    }
}

fn tools(given: Vec<AnthropicTool>, choice: Option<AnthropicToolChoice>) -> Result<Tools, ApiError> {
    let all = given.into_iter().enumerate().map(|(at, AnthropicTool::Custom { name, description, input_schema })| {
        Tool::new(&format!("tools[{at}].name"), name, description, Some(input_schema))
    });
    let (choice, is_serial) = match choice {
        None => (ToolChoice::Auto, None),
        Some(AnthropicToolChoice::None { disable_parallel_tool_use: serial }) => (ToolChoice::None, serial),
        Some(AnthropicToolChoice::Auto { disable_parallel_tool_use: serial }) => (ToolChoice::Auto, serial),
        Some(AnthropicToolChoice::Any { disable_parallel_tool_use: serial }) => (ToolChoice::Required, serial),
        Some(AnthropicToolChoice::Tool { name, disable_parallel_tool_use: serial }) => {
            (ToolChoice::Named(name), serial)
        }
    };
    Ok(Tools { all: all.collect::<Result<_, _>>()?, choice, parallel: is_serial != Some(true) })
}
