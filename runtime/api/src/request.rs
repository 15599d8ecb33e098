//! A generation request from either API: checks it against the model's limits, and submits it to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardwright_engine::{Request, SamplingParams};
use shardwright_text::{StopFilter, ToolCallParser, ToolFormat};

use crate::admission::AdmittedRequest;
use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::generation::{Choice, Generation, OutputOptions};
use crate::limits;
use crate::prompt::{Input, Prompt, TokenizeParams};
use crate::server::{Server, Service};

/// What the request parsers need to know about the model.
pub struct ModelInfo<'a> {
    pub vocabulary: usize,
    pub end_tokens: &'a BTreeSet<u32>,
    pub tool_format: Option<ToolFormat>,
}

impl<'a> ModelInfo<'a> {
    pub fn of(Service { text, .. }: &'a Service) -> Self {
        // A model without a chat template gets any format here, so that the error names the missing template.
        let tool_format = text.chat().map_or(Some(ToolFormat::Hermes), |chat| chat.tool_format);
        Self { vocabulary: text.vocabulary.size, end_tokens: &text.end_tokens, tool_format }
    }
}

pub struct GenerationRequest {
    pub inputs: Vec<Input>,
    pub tokenize_params: TokenizeParams,
    /// For each input: the number of samples, or of beam search results to return.
    pub choices: usize,
    pub max_tokens: MaxTokens,
    /// Sample `i` uses `seed + i`.
    pub seed: u64,
    pub params: SamplingParams,
    pub grammar: Option<StructuredOutput>,
    pub stops: StopFilter,
    pub skip_special_tokens: bool,
    pub calls: Option<ToolCallParser>,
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
    pub fn submit(
        self,
        server: &Server,
        service: &Service,
        mut admitted: AdmittedRequest,
    ) -> Result<Generation, ApiError> {
        let Self {
            inputs,
            tokenize_params,
            choices,
            max_tokens,
            seed,
            params,
            grammar,
            stops,
            skip_special_tokens,
            calls,
        } = self;
        let (engine, width) = (&service.engine, params.beams.map_or(1, |beams| beams.width));
        if width > engine.config.max_batch_sequences {
            let problem =
                format!("{width} beams exceed this server's batch of {} sequences", engine.config.max_batch_sequences);
            return Err(ApiError::invalid("num_beams", problem));
        }
        let (sequences, most) = (inputs.len() * choices.max(width), limits::SEQUENCES.min(engine.max_permits as usize));
        if sequences > most {
            let problem = format!("with their choices these make {sequences} sequences, and a request may have {most}");
            return Err(ApiError::invalid(tokenize_params.param, problem));
        }
        admitted.permits.merge(engine.try_acquire(sequences as u32 - 1).ok_or_else(ApiError::overloaded)?);

        let prepare = |input| {
            let prompt = tokenize_params.prompt(input, service)?;
            Ok((max_tokens.resolve(&prompt, tokenize_params.param, width, service)?, Arc::new(prompt)))
        };
        let prompts: Vec<(usize, Arc<Prompt>)> = inputs.into_iter().map(prepare).collect::<Result<_, ApiError>>()?;
        let compile = |StructuredOutput { param, constraint }| {
            service.text.compile(&constraint).map_err(|error| ApiError::invalid(param, error))
        };
        let (grammar, params) = (grammar.map(compile).transpose()?, Arc::new(params));

        let (requests_each, results_each) = if width > 1 { (1, choices) } else { (choices, 1) };
        let engine_request = |(max_tokens, prompt): &(usize, Arc<Prompt>), number: usize| Request {
            prompt: prompt.tokens.clone(),
            params: params.clone(),
            max_tokens: *max_tokens,
            seed: seed.wrapping_add(number as u64),
            grammar: grammar.clone().map(|matcher| Box::new(matcher) as _),
            received: admitted.received,
        };
        let engine_requests =
            prompts.iter().flat_map(|prompt| (0..requests_each).map(|number| engine_request(prompt, number)));
        let options = OutputOptions {
            text: service.text.clone(),
            stops,
            calls,
            skip_special_tokens,
            min_tokens: params.min_tokens,
        };
        let choice = |(index, events)| Choice::new(index, events, prompts[index / choices].1.clone(), &options);
        let all = engine.add_requests(engine_requests, results_each).into_iter().enumerate().map(choice).collect();
        Ok(Generation::new(all, choices, admitted, server.metrics.clone()))
    }
}

impl MaxTokens {
    fn resolve(self, prompt: &Prompt, param: &str, width: usize, service: &Service) -> Result<usize, ApiError> {
        let (context, length) = (service.plan.max_context_tokens() as usize, prompt.tokens.len());
        let longest = service.engine.config.max_length(length, width);
        let (least, most) = match self {
            Self::Explicit(tokens) => (tokens, tokens),
            Self::Default(tokens) => (1, tokens),
        };
        if length.saturating_add(least) > longest {
            let limit = if length.saturating_add(least) > context {
                format!("the context of {context} tokens")
            } else {
                format!("the {longest} tokens that the KV cache holds for each of {width} beams")
            };
            return Err(ApiError::too_long(
                param,
                format!("{length} tokens, and {least} more to generate, exceed {limit}"),
            ));
        }
        Ok(most.min(longest - length))
    }
}
