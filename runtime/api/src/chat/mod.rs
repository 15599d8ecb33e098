//! A chat, as all three chat APIs come down to it: messages, tools, a format for the answer, and how much to think.

mod message;
mod roles;
mod thinking;
mod tools;

use serde_json::{Map, Value};
use shardwright_text::{
    CallMode, Constraint, Conversation, Framing, Function, OptionalCalls, OutputParser, ParserConfig,
};

pub use self::message::{FunctionCall, Message, Role, ToolCall};
pub use self::thinking::{ReasoningEffort, Thinking, ThinkingFields};
pub use self::tools::{Tool, ToolChoice, Tools};
use crate::body::JsonParser;
use crate::constraint::OutputConstraint;
use crate::error::ApiError;
use crate::prompt::Input;
use crate::request::{GenerationRequest, ModelInfo, SamplingOptions};

pub struct ChatRequest {
    /// The name of the parameter that holds the messages, for error messages.
    pub param: &'static str,
    pub messages: Vec<Message>,
    /// Whether messages may be joined, or given another role, where the template would refuse or drop them.
    pub has_free_roles: bool,
    pub ending: Ending,
    pub tools: Tools,
    pub format: Option<OutputConstraint<'static>>,
    pub thinking: Thinking,
    /// Template variables that the request sets by name.
    pub variables: Map<String, Value>,
}

/// What the prompt has after the last message.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    GenerationPrompt,
    /// The last message is left open.
    Continued,
    Nothing,
}

impl ChatRequest {
    pub fn into_generation(
        mut self,
        sampling: SamplingOptions,
        model: &ModelInfo,
        parser: &JsonParser,
    ) -> Result<GenerationRequest, ApiError> {
        model.text.chat().map_err(|error| ApiError::invalid(self.param, error))?;
        if self.ending == Ending::Continued && model.is_encoder_decoder() {
            return Err(ApiError::invalid(self.param, "an encoder-decoder model cannot continue the final message"));
        }
        let (reasoning, functions) = (model.text.reasoning_format, self.tools.callable()?);
        let answer_prefix = reasoning.markers().map_or("", |markers| markers.answer_prefix);
        let mut framing = Framing { answer_prefix, or_calls: None };
        let (calls, constraint) = calls(&self.tools, &functions, self.format.take(), &mut framing, model)?;
        let grammar = constraint.map(|constraint| constraint.grammar(&framing, &model.text.vocabulary)).transpose()?;
        let stops = sampling.stops.clone();
        let mut output_parser = OutputParser::new(ParserConfig { reasoning, calls, functions: &functions, stops });
        if grammar.is_some() {
            output_parser.constrain();
        }
        if sampling.skip_special_tokens {
            output_parser.skip_special_tokens(&model.text.vocabulary);
        }
        let (param, parallel_calls) = (self.param, self.tools.parallel);
        let (thinking_budget, hides_reasoning) = (self.thinking.budget(), self.thinking.is_hidden);
        let inputs = vec![Input::Chat(self.into_conversation(model, parser)?)];
        let mut request = GenerationRequest::new(param, inputs, sampling, model);
        // A chat template writes the special tokens itself, so adding them would duplicate them.
        request.tokenize_params.add_special_tokens = false;
        (request.output.parser, request.output.parallel_calls) = (output_parser, parallel_calls);
        request.output.hides_reasoning = hides_reasoning;
        Ok(GenerationRequest { grammar, reasoning, thinking_budget, ..request })
    }

    pub fn into_conversation(self, model: &ModelInfo, parser: &JsonParser) -> Result<Conversation, ApiError> {
        let chat = model.text.chat().map_err(|error| ApiError::invalid(self.param, error))?;
        if self.messages.is_empty() {
            return Err(ApiError::invalid(self.param, "must not be empty"));
        }
        let mut variables = model.defaults.chat_template_kwargs.clone();
        variables.extend(self.thinking.variables(chat).chain(self.variables));
        let messages = if self.has_free_roles { roles::fit_to_template(self.messages, chat) } else { self.messages };
        let messages = messages.into_iter().map(|message| message.for_template(parser));
        Ok(Conversation {
            messages: messages.collect::<Result<_, _>>()?,
            tools: self.tools.into_shown(),
            add_generation_prompt: self.ending == Ending::GenerationPrompt,
            continue_final_message: self.ending == Ending::Continued,
            variables,
        })
    }
}

/// How calls are parsed, and what the output must be. A forced call is enforced by a grammar; an optional one is only
/// parsed, unless the answer has a format.
fn calls<'a>(
    tools: &Tools,
    functions: &[Function<'a>],
    format: Option<OutputConstraint<'a>>,
    framing: &mut Framing<'a>,
    model: &ModelInfo,
) -> Result<(CallMode, Option<OutputConstraint<'a>>), ApiError> {
    let functions = functions.to_vec();
    let parallel = tools.parallel && !matches!(tools.choice, ToolChoice::Named(_));
    match (&tools.choice, model.text.tool_format, format) {
        (.., format) if functions.is_empty() => Ok((CallMode::None, format)),
        (ToolChoice::Required | ToolChoice::Named(_), ..) => {
            Ok((CallMode::Forced, Some(OutputConstraint::new("tools", Constraint::Calls { functions, parallel })?)))
        }
        (_, own, Some(format)) => {
            let own = own.unwrap_or(shardwright_text::ToolFormat::Llama3Json);
            framing.or_calls = Some(OptionalCalls { functions, parallel, template: own.call_template() });
            Ok((CallMode::CallOrFormat(own), Some(format)))
        }
        (_, Some(own), None) => Ok((CallMode::Auto(own), None)),
        (_, None, None) => {
            let problem = "this model's own format for calls is unknown; force a call, or set --tool-call-parser";
            Err(ApiError::invalid("tool_choice", problem))
        }
    }
}
