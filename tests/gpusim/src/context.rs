//! A GPU's primary context: all that the process owns on it, and the work that it is given.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::exec::Kernel;
use crate::handles::{Handle, Table};
use crate::heap::Heap;
use crate::machine::{Charge, Gpu};
use crate::module::Module;
use crate::status::{Result, Status, complain};

thread_local! {
    static CURRENT: Cell<Option<&'static Gpu>> = const { Cell::new(None) };
}

/// Work runs when it is submitted, so a stream holds nothing.
pub struct Stream;

pub struct BlasHandle {
    pub stream: Mutex<Handle>,
    /// The caller's workspace: its address and size.
    pub workspace: Mutex<Option<(u64, usize)>>,
    /// What cuBLAS takes for itself, once a product runs without the caller's.
    pub own_workspace: Mutex<Option<Charge>>,
    pub _charge: Charge,
}

pub struct Context {
    pub gpu: &'static Gpu,
    /// Locked while work runs: a GPU does one thing at a time, and different GPUs run in parallel.
    pub heap: Mutex<Heap>,
    pub streams: Table<Stream>,
    pub modules: Table<Module>,
    pub functions: Table<Kernel>,
    pub blas_handles: Table<BlasHandle>,
    pub blas_kernels: Mutex<Option<Charge>>,
    /// The first fault of any work. Every later call returns it.
    fault: OnceLock<Status>,
    _charge: Charge,
}

/// Counts the users of a GPU's context, which lives from the first retain to the last release.
#[derive(Default)]
pub struct Primary {
    context: Option<Arc<Context>>,
    users: usize,
}

impl Context {
    pub fn retain(gpu: &'static Gpu) -> Result {
        let mut primary = gpu.primary.lock();
        if primary.context.is_none() {
            primary.context = Some(Arc::new(Self {
                gpu,
                heap: Mutex::default(),
                streams: Table::new("a stream of the current context"),
                modules: Table::new("a module of the current context"),
                functions: Table::new("a function of the current context"),
                blas_handles: Table::new("a cuBLAS handle of the current context"),
                blas_kernels: Mutex::default(),
                fault: OnceLock::new(),
                _charge: gpu.charge("the context", gpu.context_bytes())?,
            }));
        }
        primary.users += 1;
        Ok(())
    }

    pub fn release(gpu: &Gpu) -> Result {
        let mut primary = gpu.primary.lock();
        let remaining = primary.users.checked_sub(1);
        primary.users = remaining.ok_or_else(|| Status::InvalidContext.because("the context is not retained"))?;
        if primary.users == 0 {
            primary.context = None;
        }
        Ok(())
    }

    pub fn make_current(gpu: Option<&'static Gpu>) {
        CURRENT.set(gpu);
    }

    pub fn current_gpu() -> Option<&'static Gpu> {
        CURRENT.get()
    }

    /// This thread's context, if it is alive and has not faulted.
    pub fn current() -> Result<Arc<Self>> {
        let gpu = CURRENT.get().ok_or_else(|| Status::InvalidContext.because("this thread has no current context"))?;
        let context = gpu.primary.lock().context.clone();
        let context = context.ok_or_else(|| Status::ContextIsDestroyed.because("the current context was released"))?;
        match context.fault.get() {
            Some(status) => Err(status.quietly()),
            None => Ok(context),
        }
    }

    /// The current context, provided that `stream` is the default stream or one of its own.
    pub fn owning(stream: Handle) -> Result<Arc<Self>> {
        let context = Self::current()?;
        if stream != Handle::NULL {
            context.streams.get(stream)?;
        }
        Ok(context)
    }

    /// Counts a launch and runs it. As on a GPU, a fault or a hang shows only in later calls.
    pub fn launch(&self, work: impl FnOnce() -> Result) {
        self.gpu.count_launch();
        if self.gpu.is_hung() {
            return;
        }
        if let Err(fault) = work() {
            complain(format_args!("GPU {}: {}", self.gpu.index, fault.cause));
            let _ = self.fault.set(fault.status);
        }
    }

    /// Returns once all submitted work is done, which on a hung GPU is never.
    pub fn wait(&self) {
        while self.gpu.is_hung() {
            std::thread::park();
        }
    }
}
