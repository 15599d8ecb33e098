//! Times launches by the host's clock.

use std::time::Instant;

use anyhow::Result;
use shardwright_kernels::cuda::Cuda;
use shardwright_kernels::{Device, Op};

use crate::parts::harness::Harness;
use crate::workload::Size;

/// A trial runs for this long, so that the final synchronisation is negligible.
const TRIAL_SECONDS: f64 = 0.005;
const TRIALS: usize = 3;
/// The ops are repeated this often in one graph, so that the gaps between graph launches are negligible.
const ROUNDS: usize = 4;

type Timed<'a> = &'a dyn Fn(&mut Cuda) -> shardwright_kernels::Result<()>;

/// The seconds that all of `ops` take.
pub fn time(harness: Harness, cuda: &mut Cuda, ops: &[Op]) -> Result<f64> {
    let rounds = if harness.size == Size::Full { ROUNDS } else { 1 };
    Ok(time_after(harness, cuda, &|_| Ok(()), &ops.repeat(rounds))? / rounds as f64)
}

/// For ops that overwrite their input. `reset` restores it before each run, and is included in the time.
pub fn time_after(harness: Harness, cuda: &mut Cuda, reset: Timed, ops: &[Op]) -> Result<f64> {
    let launches = |device: &mut dyn Device| ops.iter().try_for_each(|op| device.run(*op));
    reset(cuda)?;
    launches(cuda)?;
    let recording = harness.record(cuda, &launches)?;
    let once = |cuda: &mut Cuda| reset(cuda).and_then(|()| recording.replay(cuda));
    let times = if harness.size == Size::Full { (TRIAL_SECONDS / trial(cuda, 1, &once)?).ceil() as u32 } else { 1 };
    best_of(harness, cuda, times, &once)
}

/// The seconds for one call of `once`, from the fastest of a few trials of `times` calls each.
pub fn best_of(harness: Harness, cuda: &mut Cuda, times: u32, once: Timed) -> Result<f64> {
    let trials = if harness.size == Size::Full { TRIALS } else { 1 };
    (0..trials).try_fold(f64::INFINITY, |best, _| Ok(best.min(trial(cuda, times, once)?)))
}

fn trial(cuda: &mut Cuda, times: u32, once: Timed) -> Result<f64> {
    cuda.read(0, &mut [0])?;
    let start = Instant::now();
    (0..times).try_for_each(|_| once(cuda))?;
    cuda.read(0, &mut [0])?;
    Ok(start.elapsed().as_secs_f64() / f64::from(times))
}
