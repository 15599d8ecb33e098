//! The ranks of one model, as the engine sees them: commands go to their stages, and a watchdog awaits the replies.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result};
use shardwright_planner::Plan;

use crate::backend::DeviceConfig;
use crate::command::{Command, RankError, Reply, Setup};
use crate::executor::{Executor, Replies, ThreadExecutor};
use crate::fault::Fault;
use crate::progress::Progress;
use crate::watchdog::{WATCH_INTERVAL, Watchdog};

/// What a [`Reply`] holds.
pub trait Answer: TryFrom<Reply, Error = anyhow::Error> {}

impl<T: TryFrom<Reply, Error = anyhow::Error>> Answer for T {}

/// The ranks of this process, and on a leader perhaps those of its workers too. After an error, it is of no more use.
pub struct Replica {
    stages: Vec<Arc<dyn Executor>>,
    /// Each rank's name in messages, stage after stage.
    names: Vec<String>,
    pub(crate) watchdog: Arc<Watchdog>,
}

impl Replica {
    /// Starts a rank on each device.
    pub(crate) fn start(plan: &Plan, devices: Vec<DeviceConfig>, watchdog: Arc<Watchdog>) -> Result<Self> {
        let name = |(rank, device): (usize, &DeviceConfig)| match device {
            DeviceConfig::Cpu { .. } => format!("rank {rank}"),
            DeviceConfig::Cuda { uuid, .. } => format!("rank {rank} ({uuid})"),
        };
        let names = devices.iter().enumerate().map(name).collect();
        let executor = Arc::new(ThreadExecutor::new(devices.len(), &watchdog.progress)?);
        let replica = Self { stages: vec![executor], names, watchdog };
        replica.run(Setup::InitDevice { plan: Arc::new(plan.clone()), devices }).map(|()| replica)
    }

    /// With further stages, each of which has a name.
    pub(crate) fn followed_by<'a>(&self, later: impl Iterator<Item = (&'a str, Arc<dyn Executor>)>) -> Self {
        let (mut stages, mut names) = (self.stages.clone(), self.names.clone());
        for (name, executor) in later {
            stages.push(executor);
            names.extend((0..self.shards()).map(|rank| remote_rank_name(rank, name)));
        }
        Self { stages, names, watchdog: self.watchdog.clone() }
    }

    /// The pipeline-parallel size.
    pub fn stages(&self) -> usize {
        self.stages.len()
    }

    /// Whether a batch may be launched before the last has finished, and take that one's tokens from the device.
    pub fn is_async(&self) -> Result<bool> {
        Ok(!self.call(Command::IsAsync)?.contains(&false))
    }

    pub fn health(&self) -> Result<()> {
        self.watchdog.health()
    }

    /// For a command whose reply holds nothing.
    pub(crate) fn run(&self, command: impl Into<Command>) -> Result<()> {
        self.call::<()>(command).map(drop)
    }

    /// Returns each rank's answer.
    pub(crate) fn call<T: Answer>(&self, command: impl Into<Command>) -> Result<Vec<T>> {
        self.send(command)?.wait(|_| ())
    }

    pub(crate) fn send(&self, command: impl Into<Command>) -> Result<Pending<'_>> {
        self.send_to(0..self.stages(), Arc::new(command.into()))
    }

    pub(crate) fn send_to(&self, stages: Range<usize>, command: Arc<Command>) -> Result<Pending<'_>> {
        let (sender, replies) = mpsc::channel();
        // The workers go first: this process's ranks may take its last free core.
        self.stages[stages.clone()]
            .iter()
            .rev()
            .try_for_each(|stage| stage.broadcast(command.clone(), sender.clone()))?;
        Ok(Pending { replica: self, ranks: stages.start * self.shards()..stages.end * self.shards(), replies })
    }

    pub(crate) fn last_stage(&self) -> Range<usize> {
        self.stages() - 1..self.stages()
    }

    /// For a command of the leader's, which awaits the replies itself.
    pub(crate) fn relay(&self, command: Arc<Command>, replies: Replies) -> Result<()> {
        self.stages[0].broadcast(command, replies)
    }

    pub(crate) fn shards(&self) -> usize {
        self.names.len() / self.stages()
    }

    pub(crate) fn name(&self, rank: usize) -> &str {
        &self.names[rank]
    }

    /// Lays the blame on the node that has this rank.
    pub(crate) fn fault_of(&self, rank: usize, message: String) -> Fault {
        Fault { node_rank: Some((rank / self.shards()) as u32).filter(|stage| *stage > 0), message }
    }
}

pub(crate) fn remote_rank_name(rank: usize, member: &str) -> String {
    format!("rank {rank} on {member}")
}

/// A command that some ranks have been sent.
pub(crate) struct Pending<'a> {
    replica: &'a Replica,
    ranks: Range<usize>,
    replies: mpsc::Receiver<(usize, Result<Reply, RankError>)>,
}

impl Pending<'_> {
    /// `watch` is shown the ranks' progress now and then, and once at the end.
    pub fn wait<T: Answer>(self, mut watch: impl FnMut(&Progress)) -> Result<Vec<T>> {
        let Self { replica, ranks, replies } = self;
        let Watchdog { progress, stall_timeout, .. } = &*replica.watchdog;
        let mut answers: Vec<Option<T>> = ranks.clone().map(|_| None).collect();
        let mut last_progress = (progress.heartbeats(), Instant::now());
        while let Some(first_silent) = answers.iter().position(Option::is_none) {
            // Later stages may only be waiting for the first that is silent.
            let silence = |what: &str| {
                let silent = ranks.clone().zip(&answers).filter(|(_, answer)| answer.is_none());
                let names = Vec::from_iter(silent.map(|(rank, _)| replica.name(rank))).join(", ");
                Err(replica.fault_of(ranks.start + first_silent, format!("{names} {what}")).into())
            };
            replica.health()?;
            if progress.heartbeats() != last_progress.0 {
                last_progress = (progress.heartbeats(), Instant::now());
            } else if last_progress.1.elapsed() > *stall_timeout {
                return silence(&format!("hung: timed out after {} s without progress", stall_timeout.as_secs()));
            }
            match replies.recv_timeout(WATCH_INTERVAL) {
                // The first error is the cause. The others may be stuck on this rank, so they are not waited for.
                Ok((rank, reply)) => {
                    let answer = reply.map_err(anyhow::Error::new).and_then(T::try_from);
                    let blame = || replica.fault_of(rank, replica.name(rank).to_owned());
                    answers[rank - ranks.start] = Some(answer.with_context(blame)?);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return silence("crashed"),
            }
            watch(progress);
        }
        Ok(answers.into_iter().flatten().collect())
    }
}
