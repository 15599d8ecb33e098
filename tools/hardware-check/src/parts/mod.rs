//! The checks that run in a child process of this program. Each prints a log for the report, and records its figures.

mod collectives;
mod compile;
mod gpu;
mod harness;
mod kernels;
mod memory;
mod parallel;
mod server;
mod serving;
mod speculation;
mod timing;

use anyhow::{Context, Result, bail};
use shardwright_kernels::cuda::gpus;

use self::harness::Harness;
use crate::arguments::Arguments;
use crate::check::Check;

pub fn run(check: Check, arguments: &Arguments) -> Result<()> {
    let gpus = gpus()?;
    let harness = Harness {
        gpu: gpus.first().context("there is no GPU")?,
        size: arguments.size,
        overrides: &arguments.overrides,
    };
    match check {
        Check::Gpu => gpu::describe(&gpus),
        Check::Compile => compile::compile_variants(harness, arguments.asked_for()),
        Check::Kernels => match arguments.sweep {
            Some(index) => kernels::one_sweep(harness, index),
            None => kernels::against_the_cpu(harness),
        },
        Check::Ranks => collectives::ranks_on_one_gpu(harness),
        Check::Nccl => collectives::nccl_between(&gpus, harness),
        Check::Pipeline => collectives::send_between(&gpus, harness),
        Check::Bandwidth => timing::measure_roofline(harness),
        Check::Serving => serving::serve_and_load(harness),
        Check::Sharded => serving::serve_on_two(&gpus, harness),
        Check::Speculation => speculation::verify_and_time(harness),
        Check::Cliffs => timing::time_hard_loads(harness),
        Check::Profile => timing::time_each_op(harness),
        Check::Families => timing::time_families(harness),
        Check::Sdpa | Check::Transformers | Check::Pytorch | Check::Memcheck | Check::Racecheck => {
            bail!("another program does that check")
        }
    }
}
