//! From a plan to a replica that has been seen to compute correctly.

mod collective;
mod config;
mod gpu_memory;
mod gpu_watch;
mod host;
mod pipeline;
mod step_times;
mod warmup;
mod weights;
mod xid;

use std::sync::Arc;

use anyhow::{Context, Result};
use shardwright_planner::Plan;

pub use self::collective::{Collective, Fallback};
pub use self::config::{CollectiveChoice, DeviceChoice, HostConfig, MatmulChoice};
use self::gpu_memory::{GpuMemory, GpuUse};
pub use self::gpu_watch::GpuMemorySample;
pub use self::host::Host;
use self::pipeline::LinkReport;
pub use self::step_times::{StepTime, StepTimes};
use self::warmup::WarmupReport;
pub use self::weights::Checkpoints;
use crate::command::Setup;
use crate::group::{Group, Rendezvous};
use crate::replica::Replica;
use crate::status::{Phase, Status};
use crate::tuning::MatmulTiming;

/// All but `replica` and `warmup` is of the whole group.
pub struct ReadyReplica {
    /// On a worker, only its own ranks.
    pub replica: Replica,
    /// As fitted to the memory that was measured.
    pub plan: Arc<Plan>,
    pub gpus: Vec<GpuUse>,
    /// For each rank.
    pub matmul: Vec<Vec<MatmulTiming>>,
    pub links: Vec<LinkReport>,
    pub warmup: WarmupReport,
}

/// Starts this node's ranks, loads their weights and warms up. `report_memory` is called now and then, as long as the
/// process lives. A plan for several nodes needs a `rendezvous`, and every member returns only when all have passed.
///
/// The arena is taken only once the libraries have taken their memory, and that has been measured.
pub fn start_replica(
    host: &Host,
    plan: Plan,
    weights: Checkpoints,
    group: &Group,
    rendezvous: Option<Rendezvous>,
    status: &Status,
    report_memory: impl Fn(GpuMemorySample) + Clone + Send + 'static,
) -> Result<ReadyReplica> {
    let (stage, mut warmup) = (group.node_rank as usize, WarmupReport::default());
    // Each rank opens them again. A damaged file is refused here, before any device is touched.
    let weights = weights.check(&plan.of_stage(stage))?;
    status.enter(Phase::Checking);
    // First, so that the GPUs' other users have little time to change between one measurement and the next.
    host.compile_kernels(&plan).context("cannot start the ranks")?;
    let mut memory = GpuMemory::measure(host.gpus(), host.mps_limits(), &plan, group)?;
    let own = host.start_ranks(&plan.of_stage(stage), group.watchdog.clone()).context("cannot start the ranks")?;
    gpu_watch::start(host.gpus(), &own, report_memory)?;
    warmup.check("kernels", || own.run(Setup::CheckKernels(host.small_products())))?;

    let mut rehearsal = Arc::new(plan.rehearsal());
    gpu_memory::allocate_arenas(&own, &rehearsal)?;
    host.connect(&own, || warmup.check("all-reduce", || warmup::check_collectives(&own, &rehearsal)))?;
    // Only now, since a member whose NCCL fails that check restarts with other settings.
    let (mut plan, mut links) = (plan, Vec::new());
    if let Some(rendezvous) = rendezvous {
        status.enter(Phase::Waiting);
        plan = group.form(&rendezvous, plan)?;
        status.enter(Phase::Checking);
        rehearsal = Arc::new(plan.rehearsal());
        gpu_memory::allocate_arenas(&own, &rehearsal)?;
        links = warmup.check("links", || pipeline::link_stages(host, &own, group, rendezvous, &plan))?;
    }
    if !host.gpus().is_empty() {
        warmup::rehearse_every_shape(&own, &rehearsal).context("the rehearsal of the libraries failed")?;
    }
    let plan = memory.take_arenas(&own, group, plan, host.uses_graphs())?;
    let own_plan = Arc::new(plan.of_stage(stage));

    status.enter(Phase::Loading);
    weights.load(&own, &own_plan, status)?;
    memory.record_arenas(&own, &own_plan)?;

    status.enter(Phase::WarmingUp);
    let matmul: Vec<Vec<MatmulTiming>> = own.call(Setup::TuneMatmuls).context("cannot time the matrix kernels")?;
    if host.uses_graphs() {
        own.run(Setup::CaptureGraphs).context("cannot capture the decode graphs")?;
    }
    // This also waits for the members that are still loading.
    let matmul = group.all_gather(matmul)?.into_iter().flatten().collect();
    let pipeline = group.is_leader().then(|| group.pipeline(&own));
    match &pipeline {
        Some(pipeline) => {
            let outputs = warmup.check("largest step", || warmup::run_the_largest_batches(pipeline, &plan))?;
            warmup.check("outputs", || warmup::check_outputs(pipeline, &outputs))?;
            group.end_warmup()?;
        }
        None => group.follow(&own)?,
    }
    let gpus = group.all_gather(warmup.check("memory", || memory.within_fraction(&own, &own_plan))?)?.concat();
    Ok(ReadyReplica { replica: pipeline.unwrap_or(own), plan: Arc::new(plan), gpus, matmul, links, warmup })
}
