//! Runs a request's grammar: its trial, its compilation, and then the bitmasks that the engine asks for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sha2::{Digest, Sha256};
use shardwright_engine::{Grammar, GrammarAnswer, GrammarJob, GrammarOutcome, RequestError, Reservation};
use shardwright_text::{GrammarSource, Matcher, TextProcessor, TrialLimits, Verdict};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::limits;
use crate::pools::{Pool, Pools, STACK_BYTES, cpu_time};

/// Nearly all grammars compile within these. The others are tried again, in a line of their own.
const QUICK: TrialLimits =
    TrialLimits { cpu_time: Duration::from_millis(100), heap_bytes: 4 << 20, stack_bytes: 1 << 20 };
const SLOW: TrialLimits = TrialLimits {
    cpu_time: limits::GRAMMAR_CPU_TIME,
    heap_bytes: limits::GRAMMAR_HEAP_BYTES,
    stack_bytes: STACK_BYTES / 2,
};
/// What one bitmask may add to a grammar's memory, given llguidance's limits on its work.
const BITMASK_BYTES: usize = 16 << 20;
/// A grammar is slow while its recent bitmasks have taken longer than this.
const SLOW_BITMASK: Duration = Duration::from_millis(5);
/// How long a grammar may keep its thread, if more of its sequences are waiting.
const TIME_SLICE: Duration = Duration::from_millis(2);
const SHORT_SOURCE_BYTES: usize = 16 << 10;
const REMEMBERED_TRIALS: usize = 1024;

/// The outcomes of recent trials, by the hash of the source. Clients send the same schemas again and again.
pub struct Trials {
    known: Mutex<HashMap<[u8; 32], Trial>>,
    /// Limits the line for slow trials, whose requests could otherwise take every place in the queue.
    slow_line: Semaphore,
}

impl Default for Trials {
    fn default() -> Self {
        Self { known: Mutex::default(), slow_line: Semaphore::new(limits::SLOW_GRAMMARS) }
    }
}

#[derive(Clone)]
struct Trial {
    verdict: Verdict,
    is_quick: bool,
}

impl Trials {
    async fn outcome(&self, source: &GrammarSource, pools: &Pools, memory: &Reservation) -> Result<Trial, ApiError> {
        let key = Sha256::digest(source.as_str()).into();
        if let Some(known) = self.known().get(&key) {
            return Ok(known.clone());
        }
        let attempt = async |limits: TrialLimits, pool: &Pool, is_quick| {
            let place = pool.enter().await?;
            // Another request may have had the same grammar tried meanwhile.
            if let Some(known) = self.known().get(&key) {
                return Ok(known.clone());
            }
            let _memory = memory.scratch(limits.memory())?;
            let verdict =
                limits.trial(source, place.priority).await.map_err(|error| ApiError::internal(format!("{error:#}")))?;
            Ok::<_, ApiError>(Trial { verdict, is_quick })
        };
        let first = if source.as_str().len() <= SHORT_SOURCE_BYTES { &pools.short_trials } else { &pools.long_trials };
        let mut outcome = attempt(QUICK, first, true).await?;
        if let Trial { verdict: Verdict::OverLimit(_), is_quick: true } = outcome {
            let _place = self.slow_line.try_acquire().or(Err(ApiError::overloaded()))?;
            outcome = attempt(SLOW, &pools.slow_grammars, false).await?;
        }
        let mut known = self.known();
        if known.len() == REMEMBERED_TRIALS {
            known.clear();
        }
        known.insert(key, outcome.clone());
        Ok(outcome)
    }

    fn known(&self) -> MutexGuard<'_, HashMap<[u8; 32], Trial>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Compiles a grammar, and starts the task that answers the engine. That ends with the request's last sequence.
pub async fn start(
    StructuredOutput { param, source }: StructuredOutput,
    text: Arc<TextProcessor>,
    trials: &Trials,
    pools: &Arc<Pools>,
    memory: Reservation,
) -> Result<Grammar, ApiError> {
    let (limits, pool, peak_bytes) = match trials.outcome(&source, pools, &memory).await? {
        Trial { verdict: Verdict::Compiles { peak_bytes }, is_quick: true } => {
            (QUICK, &pools.quick_grammars, peak_bytes)
        }
        Trial { verdict: Verdict::Compiles { peak_bytes }, .. } => (SLOW, &pools.slow_grammars, peak_bytes),
        Trial { verdict: Verdict::Invalid(cause) | Verdict::OverLimit(cause), .. } => {
            return Err(ApiError::invalid(param, cause));
        }
    };
    let (sender, jobs) = unbounded_channel();
    let compile = move || {
        let scratch = memory.scratch(peak_bytes + limits.stack_bytes + BITMASK_BYTES)?;
        let (matcher, took) = timed(|| text.compile(&source));
        let matcher = matcher.map_err(|error| ApiError::invalid(param, error))?;
        drop(scratch);
        memory.grow(matcher.memory())?;
        Ok(GrammarTask { reserved: matcher.memory(), matcher, param, jobs, memory, recent_time: took / 4 })
    };
    // On a new thread, so that the pages of a deep recursion are freed with its stack.
    let on_new_thread = || {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(compile).map_err(ApiError::internal)?;
        thread.join().unwrap_or_else(|_| Err(ApiError::internal("compiling the grammar failed")))
    };
    let task = pool.run(on_new_thread).await??;
    let grammar = Grammar { first_bitmask: task.matcher.first_bitmask.clone(), sequence: 0, jobs: sender };
    tokio::spawn(task.run(pools.clone()));
    Ok(grammar)
}

struct GrammarTask {
    matcher: Matcher,
    param: &'static str,
    jobs: UnboundedReceiver<GrammarJob>,
    memory: Reservation,
    /// The part of `memory` that is for the matcher.
    reserved: usize,
    /// A moving average of the CPU time for a bitmask.
    recent_time: Duration,
}

impl GrammarTask {
    async fn run(mut self, pools: Arc<Pools>) -> Result<(), ApiError> {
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
            (self.recent_time, spent) = ((self.recent_time * 3 + took) / 4, spent + took);
            (job.answer)(GrammarAnswer { outcome, is_slow: self.is_slow() });
            next = (spent < TIME_SLICE).then(|| self.jobs.try_recv().ok()).flatten();
        }
        self
    }

    fn accept(&mut self, job: &GrammarJob) -> Result<GrammarOutcome, RequestError> {
        // This fails only if it did after the last job. The matcher must then grow no further.
        self.reserve_growth()?;
        let outcome = self.matcher.accept_token(job.sequence, job.token, job.needs_bitmask);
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

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = cpu_time();
    (work(), cpu_time().saturating_sub(start))
}
