//! Gives each new grammar its trial, and remembers the outcome.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sha2::{Digest, Sha256};
use shardwright_engine::Reservation;
use shardwright_text::{GrammarSource, TrialLimits, Verdict};
use tokio::sync::Semaphore;

use crate::error::ApiError;
use crate::limits;
use crate::pools::{Pool, Pools, STACK_BYTES};

/// Nearly all grammars compile within these. The others are tried again, in a line of their own.
pub const QUICK: TrialLimits =
    TrialLimits { cpu_time: Duration::from_millis(100), heap_bytes: 4 << 20, stack_bytes: 1 << 20 };
pub const SLOW: TrialLimits = TrialLimits {
    cpu_time: limits::GRAMMAR_CPU_TIME,
    heap_bytes: limits::GRAMMAR_HEAP_BYTES,
    stack_bytes: STACK_BYTES / 2,
};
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
pub struct Trial {
    pub verdict: Verdict,
    pub is_quick: bool,
}

impl Trials {
    pub async fn outcome(
        &self,
        source: &GrammarSource,
        pools: &Pools,
        memory: &Reservation,
    ) -> Result<Trial, ApiError> {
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
