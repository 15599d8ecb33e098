//! The parts that use the GPU. Each prints a log, which the report quotes, and records its figures.

mod collectives;
mod compile;
mod gpu;
mod kernels;
mod memory;
mod parallel;
mod rig;
mod server;
mod serving;
mod timing;

use anyhow::{Context, Result, bail};
use shardwright_kernels::cuda::gpus;

use self::rig::Rig;
use crate::arguments::Arguments;
use crate::check::Check;

pub fn run(check: Check, arguments: &Arguments) -> Result<()> {
    let gpus = gpus()?;
    let rig =
        Rig { gpu: gpus.first().context("there is no GPU")?, size: arguments.size, switches: &arguments.switches };
    match check {
        Check::Gpu => gpu::describe(&gpus),
        Check::Compile => compile::side_by_side(rig, arguments.asked_for()),
        Check::Kernels => match arguments.sweep {
            Some(index) => kernels::one_sweep(rig, index),
            None => kernels::against_the_cpu(rig),
        },
        Check::Ranks => collectives::ranks_on_one_gpu(rig),
        Check::Nccl => collectives::nccl_between(&gpus, rig),
        Check::Bandwidth => timing::measure_yardsticks(rig),
        Check::Serving => serving::serve_and_load(rig),
        Check::Sharded => serving::serve_on_two(&gpus, rig),
        Check::Cliffs => timing::time_the_cliffs(rig),
        Check::Profile => timing::time_each_op(rig),
        Check::Sdpa | Check::Transformers | Check::Pytorch | Check::Memcheck | Check::Racecheck => {
            bail!("another program does that check")
        }
    }
}
