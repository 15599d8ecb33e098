//! A running request: merges the outputs of its choices, and counts their tokens and their memory.

use std::sync::Arc;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt};
use shardwright_engine::{Metrics, Token};
use shardwright_text::Delta;

use crate::admission::AdmittedRequest;
use crate::choice::{Choice, CompletionOutput, DecodedToken};
use crate::error::ApiError;
use crate::response::Event;

/// A byte of output is kept in strings that double, and copied when it is written.
pub const MEMORY_PER_BYTE: usize = 4;
/// A call's id and its place in the reply's lists, with the text that may follow it.
const MEMORY_PER_CALL: usize = 2 << 10;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of `completion_tokens` that were thoughts.
    pub reasoning_tokens: usize,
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
        let Some(mut output) = next.transpose().inspect_err(|_| self.outcome = "failed")? else {
            self.outcome = "completed";
            return Ok(None);
        };
        self.usage.completion_tokens += output.tokens.len();
        self.usage.reasoning_tokens += if output.is_reasoning { output.tokens.len() } else { 0 };
        if let Some(prefill_output) =
            output.prefill_output.as_ref().filter(|_| output.choice % self.choices_per_prompt == 0)
        {
            self.usage.prompt_tokens += prefill_output.prompt.tokens.len();
            self.usage.cached_tokens += prefill_output.cached_tokens;
        }
        output.tokens.retain(|_| !output.is_hidden);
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
        for _ in output.deltas.iter().filter(|delta| matches!(delta, Delta::Call(_))) {
            self.admitted.memory.grow(MEMORY_PER_CALL)?;
        }
        Ok(output)
    }

    /// Waits for all choices to finish, and merges each one's outputs into one.
    pub async fn whole(&mut self) -> Result<Vec<CompletionOutput>, ApiError> {
        let mut wholes: Vec<CompletionOutput> =
            (0..self.choices).map(|choice| CompletionOutput { choice, ..CompletionOutput::default() }).collect();
        while let Some(output) = self.next().await? {
            let CompletionOutput { choice, prefill_output, deltas, tokens, finish, stop_reason, .. } = output;
            let whole = &mut wholes[choice];
            deltas.into_iter().for_each(|delta| delta.append_to(&mut whole.deltas));
            whole.tokens.extend(tokens.into_iter().filter(|_| self.keeps_tokens));
            whole.prefill_output = whole.prefill_output.take().or(prefill_output);
            (whole.finish, whole.stop_reason) = (finish, stop_reason);
            whole.mean_log_probability = output.mean_log_probability;
        }
        Ok(wholes)
    }

    /// Server-sent events. `write` formats each output, and lastly the end (`Ok(None)`) or an error.
    pub fn streamed(
        self,
        write: impl FnMut(Result<Option<CompletionOutput>, ApiError>, Usage) -> Vec<Event> + Send + 'static,
    ) -> impl Stream<Item = Event> {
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
        let (Usage { prompt_tokens, cached_tokens, completion_tokens, .. }, outcome) = (self.usage, self.outcome);
        let (request_id, seconds) = (&self.admitted.id, self.admitted.received.elapsed().as_secs_f64());
        self.metrics.request_duration.observe(seconds);
        tracing::info!(request_id, outcome, prompt_tokens, cached_tokens, completion_tokens, seconds, "generated");
    }
}
