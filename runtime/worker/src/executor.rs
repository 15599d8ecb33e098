//! The executor: where the workers run, and how commands reach them.

use std::sync::{Arc, mpsc};

use anyhow::{Result, anyhow};
use shardwright_kernels::SharedMemoryCommunicator;

use crate::command::{Command, RankError, Reply};
use crate::progress::Progress;
use crate::worker::Worker;

/// Gets each rank's number and answer.
pub type Replies = mpsc::Sender<(usize, Result<Reply, RankError>)>;

/// The ranks of one pipeline stage.
pub trait Executor: Send + Sync {
    /// Gives `command` to every rank, without waiting for them. A rank carries out its commands in order.
    fn broadcast(&self, command: Arc<Command>, replies: Replies) -> Result<()>;
}

/// A thread of this process for each rank.
pub struct ThreadExecutor {
    queues: Vec<mpsc::Sender<(Arc<Command>, Replies)>>,
}

impl ThreadExecutor {
    pub fn new(world_size: usize, progress: &Arc<Progress>) -> Result<Self> {
        let spawn = |(rank, communicator)| {
            let ((queue, commands), progress) = (mpsc::channel::<(Arc<Command>, Replies)>(), progress.clone());
            std::thread::Builder::new().name(format!("rank-{rank}")).spawn(move || {
                let mut worker = Worker::new(Box::new(communicator), progress);
                for (command, replies) in commands {
                    let _ = replies.send((rank, worker.execute(&command)));
                }
                // The process is about to exit, and freeing a GPU by hand would race with the driver's own teardown.
                std::mem::forget(worker);
            })?;
            Ok(queue)
        };
        let queues =
            SharedMemoryCommunicator::group(world_size).into_iter().enumerate().map(spawn).collect::<Result<_>>()?;
        Ok(Self { queues })
    }
}

impl Executor for ThreadExecutor {
    fn broadcast(&self, command: Arc<Command>, replies: Replies) -> Result<()> {
        self.queues.iter().enumerate().try_for_each(|(rank, queue)| {
            queue.send((command.clone(), replies.clone())).map_err(|_| anyhow!("rank {rank} has crashed"))
        })
    }
}
