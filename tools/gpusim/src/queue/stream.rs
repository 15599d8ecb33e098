//! A stream. Its work runs on the thread that waits for it, and no further than that thread needs.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Capture, Work};
use crate::collective::{Collective, Member};
use crate::context::Context;
use crate::status::{Result, Status};

pub struct Stream {
    context: Weak<Context>,
    /// Whether it takes turns with the default stream.
    pub blocking: bool,
    pub capture: Mutex<Option<Arc<Capture>>>,
    state: Mutex<State>,
    advanced: Condvar,
}

/// Positions count items from the stream's creation.
#[derive(Default)]
struct State {
    queue: VecDeque<Work>,
    submitted: u64,
    /// Some thread is already taking the stream this far.
    wanted: u64,
    done: u64,
    running: bool,
    /// Bytes of pageable memory copied aside since the queue was last empty.
    staged: usize,
    /// The launches, and the waits for other streams, that the host has not waited for, each with its position.
    /// On a GPU they could still be running, whether or not a peer's collective has made them run here.
    in_flight: VecDeque<(u64, Work)>,
}

/// A point in a stream.
#[derive(Clone)]
pub struct Mark {
    stream: Arc<Stream>,
    position: u64,
}

impl Stream {
    pub fn new(context: Weak<Context>, blocking: bool) -> Self {
        Self { context, blocking, capture: Mutex::default(), state: Mutex::default(), advanced: Condvar::new() }
    }

    pub fn capture(&self) -> Option<Arc<Capture>> {
        self.capture.lock().clone()
    }

    /// Fails, and spoils the capture, if the stream is being captured.
    pub fn refuse_if_captured(&self, action: &str) -> Result {
        self.capture().map_or(Ok(()), |capture| Err(capture.spoil(Status::CaptureUnsupported, action)))
    }

    pub fn end(self: &Arc<Self>) -> Mark {
        Mark { stream: self.clone(), position: self.state.lock().submitted }
    }

    pub fn push(self: &Arc<Self>, work: Work) -> Result {
        let collective = work.as_collective();
        let mut state = self.state.lock();
        state.submitted += 1;
        if matches!(work, Work::Launch { .. } | Work::Await(_)) {
            let position = state.submitted;
            state.in_flight.push_back((position, work.clone()));
        }
        state.queue.push_back(work);
        let mark = Mark { stream: self.clone(), position: state.submitted };
        drop(state);
        collective.map_or(Ok(()), |(member, collective)| member.announce(collective, mark))
    }

    /// Notes bytes that wait in host memory, and gives their total.
    pub fn stage(&self, size: usize) -> usize {
        let mut state = self.state.lock();
        state.staged = if state.queue.is_empty() { size } else { state.staged + size };
        state.staged
    }
}

impl Mark {
    /// Runs the stream up to here. After a fault or a hang, its work is dropped.
    pub fn reach(&self) {
        let Stream { context, state, advanced, .. } = &*self.stream;
        let Some(context) = context.upgrade() else { return };
        let mut state = state.lock();
        state.wanted = state.wanted.max(self.position);
        while state.done < self.position {
            if state.running {
                advanced.wait(&mut state);
            } else if let Some(work) = state.queue.pop_front() {
                state.running = true;
                MutexGuard::unlocked(&mut state, || context.execute(&work));
                state.running = false;
                state.done += 1;
                advanced.notify_all();
            }
        }
    }

    /// Notes that the host has waited for this point. True if that drained a stream: it retired launches, and left none.
    pub fn retire(&self) -> bool {
        let mut state = self.stream.state.lock();
        let count = state.in_flight.partition_point(|(position, _)| *position <= self.position);
        let retired: Vec<_> = state.in_flight.drain(..count).collect();
        let is_idle = !state.in_flight.iter().any(|(_, work)| matches!(work, Work::Launch { .. }));
        drop(state);
        let mut drained = false;
        for (_, work) in retired {
            drained |= if let Work::Await(other) = work { other.retire() } else { is_idle };
        }
        drained
    }

    /// The collectives before this point that the host has not waited for.
    pub fn collectives_in_flight(&self) -> Vec<(Member, Collective)> {
        let state = self.stream.state.lock();
        let before = state.in_flight.iter().take_while(|(position, _)| *position <= self.position);
        before.filter_map(|(_, work)| work.as_collective()).collect()
    }

    /// Sees to it that the stream gets here, without waiting: its own thread may be idle, or waiting for the caller's.
    pub fn hasten(&self) -> Result {
        let mut state = self.stream.state.lock();
        if state.wanted < self.position {
            let mark = self.clone();
            let spawned = thread::Builder::new().name("gpusim-stream".into()).spawn(move || mark.reach());
            spawned.map_err(|error| Status::Unknown.because(format_args!("cannot start a thread: {error}")))?;
            state.wanted = self.position;
        }
        Ok(())
    }
}
