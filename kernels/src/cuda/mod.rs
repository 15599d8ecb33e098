//! The CUDA back end, for sm_80 and newer.

mod arena;
mod blas;
mod compile;
mod context;
mod launch;
mod library;
mod module;
mod nccl;

use std::rc::Rc;

use shardwright_planner::{Bytes, Dtype, Region};

use self::arena::Arena;
use self::blas::Blas;
pub use self::compile::Program;
use self::context::Context;
pub use self::context::{GpuInfo, gpus};
pub use self::library::Library;
use self::module::Module;
use self::nccl::Communicator;
pub use self::nccl::NcclId;
use crate::{Device, Element, Op, Peers, Result, Tensor};

pub struct Cuda {
    dtype: Dtype,
    // Fields are dropped in this order: peers are released first, and the context goes last.
    peers: Rc<Peers>,
    nccl: Option<Communicator>,
    blas: Blas,
    module: Module,
    arena: Arena,
    context: Context,
}

impl Cuda {
    /// Makes a context on `gpu`, and loads the kernels. Until [`join`](Self::join), ranks sum by the copy collective.
    pub fn new(gpu: &GpuInfo, dtype: Dtype, peers: Peers) -> Result<Self> {
        let program = Program::cached(gpu.compute, dtype)?;
        let context = Context::new(gpu)?;
        let module = Module::load(&program)?;
        let blas = Blas::new(&context)?;
        Ok(Self { dtype, peers: Rc::new(peers), nccl: None, blas, module, arena: Arena::default(), context })
    }

    /// Sums by NCCL from now on. Every rank must call this.
    pub fn join(&mut self, id: NcclId) -> Result<()> {
        self.context.enter()?;
        self.nccl = Some(Communicator::join(id, &self.peers)?);
        Ok(())
    }

    /// Gives cuBLAS a part of the current arena, so that it takes no workspace of its own.
    pub fn lend_to_blas(&mut self, workspace: Region) -> Result<()> {
        self.context.enter()?;
        self.blas.set_workspace(&self.arena, workspace)
    }

    /// What nobody holds on this GPU, once the work given so far is done.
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
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn operand(&self) -> Element {
        Element::Half(self.dtype)
    }

    fn allocate(&mut self, bytes: Bytes) -> Result<()> {
        self.context.enter()?;
        self.context.synchronize()?;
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
        self.arena.write(&self.context, offset, data)
    }

    fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        self.context.enter()?;
        self.arena.read(&self.context, offset, data)
    }

    fn run(&mut self, op: Op) -> Result<()> {
        op.validate(self, self.arena.bytes())?;
        self.context.enter()?;
        self.launch(op)
    }

    fn all_reduce(&mut self, values: Tensor, exchange: Region) -> Result<()> {
        self.context.enter()?;
        match &self.nccl {
            Some(nccl) => nccl.all_reduce(&self.context, &self.arena, values),
            None => self.peers.clone().all_reduce(self, values, exchange),
        }
    }
}
