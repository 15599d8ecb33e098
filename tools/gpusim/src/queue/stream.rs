//! A stream. Its work runs on the thread that waits for it, and no further than that thread needs.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Capture, Work};
use crate::collective::{Collective, Member, Queued};
use crate::device::Device;
use crate::status::{Result, Status};

pub struct Stream {
    device: Weak<Device>,
    /// Whether it synchronises with the default stream.
    pub blocking: bool,
    pub capture: Mutex<Option<Arc<Capture>>>,
    state: Mutex<State>,
    advanced: Condvar,
}

#[derive(Clone)]
enum Item {
    Work(Work),
    /// Holds the stream until another has got this far.
    Await(Position),
}

/// Indices count items from the stream's creation.
#[derive(Default)]
struct State {
    queue: VecDeque<Item>,
    submitted: u64,
    /// Some thread is already taking the stream this far.
    wanted: u64,
    done: u64,
    running: bool,
    /// Bytes of pageable memory copied aside since the queue was last empty.
    staged: usize,
    /// The launches, and the waits for other streams, that the host has not waited for, each with its index.
    /// On a GPU they could still be running, whether or not a peer's collective has made them run here.
    in_flight: VecDeque<(u64, Item)>,
}

/// A point in a stream.
#[derive(Clone)]
pub struct Position {
    stream: Arc<Stream>,
    index: u64,
}

impl Stream {
    pub fn new(device: &Arc<Device>, blocking: bool) -> Self {
        let device = Arc::downgrade(device);
        Self { device, blocking, capture: Mutex::default(), state: Mutex::default(), advanced: Condvar::new() }
    }

    pub fn capture(&self) -> Option<Arc<Capture>> {
        self.capture.lock().clone()
    }

    /// Fails, and invalidates the capture, if the stream is being captured.
    pub fn refuse_if_captured(&self, action: &str) -> Result {
        self.capture().map_or(Ok(()), |capture| Err(capture.invalidate(Status::CaptureUnsupported, action)))
    }

    pub fn end(self: &Arc<Self>) -> Position {
        Position { stream: self.clone(), index: self.state.lock().submitted }
    }

    pub fn push(self: &Arc<Self>, work: Work) -> Result {
        let collective = work.as_collective();
        let position = self.append(Item::Work(work));
        collective.map_or(Ok(()), |(member, collective)| member.enqueue(collective, Arc::new(position)))
    }

    /// Makes later work wait until another stream has got to `other`.
    pub fn wait_for(self: &Arc<Self>, other: Position) {
        self.append(Item::Await(other));
    }

    fn append(self: &Arc<Self>, item: Item) -> Position {
        let mut state = self.state.lock();
        state.submitted += 1;
        let index = state.submitted;
        if matches!(item, Item::Work(Work::Launch { .. }) | Item::Await(_)) {
            state.in_flight.push_back((index, item.clone()));
        }
        state.queue.push_back(item);
        Position { stream: self.clone(), index }
    }

    /// Notes bytes that wait in host memory, and gives their total.
    pub fn stage(&self, size: usize) -> usize {
        let mut state = self.state.lock();
        state.staged = if state.queue.is_empty() { size } else { state.staged + size };
        state.staged
    }
}

impl Position {
    /// Runs the stream up to here. After a fault or a hang, its work is dropped.
    pub fn run_to_here(&self) {
        let Stream { device, state, advanced, .. } = &*self.stream;
        let Some(device) = device.upgrade() else { return };
        let mut state = state.lock();
        state.wanted = state.wanted.max(self.index);
        while state.done < self.index {
            if state.running {
                advanced.wait(&mut state);
            } else if let Some(item) = state.queue.pop_front() {
                state.running = true;
                MutexGuard::unlocked(&mut state, || match &item {
                    _ if !device.runs_work() => {}
                    Item::Work(work) => work.execute(&device),
                    Item::Await(other) => other.run_to_here(),
                });
                state.running = false;
                state.done += 1;
                advanced.notify_all();
            }
        }
    }

    /// Records that the host has waited for this position. True if that finished a stream's last launch.
    pub fn retire(&self) -> bool {
        let mut state = self.stream.state.lock();
        let count = state.in_flight.partition_point(|(index, _)| *index <= self.index);
        let retired: Vec<_> = state.in_flight.drain(..count).collect();
        let is_idle = !state.in_flight.iter().any(|(_, item)| matches!(item, Item::Work(Work::Launch { .. })));
        drop(state);
        let mut drained = false;
        for (_, item) in retired {
            drained |= if let Item::Await(other) = item { other.retire() } else { is_idle };
        }
        drained
    }

    /// The collectives before this point that the host has not waited for.
    pub fn collectives_in_flight(&self) -> Vec<(Member, Collective)> {
        let state = self.stream.state.lock();
        let before = state.in_flight.iter().take_while(|(index, _)| *index <= self.index);
        before.filter_map(|(_, item)| if let Item::Work(work) = item { work.as_collective() } else { None }).collect()
    }
}

impl Queued for Position {
    fn run(&self) {
        self.run_to_here();
    }

    fn run_in_background(&self) -> Result {
        let mut state = self.stream.state.lock();
        if state.wanted < self.index {
            let position = self.clone();
            let spawned = thread::Builder::new().name("gpusim-stream".into()).spawn(move || position.run_to_here());
            spawned.map_err(|error| Status::Unknown.because(format_args!("cannot start a thread: {error}")))?;
            state.wanted = self.index;
        }
        Ok(())
    }
}
