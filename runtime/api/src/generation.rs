//! One request's tokens, turned into pieces of text. Streamed or not, a reply is made of these.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;

use super::ApiError;
use super::intake::Ticket;
use super::prompt::Prompt;
use shardwright_engine::Metrics;
use shardwright_engine::{Event, FinishReason, Token};
use shardwright_text::{CallParser, Decoder, Part, Specials, StopFilter, Text};

/// Some of one choice. Its first piece has the prompt, and its last the finish.
#[derive(Default)]
pub struct Piece {
    pub choice: usize,
    pub start: Option<Start>,
    pub parts: Vec<Part>,
    pub tokens: Vec<Spoken>,
    pub finish: Option<FinishReason>,
}

pub struct Start {
    pub prompt: Arc<Prompt>,
    /// Its tokens but the first, if they were scored.
    pub scores: Vec<Token>,
    cached_tokens: usize,
}

pub struct Spoken {
    pub token: Token,
    /// The text that it completes, before stop strings and calls are looked for.
    pub text: String,
}

impl Piece {
    pub fn content(&self) -> String {
        self.parts.iter().filter_map(|part| if let Part::Content(text) = part { Some(&**text) } else { None }).collect()
    }

    pub fn mean_log_probability(&self) -> f32 {
        self.tokens.iter().map(|spoken| spoken.token.log_probability).sum::<f32>() / self.tokens.len().max(1) as f32
    }

    /// Whether writing it out takes long enough to keep others waiting.
    pub fn is_long(&self) -> bool {
        self.tokens.len() + self.start.as_ref().map_or(0, |start| start.scores.len()) > 64
    }
}

/// How the choices of one request are read.
pub struct Reading {
    pub text: Arc<Text>,
    pub stops: StopFilter,
    pub calls: Option<CallParser>,
    pub skip_special_tokens: bool,
    /// No stop string counts within so many tokens.
    pub min_tokens: usize,
}

/// Dropping it cancels its sequence.
pub struct Choice {
    index: usize,
    events: UnboundedReceiver<Event>,
    start: Option<Start>,
    decoder: Decoder,
    stops: StopFilter,
    calls: Option<CallParser>,
    unstoppable: usize,
}

impl Choice {
    pub fn new(index: usize, events: UnboundedReceiver<Event>, prompt: Arc<Prompt>, reading: &Reading) -> Self {
        let markers = Specials::Only(reading.calls.as_ref().map_or(&[], CallParser::markers));
        let specials = if reading.skip_special_tokens { markers } else { Specials::All };
        Self {
            index,
            events,
            decoder: Decoder::new(
                reading.text.clone(),
                if prompt.is_continued { &prompt.tokens } else { &[] },
                specials,
            ),
            start: Some(Start { prompt, scores: Vec::new(), cached_tokens: 0 }),
            stops: reading.stops.clone(),
            calls: reading.calls.clone(),
            unstoppable: reading.min_tokens,
        }
    }

    /// The next token, with whatever text it releases.
    async fn next(&mut self) -> Result<Piece, ApiError> {
        loop {
            match (self.events.recv().await, &mut self.start) {
                (Some(Event::Generated(token, finish)), _) => {
                    return self.read(token, finish).map_err(ApiError::internal);
                }
                (Some(Event::Started { cached_tokens }), Some(start)) => start.cached_tokens = cached_tokens,
                (Some(Event::PromptLogprob(token)), Some(start)) => start.scores.push(token),
                (Some(Event::Failed(cause)), _) => return Err(ApiError::internal(cause)),
                _ => {
                    let cause = "the server stopped before the reply was complete";
                    return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
                }
            }
        }
    }

    fn read(&mut self, token: Option<Token>, mut finish: Option<FinishReason>) -> anyhow::Result<Piece> {
        let mut fresh = match &token {
            Some(token) if finish != Some(FinishReason::EndToken) => self.decoder.push(token.id)?,
            _ => String::new(),
        };
        if finish.is_some() {
            fresh += &self.decoder.pending()?;
        }
        let (mut text, stopped) = if self.unstoppable > 0 { (fresh.clone(), false) } else { self.stops.push(&fresh) };
        self.unstoppable = self.unstoppable.saturating_sub(1);
        finish = stopped.then_some(FinishReason::StopString).or(finish);
        if finish.is_some() {
            text += &self.stops.flush();
        }
        let parts = match &mut self.calls {
            Some(calls) => calls.push(&text, finish.is_some()),
            None => vec![Part::Content(text)],
        };
        let tokens = Vec::from_iter(token.map(|token| Spoken { token, text: fresh }));
        Ok(Piece { choice: self.index, start: self.start.take(), parts, tokens, finish })
    }

    fn pieces(self) -> BoxStream<'static, Result<Piece, ApiError>> {
        let pieces = stream::unfold(Some(self), async |choice| {
            let mut choice = choice?;
            let piece = choice.next().await;
            let goes_on = piece.as_ref().is_ok_and(|piece| piece.finish.is_none());
            Some((piece, goes_on.then_some(choice)))
        });
        pieces.boxed()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

/// All the choices of one request. Dropping it cancels them, and frees their seats.
pub struct Generation {
    pieces: SelectAll<BoxStream<'static, Result<Piece, ApiError>>>,
    choices: usize,
    choices_per_prompt: usize,
    pub usage: Usage,
    pub ticket: Ticket,
    outcome: &'static str,
    metrics: Arc<Metrics>,
}

impl Generation {
    pub fn new(choices: Vec<Choice>, choices_per_prompt: usize, ticket: Ticket, metrics: Arc<Metrics>) -> Self {
        let (count, pieces) = (choices.len(), choices.into_iter().map(Choice::pieces).collect());
        Self {
            pieces,
            choices: count,
            choices_per_prompt,
            usage: Usage::default(),
            ticket,
            outcome: "cancelled",
            metrics,
        }
    }

    /// The next piece of any choice.
    pub async fn next(&mut self) -> Result<Option<Piece>, ApiError> {
        let Some(piece) = self.pieces.next().await.transpose().inspect_err(|_| self.outcome = "failed")? else {
            self.outcome = "completed";
            return Ok(None);
        };
        self.usage.completion_tokens += piece.tokens.len();
        if let Some(start) = piece.start.as_ref().filter(|_| piece.choice % self.choices_per_prompt == 0) {
            self.usage.prompt_tokens += start.prompt.tokens.len();
            self.usage.cached_tokens += start.cached_tokens;
        }
        Ok(Some(piece))
    }

    /// Each choice as one piece.
    pub async fn whole(&mut self) -> Result<Vec<Piece>, ApiError> {
        let mut wholes: Vec<Piece> = (0..self.choices).map(|choice| Piece { choice, ..Piece::default() }).collect();
        while let Some(Piece { choice, start, parts, tokens, finish }) = self.next().await? {
            let whole = &mut wholes[choice];
            whole.parts.extend(parts);
            whole.tokens.extend(tokens);
            (whole.start, whole.finish) = (whole.start.take().or(start), finish);
        }
        Ok(wholes)
    }

    /// Server-sent events. `write` gives their data for each piece, and then for the end or the error.
    pub fn streamed(
        self,
        write: impl FnMut(Result<Option<Piece>, ApiError>, Usage) -> Vec<String> + Send + 'static,
    ) -> Response {
        let batches = stream::unfold(Some((self, write)), async |state| {
            let (mut generation, mut write) = state?;
            let next = generation.next().await;
            let goes_on = matches!(next, Ok(Some(_)));
            Some((write(next, generation.usage), goes_on.then_some((generation, write))))
        });
        events(batches.flat_map(stream::iter))
    }
}

fn events(data: impl Stream<Item = String> + Send + 'static) -> Response {
    Sse::new(data.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data)))).into_response()
}

impl Drop for Generation {
    fn drop(&mut self) {
        let (Usage { prompt_tokens, cached_tokens, completion_tokens }, outcome) = (self.usage, self.outcome);
        let (request_id, seconds) = (&self.ticket.id, self.ticket.received.elapsed().as_secs_f64());
        self.metrics.request_duration.observe(seconds);
        tracing::info!(request_id, outcome, prompt_tokens, cached_tokens, completion_tokens, seconds, "generated");
    }
}
