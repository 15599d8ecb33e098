//! The body of `/v1/responses`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use shardwright_text::Constraint;

use super::input::{InputItem, messages, not_stored};
use super::tools::{ClientTools, Functions, ResponsesTool, qualified_name};
use crate::body::{Count, Ignored, JsonParser, StringOr, merged};
use crate::chat::{ChatRequest, Ending, ReasoningEffort, ThinkingFields, ToolChoice, Tools};
use crate::constraint::{OutputConstraint, StructuredOutputs, any_object, at_most_one};
use crate::error::ApiError;
use crate::openai::{Labels, ToolMode};
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};
use crate::sampling::SamplingFields;

#[derive(Deserialize, JsonSchema)]
#[schemars(transform = merged)]
#[expect(dead_code, reason = "nothing reads the labels")]
pub struct ResponsesRequest(Refused, ResponseFields, ThinkingFields, SamplingFields, Labels);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct ResponseFields {
    model: Option<String>,
    instructions: Option<String>,
    input: StringOr<Vec<InputItem>>,
    tools: Option<Vec<ResponsesTool>>,
    tool_choice: Option<StringOr<NamedFunction, ToolMode>>,
    /// True by default.
    parallel_tool_calls: Option<bool>,
    reasoning: Option<ReasoningConfig>,
    text: Option<TextConfig>,
    structured_outputs: Option<StructuredOutputs>,
    /// By default the rest of the context.
    max_output_tokens: Option<Count<1>>,
    /// `auto` drops tokens from the start of the prompt, to leave `max_output_tokens` or an eighth of the context.
    truncation: Option<Truncation>,
    stream: Option<bool>,
    #[serde(rename = "stream_options")]
    _stream_options: Ignored,
    /// It counts only the calls of hosted tools, and there are none.
    #[serde(rename = "max_tool_calls")]
    _max_tool_calls: Ignored,
}

/// What needs a server that stores responses, and log-probabilities.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
struct Refused {
    /// Refused, since nothing is stored.
    previous_response_id: Option<String>,
    /// Refused, since nothing is stored.
    conversation: Option<Value>,
    /// Must be false.
    background: Option<bool>,
    /// Must not ask for log-probabilities. The other values add nothing.
    include: Option<Vec<String>>,
    /// Must be 0.
    top_logprobs: Option<Count<0>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "none, auto, required, or a function by its name")]
struct NamedFunction {
    #[serde(rename = "type")]
    _kind: FunctionKind,
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FunctionKind {
    Function,
    Custom,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code)]
struct ReasoningConfig {
    effort: Option<ReasoningEffort>,
    /// A reasoning item has the whole thought, and no summary.
    summary: Ignored,
    generate_summary: Ignored,
    /// The template decides which earlier thoughts it shows.
    context: Ignored,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TextConfig {
    format: Option<TextFormat>,
    /// For a template that reads it.
    verbosity: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
enum TextFormat {
    Text {},
    JsonObject {},
    JsonSchema { schema: Map<String, Value> },
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Truncation {
    Auto,
    Disabled,
}

pub struct ReplyOptions {
    pub model: Option<String>,
    pub stream: bool,
    pub tools: ClientTools,
}

impl ResponsesRequest {
    pub fn parse(self, model: &ModelInfo, parser: &JsonParser) -> Result<(GenerationRequest, ReplyOptions), ApiError> {
        let Self(refused, fields, thinking, sampling, _) = self;
        refused.check()?;
        let mut functions = Functions::default();
        functions.add("tools", fields.tools.unwrap_or_default(), None)?;
        let choice = match fields.tool_choice {
            None => ToolChoice::Auto,
            Some(StringOr::String(mode)) => mode.into(),
            Some(StringOr::Other(NamedFunction { name, namespace, .. })) => {
                ToolChoice::Named(qualified_name(namespace.as_deref(), &name))
            }
        };
        let TextConfig { format, verbosity } = fields.text.unwrap_or_default();
        let of_vllm = fields.structured_outputs.map(|own| own.constraint("structured_outputs", parser));
        let (thinking, mut variables) = thinking.check(fields.reasoning.and_then(|config| config.effort))?;
        variables.extend(verbosity.map(|verbosity| ("verbosity".into(), verbosity.into())));
        let chat = ChatRequest {
            param: "input",
            messages: messages(fields.instructions, fields.input)?,
            has_free_roles: true,
            ending: Ending::GenerationPrompt,
            tools: Tools { all: functions.for_model, choice, parallel: fields.parallel_tool_calls.unwrap_or(true) },
            format: at_most_one(format.map(TextFormat::constraint).into_iter().chain(of_vllm))?,
            thinking,
            variables,
        };
        let mut request = chat.into_generation(sampling.check(model)?, model, parser)?;
        if let Some(Count(tokens)) = fields.max_output_tokens {
            request.set_max_tokens("max_output_tokens", MaxTokens::Explicit(tokens))?;
        }
        if fields.truncation == Some(Truncation::Auto) {
            request.truncate_to_fit(model.context.div_ceil(8), model);
        }
        Ok((
            request,
            ReplyOptions { model: fields.model, stream: fields.stream.unwrap_or(false), tools: functions.for_client },
        ))
    }
}

impl Refused {
    fn check(self) -> Result<(), ApiError> {
        let stateful = [
            ("previous_response_id", self.previous_response_id.is_some()),
            ("conversation", self.conversation.is_some()),
            ("background", self.background == Some(true)),
        ];
        if let Some((param, _)) = stateful.into_iter().find(|(_, is_asked)| *is_asked) {
            return Err(not_stored(param));
        }
        let logprobs = [
            ("include", self.include.iter().flatten().any(|name| name == "message.output_text.logprobs")),
            ("top_logprobs", self.top_logprobs.is_some_and(|count| count.0 > 0)),
        ];
        let refuse = |(param, _)| Err(ApiError::invalid(param, "log-probabilities are only in /v1/chat/completions"));
        logprobs.into_iter().find(|(_, is_asked)| *is_asked).map_or(Ok(()), refuse)
    }
}

impl TextFormat {
    fn constraint(self) -> Result<Option<OutputConstraint<'static>>, ApiError> {
        let schema = match self {
            Self::Text {} => return Ok(None),
            Self::JsonObject {} => any_object(),
            Self::JsonSchema { schema } => schema.into(),
        };
        OutputConstraint::new("text.format", Constraint::Schema(schema)).map(Some)
    }
}
