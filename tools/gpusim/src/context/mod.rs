//! A GPU's primary context: all that the process owns on it, and the work that it is given.

mod lazy_loading;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use self::lazy_loading::Loader;
use crate::collective::{Collective, Member};
use crate::device::Device;
use crate::handles::{Handle, Table};
use crate::machine::{Charge, Gpu};
use crate::module::Module;
use crate::queue::{Event, Graph, GraphExec, Position, Stream, Work, forbid_during_capture};
use crate::status::{Result, Status};

/// By the index of the GPU.
static PRIMARIES: Mutex<BTreeMap<usize, Primary>> = Mutex::new(BTreeMap::new());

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
    pub device: Arc<Device>,
    default_stream: Arc<Stream>,
    pub streams: Table<Stream>,
    /// The ends of destroyed streams, whose work is still to run.
    destroyed_streams: Mutex<Vec<Position>>,
    pub events: Table<Mutex<Event>>,
    pub graphs: Table<Graph>,
    pub graph_execs: Table<GraphExec>,
    pub modules: Table<Module>,
    pub blas_handles: Table<BlasHandle>,
    pub blas_kernels: Mutex<Option<Charge>>,
    pub blas_lt_handles: Table<()>,
    pub blas_lt_kernels: Mutex<Option<Charge>>,
    pub loader: Loader,
    _charge: Charge,
}

/// Counts the users of a GPU's context, which lives from the first retain to the last release.
#[derive(Default)]
struct Primary {
    context: Option<Arc<Context>>,
    users: usize,
}

impl Context {
    pub fn retain(gpu: &'static Gpu) -> Result {
        let mut primaries = PRIMARIES.lock();
        let primary = primaries.entry(gpu.index).or_default();
        if primary.context.is_none() {
            let charge = gpu.charge("the context", gpu.context_bytes())?;
            let device = Arc::new(Device::new(gpu));
            primary.context = Some(Arc::new(Self {
                gpu,
                default_stream: Arc::new(Stream::new(&device, true)),
                device,
                streams: Table::new("a stream of the current context"),
                destroyed_streams: Mutex::default(),
                events: Table::new("an event of the current context"),
                graphs: Table::new("a graph of the current context"),
                graph_execs: Table::new("an instantiated graph of the current context"),
                modules: Table::new("a module of the current context"),
                blas_handles: Table::new("a cuBLAS handle of the current context"),
                blas_kernels: Mutex::default(),
                blas_lt_handles: Table::new("a cuBLASLt handle of the current context"),
                blas_lt_kernels: Mutex::default(),
                loader: Loader::default(),
                _charge: charge,
            }));
        }
        primary.users += 1;
        Ok(())
    }

    pub fn release(gpu: &Gpu) -> Result {
        let mut primaries = PRIMARIES.lock();
        let primary = primaries.entry(gpu.index).or_default();
        let remaining = primary.users.checked_sub(1);
        primary.users = remaining.ok_or_else(|| Status::InvalidContext.because("the context is not retained"))?;
        if primary.users == 0
            && let Some(context) = primary.context.take()
        {
            drop(primaries);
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
        let context = PRIMARIES.lock().get(&gpu.index).and_then(|primary| primary.context.clone());
        let context = context.ok_or_else(|| Status::ContextIsDestroyed.because("the current context was released"))?;
        context.device.health().map(|()| context)
    }

    /// The current context and a stream, which must be the default stream or one of its own.
    pub fn with_stream(stream: Handle) -> Result<(Arc<Self>, Arc<Stream>)> {
        let context = Self::current()?;
        let stream =
            if stream == Handle::NULL { context.default_stream.clone() } else { context.streams.get(stream)? };
        Ok((context, stream))
    }

    /// Charges for memory that a library allocates at its first use.
    pub fn charge_once(&self, slot: &Mutex<Option<Charge>>, purpose: &str, bytes: u64) -> Result {
        let mut slot = slot.lock();
        if slot.is_none() {
            forbid_during_capture(&format!("allocating for {purpose}"))?;
            *slot = Some(self.gpu.charge(purpose, bytes)?);
        }
        Ok(())
    }

    pub fn destroy_stream(&self, stream: Handle) -> Result {
        let end = self.streams.remove(stream)?.end();
        self.destroyed_streams.lock().push(end);
        Ok(())
    }

    /// Queues or captures work. As on a GPU, a fault or a hang shows only in later calls.
    pub fn submit(&self, stream: &Arc<Stream>, work: Work) -> Result {
        match stream.capture() {
            Some(capture) => capture.record(work),
            None => self.end_of(stream).and_then(|_| stream.push(work)),
        }
    }

    /// The position after which the stream's next work may run. As in CUDA, the default stream and blocking streams
    /// wait for each other.
    pub fn end_of(&self, stream: &Arc<Stream>) -> Result<Position> {
        if Arc::ptr_eq(stream, &self.default_stream) {
            for other in self.streams.all().iter().filter(|other| other.blocking) {
                if let Some(capture) = other.capture() {
                    return Err(capture.invalidate(Status::CaptureImplicit, "using the default stream"));
                }
                stream.wait_for(other.end());
            }
        } else if stream.blocking {
            stream.wait_for(self.default_stream.end());
        }
        Ok(stream.end())
    }

    /// A collective that could be spinning on this GPU: it has peers, and the host has not waited for it.
    pub fn collective_in_flight(&self) -> Option<(Member, Collective)> {
        let mut ends = self.destroyed_streams.lock().clone();
        ends.extend(self.stream_ends());
        ends.iter().flat_map(Position::collectives_in_flight).find(|(member, _)| member.can_block())
    }

    /// Returns once the work before `position` is done, which on a hung GPU is never.
    pub fn wait(&self, position: &Position) -> Result {
        position.run_to_here();
        self.retire(std::slice::from_ref(position));
        while self.gpu.is_hung() {
            std::thread::park();
        }
        self.device.health()
    }

    pub fn wait_for_all(&self) -> Result {
        self.run_all();
        self.wait(&self.default_stream.end())
    }

    fn run_all(&self) {
        let mut ends = std::mem::take(&mut *self.destroyed_streams.lock());
        ends.extend(self.stream_ends());
        ends.iter().for_each(Position::run_to_here);
        self.retire(&ends);
    }

    fn stream_ends(&self) -> Vec<Position> {
        self.streams.all().iter().chain([&self.default_stream]).map(Stream::end).collect()
    }

    /// Records that the host has waited for these positions, and counts the wait if it left a stream idle.
    fn retire(&self, positions: &[Position]) {
        let drained = positions.iter().filter(|position| position.retire()).count();
        self.gpu.counters().stream_drains += u64::from(drained > 0);
    }
}
