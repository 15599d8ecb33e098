//! A generation request from either API: checks it against the model's limits, and submits it to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardwright_engine::{Grammar, Request, SamplingParams, Token};
use shardwright_text::{StopFilter, ToolCallParser, ToolFormat};

use crate::admission::AdmittedRequest;
use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::generation::{self, Choice, Generation, OutputOptions};
use crate::prompt::{Input, Prompt, TokenizeParams};
use crate::server::{Server, Service};
use crate::{grammar, limits};

/// For each sequence, memory for this many tokens is reserved before it starts. More is reserved as they come.
const TOKENS_AHEAD: usize = 256;
const KEPT_TOKENS_AHEAD: usize = 2048;
/// The text of a usual token.
const TOKEN_BYTES: usize = 4;
/// Handing more tokens than this to the engine takes long enough to delay other tasks on the thread.
const SHORT_SUBMISSION_TOKENS: usize = 32 << 10;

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

/// A request that is within its limits, and has memory for its prompts and sequences.
pub struct TokenizedRequest {
    /// Its `inputs` have become `prompts`.
    request: GenerationRequest,
    /// Each with the tokens that it may generate.
    prompts: Vec<(usize, Arc<Prompt>)>,
    admitted: AdmittedRequest,
}

impl GenerationRequest {
    pub fn tokenize(mut self, service: &Service, mut admitted: AdmittedRequest) -> Result<TokenizedRequest, ApiError> {
        let (engine, width, param) = (&service.engine, self.params.width(), self.tokenize_params.param);
        if width > engine.config.max_batch_sequences {
            let problem =
                format!("{width} beams exceed this server's batch of {} sequences", engine.config.max_batch_sequences);
            return Err(ApiError::invalid("num_beams", problem));
        }
        let sequences = self.inputs.len() * self.choices.max(width);
        let most = limits::SEQUENCES.min(engine.max_permits as usize);
        if sequences > most {
            let problem = format!("with their choices these make {sequences} sequences, and a request may have {most}");
            return Err(ApiError::invalid(param, problem));
        }
        admitted.permits.merge(engine.try_acquire(sequences as u32 - 1).ok_or_else(ApiError::overloaded)?);

        let mut prompts = Vec::new();
        for input in std::mem::take(&mut self.inputs) {
            let prompt = self.tokenize_params.prompt(input, service, &admitted.memory)?;
            prompts.push((self.max_tokens.resolve(&prompt, param, width, service)?, Arc::new(prompt)));
        }
        let tokenized = TokenizedRequest { request: self, prompts, admitted };
        tokenized.reserve_sequences(service).map(|()| tokenized)
    }
}

impl TokenizedRequest {
    pub async fn submit(mut self, server: &Arc<Server>) -> Result<Generation, ApiError> {
        let (text, memory) = (server.loaded_service()?.text.clone(), self.admitted.memory.clone());
        let grammar = match self.request.grammar.take() {
            Some(asked) => Some(grammar::start(asked, text, &server.trials, &server.pools, memory).await?),
            None => None,
        };
        let ahead = if self.request.keeps_tokens { KEPT_TOKENS_AHEAD } else { TOKENS_AHEAD };
        self.admitted.memory.start(self.output_memory(ahead))?;

        let prompt_tokens: usize = self.prompts.iter().map(|(_, prompt)| prompt.tokens.len()).sum();
        if prompt_tokens * self.request.choices <= SHORT_SUBMISSION_TOKENS {
            return self.add_to_engine(server, grammar);
        }
        let own = server.clone();
        server.pools.long_bodies.run(move || self.add_to_engine(&own, grammar)).await?
    }

    /// Also refuses a request whose reply could never fit.
    fn reserve_sequences(&self, service: &Service) -> Result<(), ApiError> {
        let (request, memory) = (&self.request, &self.admitted.memory);
        let source = request.grammar.as_ref().map_or(0, |grammar| grammar.source.as_str().len());
        let bitmask = if request.grammar.is_some() { service.text.vocabulary.size / 8 } else { 0 };
        let of_prompt = |prompt: &Prompt| request.params.memory_to_start(prompt.tokens.len()) + bitmask;
        let sequences: usize = self.prompts.iter().map(|(_, prompt)| of_prompt(prompt) * self.requests_each()).sum();
        let bytes =
            sequences + source + request.stops.memory() + request.calls.as_ref().map_or(0, ToolCallParser::memory);

        // Without `max_tokens`, a reply usually ends long before the context does.
        let is_sized = request.keeps_tokens && matches!(request.max_tokens, MaxTokens::Explicit(_));
        let output = self.output_memory(if is_sized { usize::MAX } else { 0 });
        memory.check_could_grow(bytes + output).map_err(|error| {
            let advice = "ask for fewer prompts, choices, tokens or log-probabilities";
            ApiError::invalid(request.tokenize_params.param, format!("with its choices {error}; {advice}"))
        })?;
        Ok(memory.grow(bytes)?)
    }

    /// The memory for the prompts' log-probabilities, and for up to `tokens` more tokens of each sequence.
    fn output_memory(&self, tokens: usize) -> usize {
        let GenerationRequest { params, choices, .. } = &self.request;
        let token = Token::memory(params.alternatives);
        let generated = params.memory_per_output_token() + TOKEN_BYTES * generation::MEMORY_PER_BYTE;
        let of_prompt = |(max_tokens, prompt): &(usize, Arc<Prompt>)| {
            let scored = if params.prompt_logprobs { prompt.tokens.len() } else { 0 };
            choices * scored * token + self.requests_each() * tokens.min(*max_tokens) * generated
        };
        self.prompts.iter().map(of_prompt).sum()
    }

    /// One search gives all the choices of a prompt, and one sample gives one.
    fn requests_each(&self) -> usize {
        if self.request.params.beams.is_some() { 1 } else { self.request.choices }
    }

    fn add_to_engine(self, server: &Server, grammar: Option<Grammar>) -> Result<Generation, ApiError> {
        let (service, requests_each) = (server.loaded_service()?, self.requests_each());
        let Self { request, prompts, admitted } = self;
        let GenerationRequest { choices, seed, params, stops, skip_special_tokens, calls, keeps_tokens, .. } = request;
        let params = Arc::new(params);
        let engine_request = |sequence: usize| {
            let (max_tokens, prompt) = &prompts[sequence / requests_each];
            Request {
                prompt: prompt.tokens.clone(),
                params: params.clone(),
                max_tokens: *max_tokens,
                seed: seed.wrapping_add((sequence % requests_each) as u64),
                grammar: grammar.clone().map(|grammar| Grammar { sequence, ..grammar }),
                memory: admitted.memory.clone(),
                received: admitted.received,
            }
        };
        let engine_requests = (0..prompts.len() * requests_each).map(engine_request);
        let streams = service.engine.add_requests(engine_requests, choices / requests_each);
        let vocabulary = service.text.vocabulary.clone();
        let options = OutputOptions { vocabulary, stops, calls, skip_special_tokens, min_tokens: params.min_tokens };
        let choice = |(index, events)| Choice::new(index, events, prompts[index / choices].1.clone(), &options);
        let all = streams.into_iter().enumerate().map(choice).collect();
        Ok(Generation::new(all, choices, keeps_tokens, admitted, server.metrics.clone()))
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
