//! Stream capture, and the calls that it rules out.

use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::{Graph, Work};
use crate::status::{Error, Result, Status, require};

/// The captures in progress, in every context.
static ACTIVE: Mutex<Vec<Weak<Capture>>> = Mutex::new(Vec::new());

/// Which threads must keep from allocating and waiting: all, the one that captures, or none.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    /// None once a rule was broken.
    nodes: Mutex<Option<Graph>>,
}

impl Capture {
    pub fn begin(mode: Mode) -> Arc<Self> {
        let capture = Arc::new(Self { mode, thread: thread::current().id(), nodes: Mutex::new(Some(Graph::new())) });
        ACTIVE.lock().push(Arc::downgrade(&capture));
        capture
    }

    pub fn record(&self, work: Work) -> Result {
        self.nodes.lock().as_mut().map(|nodes| nodes.push(work.into_node())).ok_or_else(invalidated)
    }

    /// Invalidates the capture, and gives the error for the call that did it.
    pub fn invalidate(&self, status: Status, action: &str) -> Error {
        *self.nodes.lock() = None;
        status.because(format_args!("{action} is not allowed while a stream is being captured"))
    }

    pub fn end(self: &Arc<Self>) -> Result<Graph> {
        ACTIVE.lock().retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(self));
        let nodes = self.nodes.lock().take();
        let allowed = self.mode == Mode::Relaxed || self.began_here();
        require!(allowed, CaptureWrongThread, "the capture began on another thread");
        nodes.ok_or_else(invalidated)
    }

    fn began_here(&self) -> bool {
        self.thread == thread::current().id()
    }
}

/// Fails if a capture is in progress that forbids `action`, which a graph could not replay.
pub fn forbid_during_capture(action: &str) -> Result {
    let mut outcome = Ok(());
    for capture in ACTIVE.lock().iter().filter_map(Weak::upgrade) {
        if capture.mode == Mode::Global || (capture.mode == Mode::ThreadLocal && capture.began_here()) {
            outcome = Err(capture.invalidate(Status::CaptureUnsupported, action));
        }
    }
    outcome
}

fn invalidated() -> Error {
    Status::CaptureInvalidated.because("an earlier call invalidated the capture")
}
