//! The one request that every dialect comes down to.

use shardwright_engine::SamplingParams;
use shardwright_text::{CallMode, OutputParser, ParserConfig, ReasoningFormat, StopFilter, TextProcessor};

use crate::choice::OutputOptions;
use crate::constraint::StructuredOutput;
use crate::defaults::RequestDefaults;
use crate::encoder_input::EncoderDecoderOptions;
use crate::error::ApiError;
use crate::prompt::{Input, TokenizeParams};
use crate::server::Service;

/// What the dialects need to know about the model.
pub struct ModelInfo<'a> {
    pub text: &'a TextProcessor,
    pub defaults: &'a RequestDefaults,
    pub context: usize,
}

impl<'a> ModelInfo<'a> {
    pub fn of(Service { text, defaults, plan, .. }: &'a Service) -> Self {
        Self { text, defaults, context: plan.max_context_tokens() as usize }
    }

    pub fn is_encoder_decoder(&self) -> bool {
        self.defaults.encoder_decoder.is_some()
    }
}

/// How to choose tokens, and when to stop.
pub struct SamplingOptions {
    pub params: SamplingParams,
    pub seed: u64,
    pub stops: StopFilter,
    /// Those of `params.end_tokens` that the request has added.
    pub stop_tokens: Vec<u32>,
    pub includes_stop_token: bool,
    pub skip_special_tokens: bool,
    /// The request's own `min_tokens`. Unlike a checkpoint's, it does not give way to a stop string or to `max_tokens`.
    pub asked_min_tokens: usize,
    pub encoder_decoder: Option<EncoderDecoderOptions>,
}

pub struct GenerationRequest {
    pub inputs: Vec<Input>,
    pub tokenize_params: TokenizeParams,
    pub encoder_decoder: Option<EncoderDecoderOptions>,
    /// For each input: the number of samples, or of beam search results to return.
    pub choices: usize,
    pub max_tokens: MaxTokens,
    /// Sample `i` uses `seed + i`.
    pub seed: u64,
    pub params: SamplingParams,
    /// It applies after any thought.
    pub grammar: Option<StructuredOutput>,
    pub reasoning: ReasoningFormat,
    pub thinking_budget: Option<usize>,
    pub output: OutputOptions,
    /// Whether the reply needs every token until the end, and not only their text.
    pub keeps_tokens: bool,
}

/// How many tokens to generate at most.
#[derive(Clone, Copy, Debug)]
pub enum MaxTokens {
    /// Given by the client. It is an error if this many do not fit in the context.
    Explicit(usize),
    /// A default, which is lowered to what fits in the context.
    Default(usize),
}

impl GenerationRequest {
    /// A request for one choice of plain text. `param` is the name of the parameter that holds the inputs.
    pub fn new(param: &'static str, inputs: Vec<Input>, sampling: SamplingOptions, model: &ModelInfo) -> Self {
        let SamplingOptions { params, seed, stops, stop_tokens, includes_stop_token, skip_special_tokens, .. } =
            sampling;
        let reasoning = ReasoningFormat::None;
        let output = OutputOptions {
            vocabulary: model.text.vocabulary.clone(),
            parser: OutputParser::new(ParserConfig { reasoning, calls: CallMode::None, functions: &[], stops }),
            skip_special_tokens,
            min_tokens: sampling.asked_min_tokens,
            stop_tokens,
            includes_stop_token,
            parallel_calls: true,
            hides_reasoning: false,
        };
        Self {
            inputs,
            tokenize_params: TokenizeParams { param, add_special_tokens: true, truncate: None, echo: false },
            encoder_decoder: sampling.encoder_decoder,
            choices: 1,
            max_tokens: MaxTokens::Default(
                model.defaults.sampling.get("max_new_tokens").map_or(usize::MAX, |tokens| tokens as usize),
            ),
            seed,
            params,
            grammar: None,
            reasoning,
            thinking_budget: None,
            output,
            keeps_tokens: false,
        }
    }

    pub fn set_max_tokens(&mut self, param: &str, max_tokens: MaxTokens) -> Result<(), ApiError> {
        let (MaxTokens::Explicit(tokens) | MaxTokens::Default(tokens)) = max_tokens;
        let only_scores = self.tokenize_params.echo && self.params.beams.is_none();
        let least = self.output.min_tokens.max(usize::from(!only_scores));
        if tokens < least {
            return Err(ApiError::invalid(param, format!("must be at least {least}, not {tokens}")));
        }
        self.max_tokens = max_tokens;
        Ok(())
    }

    /// Keeps as much of the prompt's end as leaves room for `max_tokens`, or if that was not given, for `default_room`.
    /// An encoder's input has the context to itself.
    pub fn truncate_to_fit(&mut self, default_room: usize, model: &ModelInfo) {
        let room = if let MaxTokens::Explicit(tokens) = self.max_tokens { tokens } else { default_room };
        let room = if self.encoder_decoder.is_some() { 0 } else { room };
        self.tokenize_params.truncate = Some(model.context.saturating_sub(room).max(1));
    }
}
