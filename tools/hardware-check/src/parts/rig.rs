//! A GPU, used as the switches say.

use anyhow::{Context, Result};
use shardwright_kernels::cuda::{Cuda, GpuInfo};
use shardwright_kernels::{Device, Precision, SharedMemoryCommunicator};
use shardwright_planner::{Dtype, Gpu, GpuNode, Hardware, ModelConfig, Plan, Request, plan};

use crate::switches::Switches;
use crate::workload::{Size, Workload};

/// Only one recording is in use at a time.
const GRAPH: usize = 0;

pub type Launches<'a> = &'a dyn Fn(&mut dyn Device) -> shardwright_kernels::Result<()>;

#[derive(Clone, Copy)]
pub struct Rig<'a> {
    pub gpu: &'a GpuInfo,
    pub size: Size,
    pub switches: &'a Switches,
}

/// Launches that can be repeated: a graph, unless graphs are turned off.
pub enum Recording<'a> {
    Graph,
    Eager(Launches<'a>),
}

impl Rig<'_> {
    pub fn workload(self) -> Workload {
        Workload::of(self.size)
    }

    pub fn open(self, precision: Precision, head_dim: usize, peers: SharedMemoryCommunicator) -> Result<Cuda> {
        let mut cuda = Cuda::new(self.gpu, precision, head_dim, Box::new(peers))?;
        if self.switches.enforce_eager {
            cuda.disable_graphs();
        }
        if self.switches.disable_launch_overlap {
            cuda.disable_launch_overlap();
        }
        Ok(cuda)
    }

    /// With the kernels that the server uses, so that no others need compiling.
    pub fn open_as_served(self, peers: SharedMemoryCommunicator) -> Result<Cuda> {
        self.open(Dtype::Bf16.into(), self.workload().shape.head_dim as usize, peers)
    }

    /// The libraries load code and allocate at first use, so `launches` must have run once already.
    pub fn record<'a>(self, cuda: &mut Cuda, launches: Launches<'a>) -> Result<Recording<'a>> {
        if self.switches.enforce_eager {
            return Ok(Recording::Eager(launches));
        }
        cuda.capture(GRAPH, launches).context("cannot record a graph").map(|()| Recording::Graph)
    }

    /// As an operator would plan it, before anything is measured.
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

pub fn alone() -> SharedMemoryCommunicator {
    SharedMemoryCommunicator::group(1).remove(0)
}
