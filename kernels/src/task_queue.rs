//! The tasks of one CPU op, which any thread may take: the rank's own workers, or another rank that is idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};

use crate::signal::Signal;

struct ParallelFor<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

/// The tasks of the op that a CPU rank is running. See [`Communicator::share_tasks`](crate::Communicator::share_tasks).
#[derive(Default)]
pub struct TaskQueue {
    job: AtomicPtr<ParallelFor<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    posted: Signal,
    finished: Signal,
}

impl TaskQueue {
    /// Calls `run` once for each of `0..tasks`, on this thread and any that help, and returns when all are done.
    ///
    /// # Safety
    /// No other call of this may be under way on the same queue.
    pub(crate) unsafe fn run(&self, tasks: usize, run: &(dyn Fn(usize) + Sync)) {
        let job = ParallelFor { tasks, run };
        self.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.unfinished.store(tasks, SeqCst);
        self.unclaimed.store(tasks, SeqCst);
        self.posted.notify();
        self.work();
        self.finished.wait_until(|| self.unfinished.load(SeqCst) == 0);
        assert!(!self.panicked.load(SeqCst), "a compute task panicked");
    }

    /// A worker thread's loop: runs tasks as they come, until [`close`](Self::close).
    pub(crate) fn serve(&self) {
        while !self.closed.load(SeqCst) {
            self.work();
            self.posted.wait_until(|| self.has_tasks() || self.closed.load(SeqCst));
        }
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
        self.posted.notify();
    }

    pub(crate) fn has_tasks(&self) -> bool {
        self.unclaimed.load(SeqCst) > 0
    }

    /// Runs tasks until none is left to claim.
    pub(crate) fn work(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
            // SAFETY: this thread holds an unfinished task, so `run` has not returned and its job is alive.
            let job = unsafe { &*self.job.load(SeqCst) };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left))).is_err() {
                self.panicked.store(true, SeqCst);
            }
            if self.unfinished.fetch_sub(1, SeqCst) == 1 {
                self.finished.notify();
            }
        }
    }
}
