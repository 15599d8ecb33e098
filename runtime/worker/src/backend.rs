//! A rank's device: the CPU, or one GPU.

use anyhow::{Context, Result};
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::cuda::{self, Cuda};
use shardwright_kernels::{Communicator, Device};
use shardwright_planner::layout::RankLayout;

#[derive(Clone, Debug)]
pub enum DeviceConfig {
    Cpu { threads: usize },
    Cuda { uuid: String, uses_graphs: bool, overlaps_launches: bool },
}

pub enum Backend {
    Cpu(Cpu),
    Cuda(Box<Cuda>),
}

impl Backend {
    pub fn open(config: &DeviceConfig, layout: &RankLayout, communicator: Box<dyn Communicator>) -> Result<Self> {
        match config {
            DeviceConfig::Cpu { threads } => {
                let cpu = Cpu::new(layout.precision(), *threads, communicator)?;
                tracing::info!("rank {}: {} kernels, threads: {threads}", layout.shard.rank, cpu.instructions());
                Ok(Self::Cpu(cpu))
            }
            DeviceConfig::Cuda { uuid, uses_graphs, overlaps_launches } => {
                let gpu =
                    cuda::gpus()?.into_iter().find(|gpu| gpu.uuid == *uuid).context("CUDA does not see its GPU")?;
                let mut cuda = Cuda::new(&gpu, layout.precision(), layout.mixers_with_draft(), communicator)?;
                if !uses_graphs {
                    cuda.disable_graphs();
                }
                if !overlaps_launches {
                    cuda.disable_launch_overlap();
                }
                Ok(Self::Cuda(Box::new(cuda)))
            }
        }
    }

    pub fn device(&mut self) -> &mut dyn Device {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::Cuda(cuda) => &mut **cuda,
        }
    }

    pub fn cuda(&mut self) -> Option<&mut Cuda> {
        match self {
            Self::Cpu(_) => None,
            Self::Cuda(cuda) => Some(cuda),
        }
    }
}
