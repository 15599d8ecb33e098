//! Runs a request's grammar: its trial, its compilation, and then the bitmasks that the engine asks for.

mod task;
mod trials;

use std::sync::Arc;

use shardwright_engine::{Grammar, Reservation};
use shardwright_text::{TextProcessor, Verdict};
use tokio::sync::mpsc::unbounded_channel;

use self::task::GrammarTask;
pub use self::trials::Trials;
use self::trials::{QUICK, SLOW, Trial};
use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::pools::{Pools, STACK_BYTES, timed};

/// What one bitmask may add to a grammar's memory, given llguidance's limits on its work.
const BITMASK_BYTES: usize = 16 << 20;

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
