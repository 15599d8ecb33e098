//! From a plan to a replica that has been seen to compute correctly.

mod collective;
mod config;
mod gpu_memory;
mod gpu_watch;
mod host;
mod warmup;
mod weights;
mod xid;

use std::sync::Arc;

use anyhow::{Context, Result};
use shardwright_loader::WeightSource;
use shardwright_planner::Plan;

pub use self::collective::{Collective, Fallback};
pub use self::config::{CollectiveChoice, DeviceChoice, HostConfig, MatmulChoice};
use self::gpu_memory::{GpuMemory, GpuUse};
pub use self::gpu_watch::GpuMemorySample;
pub use self::host::Host;
use self::warmup::WarmupReport;
use crate::command::Command;
use crate::replica::Replica;
use crate::status::{Phase, Status};
use crate::tuning::MatmulTiming;

pub struct ReadyReplica {
    pub replica: Replica,
    /// As fitted to the memory that was measured.
    pub plan: Arc<Plan>,
    pub gpus: Vec<GpuUse>,
    /// For each rank.
    pub matmul: Vec<Vec<MatmulTiming>>,
    pub warmup: WarmupReport,
}

/// Starts the ranks, loads the weights and warms up. `report_memory` is called now and then, as long as the process lives.
///
/// The arena is taken only once the libraries have taken their memory, and that has been measured.
pub fn start_replica(
    host: &Host,
    plan: Plan,
    weights: WeightSource,
    status: &Status,
    report_memory: impl Fn(GpuMemorySample) + Clone + Send + 'static,
) -> Result<ReadyReplica> {
    // Each rank opens them again. A damaged file is refused here, before any device is touched.
    let weights = weights::check(weights, &plan)?;
    status.enter(Phase::Checking);
    let mut warmup = WarmupReport::default();
    // First, so that the GPUs' other users have little time to change between one measurement and the next.
    host.compile_kernels(&plan).context("cannot start the ranks")?;
    let mut memory = GpuMemory::measure(host.gpus(), host.mps_limits(), &plan, host.stall_timeout())?;
    let replica = host.start_ranks(&plan).context("cannot start the ranks")?;
    gpu_watch::start(host.gpus(), &replica, report_memory)?;
    warmup.check("kernels", || replica.run(Command::CheckKernels(host.small_products())))?;

    let rehearsal = Arc::new(plan.rehearsal());
    gpu_memory::allocate_arenas(&replica, &rehearsal)?;
    host.connect(&replica, || warmup.check("all-reduce", || warmup::check_collectives(&replica, &rehearsal)))?;
    if !host.gpus().is_empty() {
        warmup::rehearse_every_shape(&replica, &rehearsal).context("the rehearsal of the libraries failed")?;
    }
    let plan = memory.take_arenas(&replica, plan, host.uses_graphs())?;

    status.enter(Phase::Loading);
    weights::load(&replica, &plan, weights, status).context("cannot load the weights")?;
    memory.record_arenas(&replica, &plan)?;

    status.enter(Phase::WarmingUp);
    let matmul = replica.call(Command::TuneMatmuls).context("cannot time the matrix kernels")?;
    if host.uses_graphs() {
        replica.run(Command::CaptureGraphs).context("cannot capture the decode graphs")?;
    }
    let outputs = warmup.check("largest step", || warmup::run_the_largest_batches(&replica, &plan))?;
    warmup.check("outputs", || warmup::check_outputs(&replica, &outputs))?;
    let gpus = warmup.check("memory", || memory.within_fraction(&replica, &plan))?;
    Ok(ReadyReplica { replica, plan, gpus, matmul, warmup })
}
