//! Times decode steps of each size, so that speculation knows from the first request what a draft token costs.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use shardwright_planner::Plan;

use super::warmup::{run, widest_batch};
use crate::replica::Replica;

/// The sizes for a device without graphs, which does not pad its steps.
const ROWS: [u64; 13] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128];
/// Once a step takes so many times as long as one row, its time follows its rows, and larger ones need no measuring.
const COMPUTE_BOUND: f64 = 3.0;
/// Each size counts with its least time.
const ROUNDS: usize = 2;

/// By ascending rows. A larger step never has a smaller time.
#[derive(Clone, Default, Serialize)]
pub struct StepTimes {
    pub model: Vec<StepTime>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub draft: Vec<StepTime>,
}

#[derive(Clone, Copy, Serialize)]
pub struct StepTime {
    pub rows: usize,
    pub seconds: f64,
}

impl StepTimes {
    /// This overwrites parts of the KV cache, so it must come before any request.
    pub fn measure(replica: &Replica, plan: &Plan) -> Result<Self> {
        let draft = plan.ranks()[0].draft().map(|_| times(replica, plan, true)).transpose()?;
        Ok(Self { model: times(replica, plan, false)?, draft: draft.unwrap_or_default() })
    }
}

fn times(replica: &Replica, plan: &Plan, is_for_draft: bool) -> Result<Vec<StepTime>> {
    let mut sizes =
        if plan.is_on_gpus() { plan.graph_sizes() } else { ROWS.map(|rows| rows.min(plan.max_batch_rows())).into() };
    sizes.dedup();
    let mut times = Vec::from_iter(sizes.iter().map(|rows| StepTime { rows: *rows as usize, seconds: f64::INFINITY }));
    for _ in 0..ROUNDS {
        for index in 0..times.len() {
            let batch = widest_batch(plan, times[index].rows as u64, None);
            let (batch, start) = (if is_for_draft { batch.for_draft() } else { batch }, Instant::now());
            run(replica, batch)?;
            times[index].seconds = times[index].seconds.min(start.elapsed().as_secs_f64());
            // Two in a row, since one may have been disturbed.
            if index > 1 && times[index - 1..=index].iter().all(|it| it.seconds > COMPUTE_BOUND * times[0].seconds) {
                times.truncate(index + 1);
                break;
            }
        }
    }
    for index in (1..times.len()).rev() {
        times[index - 1].seconds = times[index - 1].seconds.min(times[index].seconds);
    }
    Ok(times)
}
