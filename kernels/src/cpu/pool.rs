//! A fork-join thread pool, with little enough overhead for the hundreds of small ops in a decode step.

use std::ops::Range;
use std::sync::Arc;

use super::disjoint::DisjointSlices;
use super::shares::Shares;
use crate::communicator::Communicator;
use crate::task_queue::TaskQueue;
use crate::{Error, Result};

/// A pass over fewer values than this takes less time than handing it to another thread.
pub(super) const VALUES_PER_TASK: usize = 8 << 10;

pub(super) struct Pool {
    tasks: Arc<TaskQueue>,
    /// How many threads may take tasks. It counts one more if other ranks help.
    threads: usize,
}

impl Pool {
    /// The caller of [`run`](Self::run) counts as one of the `threads`. Ranks that wait in a collective may help too.
    pub fn new(threads: usize, communicator: &dyn Communicator) -> Result<Self> {
        let tasks = Arc::<TaskQueue>::default();
        let is_helped = communicator.share_tasks(tasks.clone());
        let pool = Self { tasks, threads: threads.max(1) + usize::from(is_helped) };
        for _ in 1..threads {
            let shared = pool.tasks.clone();
            let spawned = std::thread::Builder::new().name("compute".into()).spawn(move || shared.serve());
            spawned.map_err(|error| Error::Thread(error.to_string()))?;
        }
        Ok(pool)
    }

    /// The calling thread alone: for a kernel that runs inside a task of another.
    pub fn serial() -> Self {
        Self { tasks: Arc::default(), threads: 1 }
    }

    /// Covers `0..items` in ranges. Those that one thread takes are mostly consecutive: see [`Shares`].
    pub fn run_in_ranges(&mut self, items: usize, run: &(dyn Fn(Range<usize>) + Sync)) {
        match self.threads.min(items) {
            0 => {}
            1 => run(0..items),
            threads => {
                let shares = Shares::new(items.try_into().expect("an op has fewer than 2³² tiles"), threads);
                self.run(threads, &|own| shares.work(own, run));
            }
        }
    }

    /// As [`run`](Self::run), with `chunk` items to a task.
    pub fn run_in_chunks(&mut self, items: usize, chunk: usize, run: &(dyn Fn(usize) + Sync)) {
        self.run(items.div_ceil(chunk), &|task| (task * chunk..items.min((task + 1) * chunk)).for_each(run));
    }

    /// Calls `run` with the number and the values of each row of `matrix`. The last may be shorter.
    pub fn for_each_row<T: Send + Sync>(
        &mut self,
        matrix: &mut [T],
        width: usize,
        run: &(impl Fn(usize, &mut [T]) + Sync),
    ) {
        let (count, matrix) = (matrix.len(), DisjointSlices::new(matrix));
        self.run_in_chunks(count.div_ceil(width), VALUES_PER_TASK.div_ceil(width), &|row| {
            // SAFETY: each row is taken once.
            run(row, unsafe { matrix.slice(row * width, width.min(count - row * width)) })
        });
    }

    /// Calls `run` once for each of `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, run: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.threads == 1 {
            return (0..tasks).for_each(run);
        }
        // SAFETY: only this pool runs jobs on its queue, and it is borrowed exclusively.
        unsafe { self.tasks.run(tasks, run) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.tasks.close();
    }
}
