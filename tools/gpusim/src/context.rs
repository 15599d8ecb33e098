//! A GPU's primary context: all that the process owns on it, and the work that it is given.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::collective::{Collective, Member};
use crate::exec::Kernel;
use crate::handles::{Handle, Table};
use crate::heap::Heap;
use crate::lazy_loading::Loader;
use crate::machine::{Charge, Gpu};
use crate::module::Module;
use crate::queue::{Event, Executable, Graph, Mark, Stream, Work};
use crate::status::{Result, Status, complain};

thread_local! {
    static CURRENT: Cell<Option<&'static Gpu>> = const { Cell::new(None) };
}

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
    default_stream: Arc<Stream>,
    pub streams: Table<Stream>,
    /// The ends of destroyed streams, whose work is still to run.
    orphans: Mutex<Vec<Mark>>,
    pub events: Table<Mutex<Event>>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    pub modules: Table<Module>,
    pub functions: Table<Kernel>,
    pub blas_handles: Table<BlasHandle>,
    pub blas_kernels: Mutex<Option<Charge>>,
    pub blas_lt_handles: Table<()>,
    pub blas_lt_kernels: Mutex<Option<Charge>>,
    pub loader: Loader,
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
            let charge = gpu.charge("the context", gpu.context_bytes())?;
            primary.context = Some(Arc::new_cyclic(|context| Self {
                gpu,
                heap: Mutex::default(),
                default_stream: Arc::new(Stream::new(context.clone(), true)),
                streams: Table::new("a stream of the current context"),
                orphans: Mutex::default(),
                events: Table::new("an event of the current context"),
                graphs: Table::new("a graph of the current context"),
                executables: Table::new("an instantiated graph of the current context"),
                modules: Table::new("a module of the current context"),
                functions: Table::new("a function of the current context"),
                blas_handles: Table::new("a cuBLAS handle of the current context"),
                blas_kernels: Mutex::default(),
                blas_lt_handles: Table::new("a cuBLASLt handle of the current context"),
                blas_lt_kernels: Mutex::default(),
                loader: Loader::default(),
                fault: OnceLock::new(),
                _charge: charge,
            }));
        }
        primary.users += 1;
        Ok(())
    }

    pub fn release(gpu: &Gpu) -> Result {
        let mut primary = gpu.primary.lock();
        let remaining = primary.users.checked_sub(1);
        primary.users = remaining.ok_or_else(|| Status::InvalidContext.because("the context is not retained"))?;
        if primary.users == 0
            && let Some(context) = primary.context.take()
        {
            drop(primary);
            context.run_all();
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
        context.health().map(|()| context)
    }

    /// The current context and a stream, which must be the default stream or one of its own.
    pub fn with_stream(stream: Handle) -> Result<(Arc<Self>, Arc<Stream>)> {
        let context = Self::current()?;
        let stream =
            if stream == Handle::NULL { context.default_stream.clone() } else { context.streams.get(stream)? };
        Ok((context, stream))
    }

    pub fn destroy_stream(&self, stream: Handle) -> Result {
        let end = self.streams.remove(stream)?.end();
        self.orphans.lock().push(end);
        Ok(())
    }

    /// Queues or captures work. As on a GPU, a fault or a hang shows only in later calls.
    pub fn submit(&self, stream: &Arc<Stream>, work: Work) -> Result {
        match stream.capture() {
            Some(capture) => capture.record(work),
            None => self.end_of(stream).and_then(|_| stream.push(work)),
        }
    }

    /// The point after all that precedes a stream's next work. The default stream and blocking ones take turns.
    pub fn end_of(&self, stream: &Arc<Stream>) -> Result<Mark> {
        if Arc::ptr_eq(stream, &self.default_stream) {
            for other in self.streams.all().iter().filter(|other| other.blocking) {
                if let Some(capture) = other.capture() {
                    return Err(capture.spoil(Status::CaptureImplicit, "using the default stream"));
                }
                stream.push(Work::Await(other.end()))?;
            }
        } else if stream.blocking {
            stream.push(Work::Await(self.default_stream.end()))?;
        }
        Ok(stream.end())
    }

    pub fn execute(&self, work: &Work) {
        if self.health().is_err() || self.gpu.is_hung() {
            return;
        }
        // A panic must not leave the stream running for ever.
        let outcome = catch_unwind(AssertUnwindSafe(|| work.run(self)));
        if let Err(fault) = outcome.unwrap_or_else(|_| Err(Status::Unknown.because("the simulator has a bug"))) {
            complain(format_args!("GPU {}: {}", self.gpu.index, fault.cause));
            self.fail(fault.status);
        }
    }

    /// Makes every later call fail. The first fault stays.
    pub fn fail(&self, status: Status) {
        let _ = self.fault.set(status);
    }

    /// A collective that could be spinning on this GPU: it has peers, and the host has not waited for it.
    pub fn collective_in_flight(&self) -> Option<(Member, Collective)> {
        let mut ends = self.orphans.lock().clone();
        ends.extend(self.stream_ends());
        ends.iter().flat_map(Mark::collectives_in_flight).find(|(member, _)| member.can_block())
    }

    /// Returns once the work before `mark` is done, which on a hung GPU is never.
    pub fn wait(&self, mark: &Mark) -> Result {
        mark.reach();
        self.retire(std::slice::from_ref(mark));
        while self.gpu.is_hung() {
            std::thread::park();
        }
        self.health()
    }

    pub fn wait_for_all(&self) -> Result {
        self.run_all();
        self.wait(&self.default_stream.end())
    }

    fn run_all(&self) {
        let mut ends = std::mem::take(&mut *self.orphans.lock());
        ends.extend(self.stream_ends());
        ends.iter().for_each(Mark::reach);
        self.retire(&ends);
    }

    fn stream_ends(&self) -> Vec<Mark> {
        self.streams.all().iter().chain([&self.default_stream]).map(Stream::end).collect()
    }

    /// Ends one wait of the host.
    fn retire(&self, marks: &[Mark]) {
        let drained = marks.iter().filter(|mark| mark.retire()).count();
        self.gpu.counters().stream_drains += u64::from(drained > 0);
    }

    fn health(&self) -> Result {
        self.fault.get().map_or(Ok(()), |status| Err(status.quietly()))
    }
}
