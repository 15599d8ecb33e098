//! All the ranks of one model, as the engine sees them: commands go to every rank, and a watchdog awaits the replies.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use shardwright_planner::Plan;

use crate::backend::DeviceConfig;
use crate::batch::Batch;
use crate::command::{Command, RankError, Reply};
use crate::executor::Executor;
use crate::progress::Progress;

/// How soon a hang or a device's fault is noticed.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// Whoever learns that a device has failed puts the cause here, which fails the work on all ranks.
pub type DeviceFault = Arc<OnceLock<String>>;

/// What a [`Reply`] holds.
pub trait Answer: TryFrom<Reply, Error = anyhow::Error> {}

impl<T: TryFrom<Reply, Error = anyhow::Error>> Answer for T {}

/// After an error, it is of no more use.
pub struct Replica {
    executor: Box<dyn Executor>,
    /// Each rank's name in messages.
    names: Vec<String>,
    fault: DeviceFault,
    stall_timeout: Duration,
}

impl Replica {
    /// Has each of the executor's ranks open its device.
    pub fn start(
        executor: Box<dyn Executor>,
        plan: &Plan,
        devices: Vec<DeviceConfig>,
        stall_timeout: Duration,
    ) -> Result<Self> {
        let name = |(rank, device): (usize, &DeviceConfig)| match device {
            DeviceConfig::Cpu { .. } => format!("rank {rank}"),
            DeviceConfig::Cuda { uuid, .. } => format!("rank {rank} ({uuid})"),
        };
        let names = devices.iter().enumerate().map(name).collect();
        let replica = Self { executor, names, fault: DeviceFault::default(), stall_timeout };
        replica.run(Command::InitDevice { plan: Arc::new(plan.clone()), devices }).map(|()| replica)
    }

    /// For a command whose reply holds nothing.
    pub fn run(&self, command: Command) -> Result<()> {
        self.call::<()>(command).map(drop)
    }

    /// Returns each rank's answer.
    pub fn call<T: Answer>(&self, command: Command) -> Result<Vec<T>> {
        self.send(command)?.wait(|_| ())
    }

    /// Whether a batch may be launched before the last has finished, and take that one's tokens from the device.
    pub fn is_async(&self) -> Result<bool> {
        Ok(!self.call(Command::IsAsync)?.contains(&false))
    }

    /// For a model that does not generate: the embedding or the score of each input, end to end.
    pub fn pool(&self, batch: Batch) -> Result<Vec<f32>> {
        Ok(self.call::<Vec<f32>>(Command::Pool(batch))?.swap_remove(0))
    }

    pub fn health(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |cause| Err(anyhow!("{cause}")))
    }

    pub(crate) fn send(&self, command: Command) -> Result<Pending<'_>> {
        let (sender, replies) = mpsc::channel();
        self.executor.broadcast(command, sender).map(|()| Pending { replica: self, replies })
    }

    pub(crate) fn progress(&self) -> &Progress {
        self.executor.progress()
    }

    pub(crate) fn fault(&self) -> DeviceFault {
        self.fault.clone()
    }

    pub(crate) fn name(&self, rank: usize) -> &str {
        &self.names[rank]
    }
}

/// A command that the ranks have been sent.
pub(crate) struct Pending<'a> {
    replica: &'a Replica,
    replies: mpsc::Receiver<(usize, Result<Reply, RankError>)>,
}

impl Pending<'_> {
    /// `watch` is shown the ranks' progress now and then, and once at the end.
    pub fn wait<T: Answer>(self, mut watch: impl FnMut(&Progress)) -> Result<Vec<T>> {
        let (Replica { names, stall_timeout, .. }, progress) = (self.replica, self.replica.progress());
        let mut answers: Vec<Option<T>> = names.iter().map(|_| None).collect();
        let mut last_progress = (progress.heartbeats(), Instant::now());
        while answers.iter().any(Option::is_none) {
            let silent = || {
                let names = names.iter().zip(&answers).filter(|(_, answer)| answer.is_none());
                names.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ")
            };
            self.replica.health()?;
            if progress.heartbeats() != last_progress.0 {
                last_progress = (progress.heartbeats(), Instant::now());
            } else if last_progress.1.elapsed() > *stall_timeout {
                bail!("{} hung: timed out after {} s without progress", silent(), stall_timeout.as_secs());
            }
            match self.replies.recv_timeout(WATCH_INTERVAL) {
                // The first error is the cause. The others may be stuck on this rank, so they are not waited for.
                Ok((rank, reply)) => {
                    let answer = reply.map_err(anyhow::Error::new).and_then(T::try_from);
                    answers[rank] = Some(answer.with_context(|| names[rank].clone())?);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("{} crashed", silent()),
            }
            watch(progress);
        }
        Ok(answers.into_iter().flatten().collect())
    }
}
