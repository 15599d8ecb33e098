//! The task that makes a request's bitmasks, as the engine asks for them.

use std::sync::Arc;
use std::time::Duration;

use shardwright_engine::{GrammarAnswer, GrammarJob, GrammarJobKind, GrammarOutcome, RequestError, Reservation};
use shardwright_text::Matcher;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::error::ApiError;
use crate::pools::{Pools, timed};

/// A grammar is slow while its recent bitmasks have taken longer than this.
const SLOW_BITMASK: Duration = Duration::from_millis(5);
/// How long a grammar may keep its thread, if more of its sequences are waiting.
const TIME_SLICE: Duration = Duration::from_millis(2);

pub struct GrammarTask {
    pub matcher: Matcher,
    pub param: &'static str,
    pub jobs: UnboundedReceiver<GrammarJob>,
    pub memory: Reservation,
    /// The part of `memory` that is for the matcher.
    pub reserved: usize,
    /// A moving average of the CPU time for a bitmask.
    pub recent_time: Duration,
}

impl GrammarTask {
    pub async fn run(mut self, pools: Arc<Pools>) -> Result<(), ApiError> {
        while let Some(job) = self.jobs.recv().await {
            let pool = if self.is_slow() { &pools.slow_bitmasks } else { &pools.quick_bitmasks };
            self = pool.run(move || self.answer_for_a_while(job)).await?;
        }
        Ok(())
    }

    fn answer_for_a_while(mut self, first: GrammarJob) -> Self {
        let (mut next, mut spent) = (Some(first), Duration::ZERO);
        // Once the channel is closed, the sequences have gone, and nobody waits for the jobs that are left in it.
        while let Some(job) = next.filter(|_| !self.jobs.is_closed()) {
            let (outcome, took) = timed(|| self.accept(&job));
            let bitmasks = if matches!(job.kind, GrammarJobKind::LookAhead) { job.tokens.len() as u32 } else { 1 };
            (self.recent_time, spent) = ((self.recent_time * 3 + took / bitmasks) / 4, spent + took);
            (job.answer)(GrammarAnswer { outcome, is_slow: self.is_slow() });
            next = (spent < TIME_SLICE).then(|| self.jobs.try_recv().ok()).flatten();
        }
        self
    }

    fn accept(&mut self, job: &GrammarJob) -> Result<GrammarOutcome, RequestError> {
        // This fails only if it did after the last job. The matcher must then grow no further.
        self.reserve_growth()?;
        let outcome = match job.kind {
            GrammarJobKind::Accept { needs_bitmask } => {
                self.matcher.accept_tokens(job.sequence, &job.tokens, needs_bitmask)
            }
            GrammarJobKind::LookAhead => {
                Ok(GrammarOutcome::Incomplete(self.matcher.look_ahead(job.sequence, &job.tokens)))
            }
        };
        self.reserve_growth()?;
        outcome.map_err(|error| RequestError::Invalid(format!("`{}`: {error}", self.param).into()))
    }

    fn reserve_growth(&mut self) -> Result<(), RequestError> {
        let growth = self.matcher.memory().saturating_sub(self.reserved);
        self.memory.grow(growth).map(|()| self.reserved += growth).map_err(RequestError::Memory)
    }

    fn is_slow(&self) -> bool {
        self.recent_time > SLOW_BITMASK
    }
}
