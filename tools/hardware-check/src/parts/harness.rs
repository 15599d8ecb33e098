//! Opens a GPU for a check, and records CUDA graphs, as the command-line overrides say.

use anyhow::{Context, Result};
use shardwright_kernels::cuda::{Cuda, GpuInfo};
use shardwright_kernels::{Device, Mixers, Precision, SharedMemoryCommunicator};
use shardwright_planner::{Dtype, Gpu, GpuNode, Hardware, ModelConfig, Plan, Request, plan};

use crate::overrides::Overrides;
use crate::workload::{Size, Workload};

/// The id of the one graph that is in use at a time.
const GRAPH: usize = 0;

pub type Launches<'a> = &'a dyn Fn(&mut dyn Device) -> shardwright_kernels::Result<()>;

#[derive(Clone, Copy)]
pub struct Harness<'a> {
    pub gpu: &'a GpuInfo,
    pub size: Size,
    pub overrides: &'a Overrides,
}

/// Launches that can be repeated: a graph, unless graphs are turned off.
pub enum Recording<'a> {
    Graph,
    Eager(Launches<'a>),
}

impl Harness<'_> {
    pub fn workload(self) -> Workload {
        Workload::of(self.size)
    }

    pub fn open(self, precision: Precision, mixers: Mixers, communicator: SharedMemoryCommunicator) -> Result<Cuda> {
        let mut cuda = Cuda::new(self.gpu, precision, mixers, Box::new(communicator))?;
        if self.overrides.enforce_eager {
            cuda.disable_graphs();
        }
        if self.overrides.disable_launch_overlap {
            cuda.disable_launch_overlap();
        }
        Ok(cuda)
    }

    /// Uses the same kernel variant as the server, so that no other needs compiling.
    pub fn open_as_served(self, communicator: SharedMemoryCommunicator) -> Result<Cuda> {
        self.open(Dtype::Bf16.into(), (self.workload().shape.head_dim as usize).into(), communicator)
    }

    /// `launches` must have run once already: libraries allocate at first use, which a capture does not allow.
    pub fn record<'a>(self, cuda: &mut Cuda, launches: Launches<'a>) -> Result<Recording<'a>> {
        if self.overrides.enforce_eager {
            return Ok(Recording::Eager(launches));
        }
        cuda.capture(GRAPH, launches).context("cannot record a graph").map(|()| Recording::Graph)
    }

    /// Plans as the operator would, without measuring the GPU.
    pub fn plan(self, model: &ModelConfig, request: &Request) -> Result<Plan> {
        let gpu = Gpu { product: self.gpu.name.clone(), memory: self.gpu.memory, compute: Some(self.gpu.compute) };
        Ok(plan(model, request, &Hardware::Gpus(GpuNode { gpu, count: request.shards.unwrap_or(1) }))?)
    }
}

impl Recording<'_> {
    pub fn replay(&self, cuda: &mut Cuda) -> shardwright_kernels::Result<()> {
        match self {
            Self::Graph => cuda.replay(GRAPH),
            Self::Eager(launches) => launches(cuda),
        }
    }
}

pub fn single_rank() -> SharedMemoryCommunicator {
    SharedMemoryCommunicator::group(1).remove(0)
}
