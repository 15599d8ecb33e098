//! Times launches by the host's clock.

use std::time::Instant;

use anyhow::Result;
use shardwright_kernels::cuda::Cuda;
use shardwright_kernels::{Device, Op};

use crate::parts::rig::Rig;
use crate::workload::Size;

/// Long enough that the wait at its end does not count.
const TRIAL_SECONDS: f64 = 0.005;
const TRIALS: usize = 3;
/// So many times over in one graph, so that the gaps between graphs do not count either.
const ROUNDS: usize = 4;

type Timed<'a> = &'a dyn Fn(&mut Cuda) -> shardwright_kernels::Result<()>;

/// The seconds that all of `ops` take.
pub fn time(rig: Rig, cuda: &mut Cuda, ops: &[Op]) -> Result<f64> {
    let rounds = if rig.size == Size::Full { ROUNDS } else { 1 };
    Ok(time_after(rig, cuda, &|_| Ok(()), &ops.repeat(rounds))? / rounds as f64)
}

/// For ops that use up their input, which `reset` writes anew each time. Its time counts.
pub fn time_after(rig: Rig, cuda: &mut Cuda, reset: Timed, ops: &[Op]) -> Result<f64> {
    let launches = |device: &mut dyn Device| ops.iter().try_for_each(|op| device.run(*op));
    reset(cuda)?;
    launches(cuda)?;
    let recording = rig.record(cuda, &launches)?;
    let once = |cuda: &mut Cuda| reset(cuda).and_then(|()| recording.replay(cuda));
    let times = if rig.size == Size::Full { (TRIAL_SECONDS / trial(cuda, 1, &once)?).ceil() as u32 } else { 1 };
    best_of(rig, cuda, times, &once)
}

/// The seconds for `once`, in the best of a few trials that each repeat it so many times.
pub fn best_of(rig: Rig, cuda: &mut Cuda, times: u32, once: Timed) -> Result<f64> {
    let trials = if rig.size == Size::Full { TRIALS } else { 1 };
    (0..trials).try_fold(f64::INFINITY, |best, _| Ok(best.min(trial(cuda, times, once)?)))
}

fn trial(cuda: &mut Cuda, times: u32, once: Timed) -> Result<f64> {
    cuda.read(0, &mut [0])?;
    let start = Instant::now();
    (0..times).try_for_each(|_| once(cuda))?;
    cuda.read(0, &mut [0])?;
    Ok(start.elapsed().as_secs_f64() / f64::from(times))
}
