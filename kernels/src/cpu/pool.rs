//! Fork and join, cheap enough for the hundreds of small ops in a decode step.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};

use super::Signal;
use crate::{Error, Peers, Result};

pub(super) struct Pool {
    tasks: Arc<Tasks>,
    /// How many threads may take tasks, a guest included.
    threads: usize,
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

/// The tasks of the op that a pool is running. Any thread may take some.
#[derive(Default)]
pub(crate) struct Tasks {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
    posted: Signal,
    finished: Signal,
}

impl Pool {
    /// The caller of [`run`](Self::run) counts as one of the `threads`. Waiting peers lend theirs.
    pub fn new(threads: usize, peers: &Peers) -> Result<Self> {
        let pool = Self { tasks: Arc::default(), threads: threads.max(1) + usize::from(peers.count() > 1) };
        peers.accept_help(pool.tasks.clone());
        for _ in 1..threads {
            let shared = pool.tasks.clone();
            let spawned = std::thread::Builder::new().name("compute".into()).spawn(move || shared.serve());
            spawned.map_err(|error| Error::Thread(error.to_string()))?;
        }
        Ok(pool)
    }

    /// Covers `0..items` in ranges that shrink: long ones are read straight through, and short ones end together.
    pub fn run_in_ranges(&mut self, items: usize, run: &(dyn Fn(Range<usize>) + Sync)) {
        let next = |start: &usize| (*start < items).then(|| start + (items - start).div_ceil(2 * self.threads));
        let bounds: Vec<usize> = std::iter::successors(Some(0), next).collect();
        self.run(bounds.len() - 1, &|task| run(bounds[task]..bounds[task + 1]));
    }

    /// As [`run`](Self::run), with `chunk` items to a task.
    pub fn run_in_chunks(&mut self, items: usize, chunk: usize, run: &(dyn Fn(usize) + Sync)) {
        self.run(items.div_ceil(chunk), &|task| (task * chunk..items.min((task + 1) * chunk)).for_each(run));
    }

    /// Calls `run` once for each of `0..tasks`, and returns when all are done.
    pub fn run(&mut self, tasks: usize, run: &(dyn Fn(usize) + Sync)) {
        if tasks <= 1 || self.threads == 1 {
            return (0..tasks).for_each(run);
        }
        let (shared, job) = (&*self.tasks, Job { tasks, run });
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        shared.unfinished.store(tasks, SeqCst);
        shared.unclaimed.store(tasks, SeqCst);
        shared.posted.notify();
        shared.work();
        shared.finished.wait_until(|| shared.unfinished.load(SeqCst) == 0);
        assert!(!shared.panicked.load(SeqCst), "a compute task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.tasks.closed.store(true, SeqCst);
        self.tasks.posted.notify();
    }
}

impl Tasks {
    fn serve(&self) {
        while !self.closed.load(SeqCst) {
            self.work();
            self.posted.wait_until(|| self.are_waiting() || self.closed.load(SeqCst));
        }
    }

    pub fn are_waiting(&self) -> bool {
        self.unclaimed.load(SeqCst) > 0
    }

    pub fn work(&self) {
        while let Ok(left) = self.unclaimed.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)) {
            // SAFETY: this thread holds an unfinished task, so `Pool::run` has not returned and its job is alive.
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

/// A buffer of which each task writes its own parts.
pub(super) struct Parts<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads only reach the elements through `part`, whose callers keep their parts apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), len: buffer.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees that the part is exclusive")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed buffer, and the caller guarantees that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
