//! Turns the engine's tokens for one request into text: detokenizes, applies stop strings, and parses tool calls.

use std::sync::Arc;

use axum::http::StatusCode;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};
use shardwright_engine::{Event, FinishReason, Metrics, Token};
use shardwright_text::{Delta, Detokenizer, SpecialTokens, StopFilter, ToolCallParser, Vocabulary};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::admission::AdmittedRequest;
use crate::error::ApiError;
use crate::json_writer::Json;
use crate::prompt::{Echo, Prompt};

/// A byte of output is kept in strings that double, and copied when it is written.
pub const MEMORY_PER_BYTE: usize = 4;

/// The output of one choice: what one token adds, or all of it once merged by [`Generation::whole`]. Only a choice's
/// first output has `prefill_output`, and only its last has `finish`.
#[derive(Default)]
pub struct CompletionOutput {
    pub choice: usize,
    pub prefill_output: Option<PrefillOutput>,
    pub deltas: Vec<Delta>,
    pub tokens: Vec<DecodedToken>,
    pub finish: Option<FinishReason>,
}

pub struct PrefillOutput {
    pub prompt: Arc<Prompt>,
    /// One for each prompt token but the first. Empty unless they were asked for.
    pub prompt_logprobs: Vec<Token>,
    cached_tokens: usize,
}

impl PrefillOutput {
    /// A prompt token's id and log-probabilities. The first has none.
    pub fn token(&self, at: usize) -> (u32, Option<&Token>) {
        (self.prompt.tokens[at], at.checked_sub(1).and_then(|before| self.prompt_logprobs.get(before)))
    }
}

pub struct DecodedToken {
    pub token: Token,
    /// The text that this token adds, before stop strings and tool calls are cut out.
    pub text: String,
}

impl CompletionOutput {
    pub fn content(&self) -> String {
        self.deltas
            .iter()
            .filter_map(|delta| if let Delta::Content(text) = delta { Some(&**text) } else { None })
            .collect()
    }

    pub fn mean_log_probability(&self) -> f32 {
        self.tokens.iter().map(|decoded| decoded.token.log_probability).sum::<f32>() / self.tokens.len().max(1) as f32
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
    pub stops: StopFilter,
    pub calls: Option<ToolCallParser>,
    pub skip_special_tokens: bool,
    /// Stop strings are ignored in the first `min_tokens` tokens.
    pub min_tokens: usize,
}

/// The detokenizing state of one choice. Dropping it cancels its sequence.
pub struct Choice {
    index: usize,
    events: UnboundedReceiver<Event>,
    prefill_output: Option<PrefillOutput>,
    detokenizer: Detokenizer,
    stops: StopFilter,
    calls: Option<ToolCallParser>,
    min_tokens_left: usize,
}

impl Choice {
    pub fn new(index: usize, events: UnboundedReceiver<Event>, prompt: Arc<Prompt>, options: &OutputOptions) -> Self {
        let markers = SpecialTokens::Only(options.calls.as_ref().map_or(&[], ToolCallParser::markers));
        let special_tokens = if options.skip_special_tokens { markers } else { SpecialTokens::All };
        Self {
            index,
            events,
            detokenizer: Detokenizer::new(
                options.vocabulary.clone(),
                if prompt.is_continued { &prompt.tokens } else { &[] },
                special_tokens,
            ),
            prefill_output: Some(PrefillOutput { prompt, prompt_logprobs: Vec::new(), cached_tokens: 0 }),
            stops: options.stops.clone(),
            calls: options.calls.clone(),
            min_tokens_left: options.min_tokens,
        }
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

    fn read(&mut self, token: Option<Token>, mut finish: Option<FinishReason>) -> anyhow::Result<CompletionOutput> {
        let mut new_text = match &token {
            Some(token) if finish != Some(FinishReason::EndToken) => self.detokenizer.push(token.id)?,
            _ => String::new(),
        };
        if finish.is_some() {
            new_text += &self.detokenizer.pending()?;
        }
        let (mut text, stopped) =
            if self.min_tokens_left > 0 { (new_text.clone(), false) } else { self.stops.push(&new_text) };
        self.min_tokens_left = self.min_tokens_left.saturating_sub(1);
        finish = stopped.then_some(FinishReason::StopString).or(finish);
        if finish.is_some() {
            text += &self.stops.flush();
        }
        let deltas = match &mut self.calls {
            Some(calls) => calls.push(&text, finish.is_some()),
            None => vec![Delta::Content(text)],
        };
        let tokens = Vec::from_iter(token.map(|token| DecodedToken { token, text: new_text }));
        Ok(CompletionOutput { choice: self.index, prefill_output: self.prefill_output.take(), deltas, tokens, finish })
    }

    fn outputs(self) -> BoxStream<'static, Result<CompletionOutput, ApiError>> {
        let outputs = stream::unfold(Some(self), async |choice| {
            let mut choice = choice?;
            let output = choice.next().await;
            let has_more = output.as_ref().is_ok_and(|output| output.finish.is_none());
            Some((output, has_more.then_some(choice)))
        });
        outputs.boxed()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

/// All the choices of a running request. Dropping it cancels them, and releases their queue permits.
pub struct Generation {
    outputs: SelectAll<BoxStream<'static, Result<CompletionOutput, ApiError>>>,
    choices: usize,
    choices_per_prompt: usize,
    keeps_tokens: bool,
    pub usage: Usage,
    pub admitted: AdmittedRequest,
    outcome: &'static str,
    metrics: Arc<Metrics>,
}

impl Generation {
    pub fn new(
        choices: Vec<Choice>,
        choices_per_prompt: usize,
        keeps_tokens: bool,
        admitted: AdmittedRequest,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (count, outputs) = (choices.len(), choices.into_iter().map(Choice::outputs).collect());
        Self {
            outputs,
            choices: count,
            choices_per_prompt,
            keeps_tokens,
            usage: Usage::default(),
            admitted,
            outcome: "cancelled",
            metrics,
        }
    }

    /// The next output of any choice, or `None` when all have finished.
    pub async fn next(&mut self) -> Result<Option<CompletionOutput>, ApiError> {
        let next = self.outputs.next().await.map(|output| self.account_for(output?));
        let Some(output) = next.transpose().inspect_err(|_| self.outcome = "failed")? else {
            self.outcome = "completed";
            return Ok(None);
        };
        self.usage.completion_tokens += output.tokens.len();
        if let Some(prefill_output) =
            output.prefill_output.as_ref().filter(|_| output.choice % self.choices_per_prompt == 0)
        {
            self.usage.prompt_tokens += prefill_output.prompt.tokens.len();
            self.usage.cached_tokens += prefill_output.cached_tokens;
        }
        Ok(Some(output))
    }

    /// Reserves memory for the text, and returns what the engine reserved for tokens that are not kept.
    fn account_for(&self, output: CompletionOutput) -> Result<CompletionOutput, ApiError> {
        for DecodedToken { token, text } in &output.tokens {
            if !self.keeps_tokens {
                self.admitted.memory.shrink(Token::memory(token.alternatives.len()));
            }
            self.admitted.memory.grow(text.len() * MEMORY_PER_BYTE)?;
        }
        Ok(output)
    }

    /// Waits for all choices to finish, and merges each one's outputs into one.
    pub async fn whole(&mut self) -> Result<Vec<CompletionOutput>, ApiError> {
        let mut wholes: Vec<CompletionOutput> =
            (0..self.choices).map(|choice| CompletionOutput { choice, ..CompletionOutput::default() }).collect();
        while let Some(CompletionOutput { choice, prefill_output, deltas, tokens, finish }) = self.next().await? {
            let whole = &mut wholes[choice];
            deltas.into_iter().for_each(|delta| delta.append_to(&mut whole.deltas));
            whole.tokens.extend(tokens.into_iter().filter(|_| self.keeps_tokens));
            (whole.prefill_output, whole.finish) = (whole.prefill_output.take().or(prefill_output), finish);
        }
        Ok(wholes)
    }

    /// The data of server-sent events. `write` formats each output, and lastly the end (`Ok(None)`) or an error.
    pub fn streamed(
        self,
        write: impl FnMut(Result<Option<CompletionOutput>, ApiError>, Usage) -> Vec<Json> + Send + 'static,
    ) -> impl Stream<Item = Json> {
        let batches = stream::unfold(Some((self, write)), async |state| {
            let (mut generation, mut write) = state?;
            let next = generation.next().await;
            let has_more = matches!(next, Ok(Some(_)));
            Some((write(next, generation.usage), has_more.then_some((generation, write))))
        });
        batches.flat_map(stream::iter)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let (Usage { prompt_tokens, cached_tokens, completion_tokens }, outcome) = (self.usage, self.outcome);
        let (request_id, seconds) = (&self.admitted.id, self.admitted.received.elapsed().as_secs_f64());
        self.metrics.request_duration.observe(seconds);
        tracing::info!(request_id, outcome, prompt_tokens, cached_tokens, completion_tokens, seconds, "generated");
    }
}
