//! Turns the engine's tokens for one request into text: detokenizes, applies stop strings, and parses tool calls.

use std::convert::Infallible;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};
use shardwright_engine::{Event, FinishReason, Metrics, Token};
use shardwright_text::{Delta, Detokenizer, SpecialTokens, StopFilter, TextProcessor, ToolCallParser};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::admission::AdmittedRequest;
use crate::error::ApiError;
use crate::prompt::Prompt;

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

    /// Whether serialising it takes long enough to delay other tasks on the thread.
    pub fn is_long(&self) -> bool {
        self.tokens.len()
            + self.prefill_output.as_ref().map_or(0, |prefill_output| prefill_output.prompt_logprobs.len())
            > 64
    }
}

/// How to turn tokens into text, for all choices of a request.
pub struct OutputOptions {
    pub text: Arc<TextProcessor>,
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
                options.text.clone(),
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
                (Some(Event::Failed(cause)), _) => return Err(ApiError::internal(cause)),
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
    pub usage: Usage,
    pub admitted: AdmittedRequest,
    outcome: &'static str,
    metrics: Arc<Metrics>,
}

impl Generation {
    pub fn new(
        choices: Vec<Choice>,
        choices_per_prompt: usize,
        admitted: AdmittedRequest,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (count, outputs) = (choices.len(), choices.into_iter().map(Choice::outputs).collect());
        Self {
            outputs,
            choices: count,
            choices_per_prompt,
            usage: Usage::default(),
            admitted,
            outcome: "cancelled",
            metrics,
        }
    }

    /// The next output of any choice, or `None` when all have finished.
    pub async fn next(&mut self) -> Result<Option<CompletionOutput>, ApiError> {
        let Some(output) = self.outputs.next().await.transpose().inspect_err(|_| self.outcome = "failed")? else {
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

    /// Waits for all choices to finish, and merges each one's outputs into one.
    pub async fn whole(&mut self) -> Result<Vec<CompletionOutput>, ApiError> {
        let mut wholes: Vec<CompletionOutput> =
            (0..self.choices).map(|choice| CompletionOutput { choice, ..CompletionOutput::default() }).collect();
        while let Some(CompletionOutput { choice, prefill_output, deltas, tokens, finish }) = self.next().await? {
            let whole = &mut wholes[choice];
            whole.deltas.extend(deltas);
            whole.tokens.extend(tokens);
            (whole.prefill_output, whole.finish) = (whole.prefill_output.take().or(prefill_output), finish);
        }
        Ok(wholes)
    }

    /// Responds with server-sent events. `write` formats each output, and lastly the end (`Ok(None)`) or an error.
    pub fn streamed(
        self,
        write: impl FnMut(Result<Option<CompletionOutput>, ApiError>, Usage) -> Vec<String> + Send + 'static,
    ) -> Response {
        let batches = stream::unfold(Some((self, write)), async |state| {
            let (mut generation, mut write) = state?;
            let next = generation.next().await;
            let has_more = matches!(next, Ok(Some(_)));
            Some((write(next, generation.usage), has_more.then_some((generation, write))))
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
        let (request_id, seconds) = (&self.admitted.id, self.admitted.received.elapsed().as_secs_f64());
        self.metrics.request_duration.observe(seconds);
        tracing::info!(request_id, outcome, prompt_tokens, cached_tokens, completion_tokens, seconds, "generated");
    }
}
