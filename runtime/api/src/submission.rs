//! Checks a request against the model's limits, reserves its memory, and submits it to the engine.

use std::sync::Arc;

use shardwright_engine::{Grammar, Reasoning, Request, Token};

use crate::admission::AdmittedRequest;
use crate::choice::Choice;
use crate::error::ApiError;
use crate::generation::{self, Generation};
use crate::prompt::Prompt;
use crate::request::{GenerationRequest, MaxTokens};
use crate::server::{Server, Service};
use crate::{grammar, limits};

/// For each sequence, memory for this many tokens is reserved before it starts. More is reserved as they come.
const TOKENS_AHEAD: usize = 256;
const KEPT_TOKENS_AHEAD: usize = 2048;
/// The text of a usual token.
const TOKEN_BYTES: usize = 4;
/// Handing more tokens than this to the engine takes long enough to delay other tasks on the thread.
const SHORT_SUBMISSION_TOKENS: usize = 32 << 10;

/// A request that is within its limits, and has memory for its prompts and sequences.
pub struct TokenizedRequest {
    /// Its `inputs` have become `prompts`.
    request: GenerationRequest,
    /// Each with the tokens that it may generate.
    prompts: Vec<(usize, Arc<Prompt>)>,
    reasoning: Option<Reasoning>,
    admitted: AdmittedRequest,
}

impl GenerationRequest {
    pub fn tokenize(mut self, service: &Service, mut admitted: AdmittedRequest) -> Result<TokenizedRequest, ApiError> {
        let (engine, width, param) = (&service.engine, self.params.width(), self.tokenize_params.param);
        if let Some(grammar) = self.grammar.as_ref().filter(|_| width > 1) {
            let advice = if self.encoder_decoder.is_some() { "; set `num_beams` to 1" } else { "" };
            return Err(ApiError::invalid(grammar.param, format!("is not supported in a beam search{advice}")));
        }
        if let Some(grammar) = self.grammar.as_ref().filter(|_| self.params.forced_first_token.is_some()) {
            return Err(ApiError::invalid(grammar.param, "cannot be used with a forced first token"));
        }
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

        let (mut prompts, context) = (Vec::new(), service.plan.max_context_tokens() as usize);
        for input in std::mem::take(&mut self.inputs) {
            let prompt = match &self.encoder_decoder {
                Some(options) => {
                    options.prompt(input, self.tokenize_params, &service.text, context, &admitted.memory)?
                }
                None => self.tokenize_params.prompt(input, service, &admitted.memory)?,
            };
            prompts.push((self.tokens_for(&prompt, service)?, Arc::new(prompt)));
        }
        let reasoning = self.reasoning(prompts.iter().any(|(_, prompt)| prompt.opens_thought), service)?;
        let reasoning = reasoning.map(|own| own.with_line_break(prompts.iter().any(|(_, prompt)| prompt.breaks_line)));
        let tokenized = TokenizedRequest { request: self, prompts, reasoning, admitted };
        tokenized.reserve_sequences(service).map(|()| tokenized)
    }

    /// The most tokens that may follow `prompt`.
    fn tokens_for(&self, prompt: &Prompt, service: &Service) -> Result<usize, ApiError> {
        let (context, width) = (service.plan.max_context_tokens() as usize, self.params.width());
        let (encoder_tokens, length) =
            if self.encoder_decoder.is_some() { (prompt.tokens.len(), 1) } else { (0, prompt.tokens.len()) };
        let longest = service.engine.config.max_length(encoder_tokens, length, width);
        let (least, most) = match self.max_tokens {
            MaxTokens::Explicit(tokens) => (tokens, tokens),
            MaxTokens::Default(tokens) => (1, tokens.max(self.output.min_tokens)),
        };
        if length.saturating_add(least) > longest {
            let limit = if length.saturating_add(least) > context {
                format!("the context of {context} tokens")
            } else {
                format!("the {longest} tokens that the KV cache holds for each of {width} beams")
            };
            if self.encoder_decoder.is_some() {
                let problem = format!("the decoder's start token, and {least} more to generate, exceed {limit}");
                return Err(ApiError::invalid("max_tokens", problem).with_code("context_length_exceeded"));
            }
            let problem = format!("{length} tokens, and {least} more to generate, exceed {limit}");
            return Err(ApiError::too_long(self.tokenize_params.param, problem, context));
        }
        Ok(most.min(longest - length))
    }

    /// The engine follows a thought only to hold a grammar back, or to keep to a budget.
    fn reasoning(&self, is_open: bool, service: &Service) -> Result<Option<Reasoning>, ApiError> {
        let is_needed = self.grammar.is_some() || self.thinking_budget.is_some();
        let Some(markers) = self.reasoning.markers().filter(|_| is_needed) else { return Ok(None) };
        if self.params.beams.is_some() {
            return Err(ApiError::invalid(
                "num_beams",
                "cannot be used with a thinking budget, or an effort of `none`",
            ));
        }
        let vocabulary = &service.text.vocabulary;
        let reasoning =
            shardwright_text::reasoning(vocabulary, markers.start, markers.end, is_open, self.thinking_budget);
        reasoning.map(Some).map_err(ApiError::internal)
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
        let bytes = sequences + source + request.params.shared_memory() + request.output.parser.memory();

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
        let token = Token::memory(params.prompt_alternatives);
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
        let Self { request, prompts, reasoning, admitted } = self;
        let GenerationRequest { choices, seed, params, output, keeps_tokens, encoder_decoder, .. } = request;
        let (params, output) = (Arc::new(params), Arc::new(output));
        let engine_request = |sequence: usize| {
            let (max_tokens, prompt) = &prompts[sequence / requests_each];
            let (encoder_input, prompt) = match &encoder_decoder {
                Some(options) => (prompt.tokens.clone(), vec![options.decoder_start]),
                None => (Vec::new(), prompt.tokens.clone()),
            };
            Request {
                encoder_input,
                prompt,
                params: params.clone(),
                max_tokens: *max_tokens,
                seed: seed.wrapping_add((sequence % requests_each) as u64),
                grammar: grammar.clone().map(|grammar| Grammar { sequence, ..grammar }),
                reasoning: reasoning.clone(),
                memory: admitted.memory.clone(),
                received: admitted.received,
            }
        };
        let engine_requests = (0..prompts.len() * requests_each).map(engine_request);
        let streams = service.engine.add_requests(engine_requests, choices / requests_each);
        let choice = |(index, events)| Choice::new(index, events, prompts[index / choices].1.clone(), output.clone());
        let all = streams.into_iter().enumerate().map(choice).collect();
        Ok(Generation::new(all, choices, keeps_tokens, admitted, server.metrics.clone()))
    }
}
