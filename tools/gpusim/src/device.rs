//! The part of a context that running work can see: its memory, its kernels and its sticky error.

use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::exec::Kernel;
use crate::handles::Table;
use crate::heap::Heap;
use crate::machine::Gpu;
use crate::status::{Result, Status};

pub struct Device {
    pub gpu: &'static Gpu,
    /// Locked while work runs: a GPU does one thing at a time, and different GPUs run in parallel.
    pub heap: Mutex<Heap>,
    pub functions: Table<Kernel>,
    /// The first fault of any work. Every later call returns it.
    fault: OnceLock<Status>,
}

impl Device {
    pub fn new(gpu: &'static Gpu) -> Self {
        let functions = Table::new("a function of the current context");
        Self { gpu, heap: Mutex::default(), functions, fault: OnceLock::new() }
    }

    /// Makes every later call fail. The first fault stays.
    pub fn fail(&self, status: Status) {
        let _ = self.fault.set(status);
    }

    pub fn health(&self) -> Result {
        self.fault.get().map_or(Ok(()), |status| Err(status.quietly()))
    }

    /// After a fault or a hang, queued work is dropped.
    pub fn runs_work(&self) -> bool {
        self.health().is_ok() && !self.gpu.is_hung()
    }
}
