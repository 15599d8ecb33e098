//! Turns the engine's tokens for one choice into text, and parses that into thoughts, content and tool calls.

use std::sync::Arc;

use axum::http::StatusCode;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use schemars::JsonSchema;
use serde::Serialize;
use shardwright_engine::{Event, FinishReason, Token};
use shardwright_text::{Delta, Detokenizer, OutputParser, SpecialTokens, Vocabulary};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::ApiError;
use crate::prompt::{Echo, Prompt};

/// The output of one choice: what one token adds, or all of it once merged. Only a choice's
/// first output has `prefill_output`, and only its last has `finish`.
#[derive(Default)]
pub struct CompletionOutput {
    pub choice: usize,
    pub prefill_output: Option<PrefillOutput>,
    pub deltas: Vec<Delta>,
    pub tokens: Vec<DecodedToken>,
    pub is_reasoning: bool,
    /// If so, its tokens are counted but not reported.
    pub is_hidden: bool,
    /// Of all the choice's tokens so far, hidden or not.
    pub mean_log_probability: f32,
    pub finish: Option<FinishReason>,
    pub stop_reason: Option<StopReason>,
}

/// The one of the request's `stop` or `stop_token_ids` that ended a choice.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum StopReason {
    String(String),
    Token(u32),
}

pub struct PrefillOutput {
    pub prompt: Arc<Prompt>,
    /// One for each prompt token but the first. Empty unless they were asked for.
    pub prompt_logprobs: Vec<Token>,
    pub cached_tokens: usize,
}

impl PrefillOutput {
    /// A prompt token's id and log-probabilities. The first has none.
    pub fn token(&self, at: usize) -> (u32, Option<&Token>) {
        (self.prompt.tokens[at], at.checked_sub(1).and_then(|before| self.prompt_logprobs.get(before)))
    }
}

pub struct DecodedToken {
    pub token: Token,
    /// The text that this token adds, before it is parsed.
    pub text: String,
}

impl CompletionOutput {
    pub fn content(&self) -> String {
        self.deltas
            .iter()
            .filter_map(|delta| if let Delta::Content(text) = delta { Some(&**text) } else { None })
            .collect()
    }

    /// An output with nothing but this one's scores of the prompt.
    pub fn split_off_prompt_logprobs(&mut self) -> Self {
        let prefill_output = self.prefill_output.as_mut().map(|own| PrefillOutput {
            prompt: own.prompt.clone(),
            prompt_logprobs: std::mem::take(&mut own.prompt_logprobs),
            cached_tokens: own.cached_tokens,
        });
        Self { prefill_output, ..Self::default() }
    }

    /// The prompt, if this output starts with its echo.
    pub fn echo(&self) -> Option<(&PrefillOutput, &Echo)> {
        let prefill_output = self.prefill_output.as_ref()?;
        Some((prefill_output, prefill_output.prompt.echo.as_ref()?))
    }
}

/// How to turn tokens into text, for all choices of a request.
pub struct OutputOptions {
    pub vocabulary: Arc<Vocabulary>,
    /// Each choice gets a clone.
    pub parser: OutputParser,
    pub skip_special_tokens: bool,
    /// Stop strings are ignored in the first `min_tokens` tokens.
    pub min_tokens: usize,
    pub stop_tokens: Vec<u32>,
    /// Whether the text has the token that ended it.
    pub includes_stop_token: bool,
    /// If not, all calls but the first are dropped.
    pub parallel_calls: bool,
    pub hides_reasoning: bool,
}

/// The detokenizing state of one choice. Dropping it cancels its sequence.
pub struct Choice {
    index: usize,
    events: UnboundedReceiver<Event>,
    options: Arc<OutputOptions>,
    prefill_output: Option<PrefillOutput>,
    detokenizer: Detokenizer,
    parser: OutputParser,
    tokens: usize,
    log_probability: f32,
    calls: usize,
}

impl Choice {
    pub fn new(
        index: usize,
        events: UnboundedReceiver<Event>,
        prompt: Arc<Prompt>,
        options: Arc<OutputOptions>,
    ) -> Self {
        let mut parser = options.parser.clone();
        if prompt.opens_thought {
            parser.start_in_thought();
        }
        let special_tokens = if options.skip_special_tokens { parser.special_tokens() } else { SpecialTokens::All };
        let preceding = if prompt.is_continued { &prompt.tokens[..] } else { &[] };
        let detokenizer = Detokenizer::new(options.vocabulary.clone(), preceding, special_tokens);
        let prefill_output = Some(PrefillOutput { prompt, prompt_logprobs: Vec::new(), cached_tokens: 0 });
        Self { index, events, options, prefill_output, detokenizer, parser, tokens: 0, log_probability: 0.0, calls: 0 }
    }

    /// Waits for the next token, and returns it with any text that can now be sent.
    async fn next(&mut self) -> Result<CompletionOutput, ApiError> {
        loop {
            match (self.events.recv().await, &mut self.prefill_output) {
                (Some(Event::Generated(token, finish)), _) => {
                    return self.read(token, finish).map_err(ApiError::internal);
                }
                (Some(Event::Started { cached_tokens }), Some(prefill_output)) => {
                    prefill_output.cached_tokens = cached_tokens
                }
                (Some(Event::PromptLogprob(token)), Some(prefill_output)) => prefill_output.prompt_logprobs.push(token),
                (Some(Event::Failed(error)), _) => return Err(error.into()),
                _ => {
                    let cause = "the server stopped before the reply was complete";
                    return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
                }
            }
        }
    }

    fn read(&mut self, token: Option<Token>, finish: Option<FinishReason>) -> anyhow::Result<CompletionOutput> {
        let (id, is_end_token) = (token.as_ref().map(|token| token.id), finish == Some(FinishReason::EndToken));
        let stop_token = id.filter(|id| is_end_token && self.options.stop_tokens.contains(id));
        let is_shown = !is_end_token || (stop_token.is_some() && self.options.includes_stop_token);
        let mut text = id.filter(|_| is_shown).map(|id| self.detokenizer.push(id)).transpose()?.unwrap_or_default();
        if finish.is_some() {
            text += &self.detokenizer.pending()?;
        }
        self.tokens += 1;
        self.log_probability += token.as_ref().map_or(0.0, |token| token.log_probability);
        let mut deltas = self.parser.push(&text, self.tokens > self.options.min_tokens, finish.is_some());
        deltas.retain(|delta| self.is_wanted(delta));
        let stop_string = self.parser.stop_string().map(|stop| StopReason::String(stop.into()));
        Ok(CompletionOutput {
            choice: self.index,
            prefill_output: self.prefill_output.take(),
            deltas,
            tokens: Vec::from_iter(token.map(|token| DecodedToken { token, text })),
            is_reasoning: self.parser.is_reasoning(),
            is_hidden: self.parser.is_reasoning() && self.options.hides_reasoning,
            mean_log_probability: self.log_probability / self.tokens as f32,
            finish: stop_string.as_ref().map(|_| FinishReason::StopString).or(finish),
            stop_reason: stop_string.or(stop_token.map(StopReason::Token)),
        })
    }

    fn is_wanted(&mut self, delta: &Delta) -> bool {
        self.calls += usize::from(matches!(delta, Delta::Call(_)));
        match delta {
            Delta::Reasoning(_) => !self.options.hides_reasoning,
            Delta::Content(_) => true,
            Delta::Call(_) | Delta::Arguments(_) => self.options.parallel_calls || self.calls == 1,
        }
    }

    pub fn outputs(self) -> BoxStream<'static, Result<CompletionOutput, ApiError>> {
        let outputs = stream::unfold(Some(self), async |choice| {
            let mut choice = choice?;
            let output = choice.next().await;
            let has_more = output.as_ref().is_ok_and(|output| output.finish.is_none());
            Some((output, has_more.then_some(choice)))
        });
        outputs.boxed()
    }
}
