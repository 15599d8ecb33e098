//! The ranks of one replica: a thread each, all given the same work.

mod forward;
mod inputs;
mod linear;
mod logits;
mod pass;
mod rank;
mod sampler;
mod step;
mod tuning;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use shardwright_kernels::SharedMemoryCommunicator;
use shardwright_planner::Plan;

pub use self::inputs::{Shape, doubling_sizes, heads};
pub use self::logits::{Logits, RunningStep};
pub use self::rank::{Backend, Rank};
pub use self::sampler::Sampler;
pub use self::step::Step;
pub use self::tuning::Choice;

/// How soon a hang or an alarm is noticed.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(&mut Option<Rank>) + Send>;

/// Whoever learns that a device has failed puts the cause here, which fails the work on all ranks.
pub type Alarm = Arc<OnceLock<String>>;

pub struct Replica {
    /// Each rank's name in messages, and its queue.
    ranks: Vec<(String, mpsc::Sender<Job>)>,
    pulse: Pulse,
    alarm: Alarm,
    stall_timeout: Duration,
}

/// Counts progress, so that slow work can be told from a hang.
#[derive(Clone, Default)]
pub struct Pulse(Arc<AtomicU64>);

impl Pulse {
    pub fn beat(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl Replica {
    /// Starts a thread for each of `names`, and has `open` make its device there.
    pub fn start(
        plan: &Plan,
        names: Vec<String>,
        stall_timeout: Duration,
        open: impl Fn(usize, SharedMemoryCommunicator) -> Result<Backend> + Send + Sync + 'static,
    ) -> Result<Self> {
        let spawn = |(index, name)| {
            let (queue, jobs) = mpsc::channel::<Job>();
            std::thread::Builder::new().name(format!("rank-{index}")).spawn(move || {
                let mut rank = None;
                jobs.into_iter().for_each(|job| job(&mut rank));
                // The process is about to exit, and freeing a GPU by hand would race with the driver's own teardown.
                std::mem::forget(rank);
            })?;
            Ok((name, queue))
        };
        let ranks = names.into_iter().enumerate().map(spawn).collect::<Result<_>>()?;
        let replica = Self { ranks, pulse: Pulse::default(), alarm: Alarm::default(), stall_timeout };

        let (open, plan) = (Arc::new(open), Arc::new(plan.clone()));
        replica
            .dispatch(SharedMemoryCommunicator::group(replica.ranks.len()).into_iter().enumerate().map(
                |(index, peers)| {
                    let (open, plan, pulse) = (open.clone(), plan.clone(), replica.pulse.clone());
                    move |slot: &mut Option<Rank>| {
                        *slot = Some(Rank { index, backend: open(index, peers)?, plan, pulse });
                        Ok(())
                    }
                },
            ))?
            .wait()?;
        Ok(replica)
    }

    /// Runs `work` on all ranks at once. After an error, the replica is of no more use.
    pub fn each<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Rank) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        self.begin_each(work)?.wait()
    }

    /// Starts the model on `step`, which also makes a first draw for each sampled row.
    pub fn begin(&self, step: Step) -> Result<RunningStep<'_>> {
        RunningStep::begin(self, step)
    }

    /// Whether a step may begin before the last has finished, and take that one's tokens from the device.
    pub fn queues_steps(&self) -> Result<bool> {
        Ok(self.each(|rank| rank.queues_steps())?.into_iter().all(|queues| queues))
    }

    pub fn alarm(&self) -> Alarm {
        self.alarm.clone()
    }

    pub fn health(&self) -> Result<()> {
        self.alarm.get().map_or(Ok(()), |cause| Err(anyhow!("{cause}")))
    }

    pub fn name(&self, rank: usize) -> &str {
        &self.ranks[rank].0
    }

    fn begin_each<T: Send + 'static>(
        &self,
        work: impl Fn(&mut Rank) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Pending<'_, T>> {
        let work = Arc::new(work);
        self.dispatch(self.ranks.iter().map(|_| {
            let work = work.clone();
            move |slot: &mut Option<Rank>| work(slot.as_mut().context("it never started")?)
        }))
    }

    fn dispatch<T: Send + 'static>(
        &self,
        jobs: impl Iterator<Item = impl FnOnce(&mut Option<Rank>) -> Result<T> + Send + 'static>,
    ) -> Result<Pending<'_, T>> {
        let (reply, replies) = mpsc::channel();
        for (index, (job, (name, queue))) in jobs.zip(&self.ranks).enumerate() {
            let reply = reply.clone();
            queue
                .send(Box::new(move |slot| drop(reply.send((index, survive(|| job(slot)))))))
                .map_err(|_| anyhow!("{name} has crashed"))?;
        }
        Ok(Pending { replica: self, replies })
    }
}

struct Pending<'a, T> {
    replica: &'a Replica,
    replies: mpsc::Receiver<(usize, Result<T>)>,
}

impl<T> Pending<'_, T> {
    fn wait(self) -> Result<Vec<T>> {
        let Replica { ranks, pulse, stall_timeout, .. } = self.replica;
        let mut results: Vec<Option<T>> = ranks.iter().map(|_| None).collect();
        let mut last_progress = (pulse.0.load(Relaxed), Instant::now());
        while results.iter().any(Option::is_none) {
            let silent = || {
                let names = ranks.iter().zip(&results).filter(|(_, result)| result.is_none());
                names.map(|((name, _), _)| name.as_str()).collect::<Vec<_>>().join(", ")
            };
            self.replica.health()?;
            let beats = pulse.0.load(Relaxed);
            if beats != last_progress.0 {
                last_progress = (beats, Instant::now());
            } else if last_progress.1.elapsed() > *stall_timeout {
                bail!("{} hung: timed out after {} s without progress", silent(), stall_timeout.as_secs());
            }
            match self.replies.recv_timeout(WATCH_INTERVAL) {
                // The first error is the cause. The others may be stuck on this rank, so they are not waited for.
                Ok((index, result)) => results[index] = Some(result.with_context(|| ranks[index].0.clone())?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("{} crashed", silent()),
            }
        }
        Ok(results.into_iter().flatten().collect())
    }
}

/// A panic becomes the rank's error at once. Otherwise its peers would report it as a hang, or as their own.
fn survive<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        bail!("it crashed: {}", text.unwrap_or("no cause is known"))
    })
}
