//! Opening a GPU, and its [`Device`] interface.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::arena::Arena;
use super::blas::Blas;
use super::compile::Program;
use super::context::{Context, GpuInfo};
use super::graph;
use super::library::{Library, call};
use super::matmul_choices::Products;
use super::module::Module;
use super::nccl::{NcclCommunicator, NcclId};
use super::staging::{Readback, Staging};
use super::state::Cuda;
use super::variant::Variant;
use crate::communicator::Communicator;
use crate::{Bytes, Device, Element, Heads, Mixers, Op, Precision, Region, Result, Tensor};

impl Cuda {
    /// Compiles the kernels that [`new`](Self::new) will load, into the cache. On a busy node that can take long.
    pub fn prepare(gpu: &GpuInfo, precision: Precision, mixers: impl Into<Mixers>) -> Result<()> {
        Program::cached(Variant { compute: gpu.compute, precision, mixers: mixers.into() }).map(drop)
    }

    /// Makes a context on `gpu`, and loads the kernels. Ranks sum through `communicator` until [`join`](Self::join).
    pub fn new(
        gpu: &GpuInfo,
        precision: impl Into<Precision>,
        mixers: impl Into<Mixers>,
        communicator: Box<dyn Communicator>,
    ) -> Result<Self> {
        let (context, mut driver) = (Context::new(gpu)?, 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(driver::cuDriverGetVersion(&mut driver)) }?;
        let variant = Variant { compute: gpu.compute, precision: precision.into(), mixers: mixers.into() };
        let explain = |error| Library::blame_if_newer_than(driver, error);
        Ok(Self {
            products: Products::default(),
            used: HashSet::new(),
            recording: None,
            uses_graphs: true,
            graphs: BTreeMap::new(),
            pipeline: None,
            communicator: communicator.into(),
            module: Module::load(variant, driver).map_err(explain)?,
            blas: Blas::new(&context).map_err(explain)?,
            arena: Arena::default(),
            staging: Staging::new()?,
            readback: Readback::new()?,
            context,
        })
    }

    /// Switches the collectives to NCCL. Every rank must call this with the same `id`.
    pub fn join(&mut self, id: NcclId) -> Result<()> {
        self.context.enter()?;
        self.communicator = Rc::new(NcclCommunicator::join(id, self.communicator.clone(), &self.context)?);
        Ok(())
    }

    pub fn uses_nccl(&self) -> bool {
        self.communicator.is_stream_ordered()
    }

    /// Whether a step, with a [read](Self::begin_read) of so many bytes, can be queued without waiting for the GPU.
    pub fn can_queue(&self, read_bytes: usize) -> bool {
        !self.sums_on_host() && read_bytes <= Readback::BYTES
    }

    /// Queues a copy of `tensor` to the host, which later work does not disturb. Two may be under way.
    pub fn begin_read(&mut self, tensor: Tensor) -> Result<()> {
        self.context.enter()?;
        let source = self.arena.checked_address(tensor.offset, tensor.bytes())?;
        // SAFETY: the bytes lie in the arena.
        unsafe { self.readback.begin(&self.context, source, tensor.bytes()) }
    }

    /// Waits for the oldest such copy, but not for the work that was queued after it.
    pub fn finish_read(&mut self, data: &mut [u8]) -> Result<()> {
        self.context.enter()?;
        self.readback.finish(data)
    }

    /// Whether a collective makes the host wait for the GPU, which also keeps it out of a graph.
    fn sums_on_host(&self) -> bool {
        self.communicator.world_size() > 1 && !self.communicator.is_stream_ordered()
    }

    /// Whether decode steps are to be captured as CUDA graphs. It is so until [`disable_graphs`](Self::disable_graphs).
    pub fn uses_graphs(&self) -> bool {
        self.uses_graphs
    }

    /// Turns CUDA graphs off. Matrix products are then timed without graphs too, as they will run.
    pub fn disable_graphs(&mut self) {
        self.uses_graphs = false;
    }

    /// Turns programmatic dependent launch off: no kernel starts before the previous one has ended.
    pub fn disable_launch_overlap(&mut self) {
        self.module.overlaps = false;
    }

    /// Gives cuBLAS a part of the current arena, so that it takes no workspace of its own.
    pub fn set_cublas_workspace(&mut self, workspace: Region) -> Result<()> {
        self.context.enter()?;
        self.blas.set_workspace(&self.arena, workspace)
    }

    /// The GPU's free memory, once the work queued so far is done.
    pub fn free_memory(&self) -> Result<Bytes> {
        self.context.free_memory()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.context.enter();
    }
}

impl Device for Cuda {
    fn precision(&self) -> Precision {
        self.module.variant.precision
    }

    fn activation_dtype(&self) -> Element {
        Element::Half(self.dtype())
    }

    fn attention_tile(&self, heads: Heads) -> Option<[usize; 2]> {
        self.module.attention.flash(heads).map(|flash| flash.tile_tokens(heads.group))
    }

    fn allocate(&mut self, bytes: Bytes) -> Result<()> {
        self.context.enter()?;
        self.context.synchronize()?;
        self.graphs.clear();
        self.blas.forget_workspace(&self.context)?;
        // The old arena goes first: there may not be room for both.
        self.arena = Arena::default();
        if bytes.0 > 0 {
            self.arena = Arena::zeroed(&self.context, bytes)?;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.context.enter()?;
        let target = self.arena.checked_address(offset, data.len())?;
        // SAFETY: the bytes lie in the arena.
        unsafe { self.staging.upload(&self.context, target, data) }
    }

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        self.context.enter()?;
        let source = self.arena.checked_address(offset, data.len())?;
        // SAFETY: the bytes lie in the arena.
        unsafe { self.staging.download(&self.context, source, data) }
    }

    fn run(&mut self, op: Op) -> Result<()> {
        op.validate(self, self.arena.bytes())?;
        self.context.enter()?;
        self.launch(op)
    }

    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<Tensor> {
        self.context.enter()?;
        let sums_on_host = self.sums_on_host();
        match &mut self.recording {
            Some(segments) if sums_on_host => graph::cut(segments, &self.context, values, exchange)?,
            _ => self.communicator.clone().all_reduce(self, values, exchange)?,
        }
        Ok(self.all_reduce_output(values, exchange))
    }

    fn all_reduce_output(&self, values: Tensor, exchange: Region) -> Tensor {
        self.communicator.all_reduce_output(values, exchange)
    }

    /// Unless the communicator is stream-ordered, this cannot be captured in a graph.
    fn all_gather(&mut self, rows: Tensor) -> Result<()> {
        self.context.enter()?;
        self.communicator.clone().all_gather(self, rows)
    }

    fn data_ptr(&self, tensor: Tensor) -> Result<u64> {
        self.arena.checked_address(tensor.offset, tensor.bytes())
    }
}
