//! The parts that use the GPU. Each prints what it finds, and the report quotes that.

mod bandwidth;
mod collectives;
mod kernels;
mod memory;
mod serving;

use anyhow::{Context, Result};
use clap::ValueEnum;
use shardwright_kernels::Peers;
use shardwright_kernels::cuda::{GpuInfo, Library, gpus};

use crate::Size;

#[derive(Clone, Copy, ValueEnum)]
pub enum Part {
    Gpu,
    Kernels,
    Ranks,
    Nccl,
    Bandwidth,
    Serving,
}

impl Part {
    pub fn run(self, size: Size) -> Result<()> {
        let gpu = gpus()?.into_iter().next().context("there is no GPU")?;
        match self {
            Self::Gpu => describe(&gpu),
            Self::Kernels => kernels::against_the_cpu(&gpu, size),
            Self::Ranks => collectives::ranks_on_one_gpu(&gpu, size),
            Self::Nccl => collectives::nccl_in_a_graph(&gpu, size),
            Self::Bandwidth => bandwidth::measure(size),
            Self::Serving => serving::serve_and_load(&gpu, size),
        }
    }
}

fn describe(gpu: &GpuInfo) -> Result<()> {
    println!("{}, sm_{}, {}", gpu.name, gpu.compute, gpu.memory);
    for library in [Library::Nvrtc, Library::Cublas] {
        library.probe()?;
        println!("{library:?} has all {} functions that are called", library.symbols().len());
    }
    Ok(())
}

fn alone() -> Peers {
    Peers::group(1).remove(0)
}
