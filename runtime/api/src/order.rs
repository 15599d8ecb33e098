//! A request for generation, in whichever dialect it came: checked against the model, and given to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::constraint::Asked;
use super::generation::{Choice, Generation, Reading};
use super::intake::Ticket;
use super::prompt::{Encoding, Input, Prompt};
use super::{ApiError, Server, Service, limits};
use shardwright_engine::{Request, SamplingParams};
use shardwright_text::{CallParser, StopFilter, ToolFormat};

/// What a parser needs to know of the model.
pub struct Model<'a> {
    pub vocabulary: usize,
    pub end_tokens: &'a BTreeSet<u32>,
    pub tool_format: Option<ToolFormat>,
}

impl<'a> Model<'a> {
    pub fn of(Service { text, .. }: &'a Service) -> Self {
        // Without a template, the refusal that says so comes later.
        let tool_format = text.chat().map_or(Some(ToolFormat::Hermes), |chat| chat.tool_format);
        Self { vocabulary: text.vocabulary.size, end_tokens: &text.end_tokens, tool_format }
    }
}

pub struct Order {
    pub inputs: Vec<Input>,
    pub encoding: Encoding,
    /// For each input: how many samples to draw, or how many of a search's results to return.
    pub choices: usize,
    pub length: Length,
    /// Each further sample takes the next number.
    pub seed: u64,
    pub settings: SamplingParams,
    pub grammar: Option<Asked>,
    pub stops: StopFilter,
    pub skip_special_tokens: bool,
    pub calls: Option<CallParser>,
}

/// How many tokens to generate at most.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// It is an error if they do not fit.
    Asked(usize),
    /// Or as many as fit.
    Default(usize),
}

impl Order {
    pub fn place(self, server: &Server, service: &Service, mut ticket: Ticket) -> Result<Generation, ApiError> {
        let Self { inputs, encoding, choices, length, seed, settings, grammar, stops, skip_special_tokens, calls } =
            self;
        let (engine, width) = (&service.engine, settings.beams.map_or(1, |beams| beams.width));
        if width > engine.config.max_batch_sequences {
            let problem =
                format!("{width} beams exceed this server's batch of {} sequences", engine.config.max_batch_sequences);
            return Err(ApiError::invalid("num_beams", problem));
        }
        let (sequences, most) = (inputs.len() * choices.max(width), limits::SEQUENCES.min(engine.max_permits as usize));
        if sequences > most {
            let problem = format!("with their choices these make {sequences} sequences, and a request may have {most}");
            return Err(ApiError::invalid(encoding.param, problem));
        }
        ticket.seats.merge(engine.try_acquire(sequences as u32 - 1).ok_or_else(ApiError::overloaded)?);

        let prepare = |input| {
            let prompt = encoding.prompt(input, service)?;
            Ok((length.after(&prompt, encoding.param, width, service)?, Arc::new(prompt)))
        };
        let prompts: Vec<(usize, Arc<Prompt>)> = inputs.into_iter().map(prepare).collect::<Result<_, ApiError>>()?;
        let compile = |Asked { param, constraint }| {
            service.text.compile(&constraint).map_err(|error| ApiError::invalid(param, error))
        };
        let (grammar, settings) = (grammar.map(compile).transpose()?, Arc::new(settings));

        let (tasks_each, results_each) = if width > 1 { (1, choices) } else { (choices, 1) };
        let task = |(max_tokens, prompt): &(usize, Arc<Prompt>), number: usize| Request {
            prompt: prompt.tokens.clone(),
            params: settings.clone(),
            max_tokens: *max_tokens,
            seed: seed.wrapping_add(number as u64),
            grammar: grammar.clone().map(|matcher| Box::new(matcher) as _),
            received: ticket.received,
        };
        let tasks = prompts.iter().flat_map(|prompt| (0..tasks_each).map(|number| task(prompt, number)));
        let reading =
            Reading { text: service.text.clone(), stops, calls, skip_special_tokens, min_tokens: settings.min_tokens };
        let choice = |(index, events)| Choice::new(index, events, prompts[index / choices].1.clone(), &reading);
        let all = engine.add_requests(tasks, results_each).into_iter().enumerate().map(choice).collect();
        Ok(Generation::new(all, choices, ticket, server.metrics.clone()))
    }
}

impl Length {
    fn after(self, prompt: &Prompt, param: &str, width: usize, service: &Service) -> Result<usize, ApiError> {
        let (context, length) = (service.plan.max_context_tokens() as usize, prompt.tokens.len());
        let longest = service.engine.config.max_length(length, width);
        let (least, most) = match self {
            Self::Asked(tokens) => (tokens, tokens),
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
