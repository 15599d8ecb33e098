//! Measures what the process holds on each GPU, and keeps that within the memory fraction.

mod baseline;
mod mps;
mod nvml;
mod profiler;
mod usage;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::{Bytes, Plan};

use self::baseline::USUAL_CONTEXT;
pub use self::mps::mps_limits;
use self::nvml::NvmlGpu;
use self::profiler::{MemoryProfiler, MemorySnapshot};
pub use self::usage::GpuUse;
use self::usage::{HEADROOM, fit};
use crate::command::{RankError, Setup};
use crate::group::Group;
use crate::replica::Replica;

/// The arena's allocation is retried, because another process may take memory just after we measured it.
const ARENA_ATTEMPTS: usize = 3;

/// The memory usage of each rank's GPU. It is empty on the CPU.
pub struct GpuMemory {
    profilers: Vec<MemoryProfiler>,
    gpus: Vec<GpuUse>,
    node_rank: u32,
}

/// Fails early if other processes leave too little memory for the plan. It creates no CUDA context.
pub fn check_room(gpus: &[GpuInfo], mps_limits: &[Option<Bytes>], plan: &Plan, node_rank: u32) -> Result<()> {
    before_context(gpus, &gpus.iter().map(NvmlGpu::open).collect::<Vec<_>>(), mps_limits, plan, node_rank).map(drop)
}

fn before_context(
    gpus: &[GpuInfo],
    nvml: &[NvmlGpu],
    mps_limits: &[Option<Bytes>],
    plan: &Plan,
    node_rank: u32,
) -> Result<Vec<GpuUse>> {
    let describe = |((gpu, nvml), limit): ((_, &NvmlGpu), &Option<Bytes>)| {
        GpuUse::before_context(gpu, *limit, nvml.memory().map_or(Bytes(0), |memory| memory.used), plan)
    };
    let gpus: Vec<GpuUse> = gpus.iter().zip(nvml).zip(mps_limits).map(describe).collect();
    fit(&gpus, plan, node_rank).map(|_| gpus)
}

impl GpuMemory {
    /// Takes the baseline. Call it before the ranks create their contexts.
    pub fn measure(gpus: &[GpuInfo], mps_limits: &[Option<Bytes>], plan: &Plan, group: &Group) -> Result<Self> {
        let (node_rank, timeout) = (group.node_rank, group.watchdog.stall_timeout);
        if gpus.is_empty() {
            return Ok(Self { profilers: Vec::new(), gpus: Vec::new(), node_rank });
        }
        let nvml: Vec<_> = gpus.iter().map(NvmlGpu::open).collect();
        let profilers = match open_profilers(gpus, &nvml, mps_limits, timeout) {
            Ok(profilers) => profilers,
            // If the GPU is too full for a context, report that instead of CUDA's error.
            Err(error) => return before_context(gpus, &nvml, mps_limits, plan, node_rank).and(Err(error)),
        };
        let tighter = |(profiler, limit): (&MemoryProfiler, &Option<Bytes>)| {
            profiler.baseline().mps_limit.into_iter().chain(*limit).min()
        };
        let limits: Vec<_> = profilers.iter().zip(mps_limits).map(tighter).collect();
        for (gpu, limit) in gpus.iter().zip(&limits) {
            limit.inspect(|limit| tracing::info!("this process is limited to {limit} of {}, as by MPS", gpu.uuid));
        }
        let mut gpus = before_context(gpus, &nvml, &limits, plan, node_rank)?;
        gpus.iter_mut().zip(&profilers).for_each(|(gpu, profiler)| gpu.context = profiler.baseline().context);
        Ok(Self { profilers, gpus, node_rank })
    }

    /// Refits the plan to the context, libraries and graphs that all members have measured, and has the ranks allocate
    /// their arenas. Every member must call this.
    pub fn take_arenas(&mut self, replica: &Replica, group: &Group, plan: Plan, uses_graphs: bool) -> Result<Plan> {
        if self.gpus.is_empty() {
            return self.allocate_own(replica, &plan).map(|()| plan);
        }
        self.measure_overhead(replica, &plan)?;
        for attempts_left in (0..ARENA_ATTEMPTS).rev() {
            // All members make another attempt if any must.
            let all_succeed = |outcome: Result<()>| match outcome {
                Err(error) if attempts_left == 0 || !is_out_of_memory(&error) => Err(error),
                outcome => {
                    let outcome = outcome.inspect_err(|error| {
                        tracing::warn!("measuring again, as memory that was free has gone: {error:#}")
                    });
                    Ok(!group.all_gather(outcome.is_ok())?.contains(&false))
                }
            };
            if uses_graphs && !all_succeed(self.measure_graphs(replica, &plan))? {
                continue;
            }
            let fitted = self.refit_together(replica, group, &plan)?;
            if all_succeed(self.allocate_own(replica, &fitted))? {
                return Ok(fitted);
            }
        }
        bail!("another member cannot take the planned memory")
    }

    /// Call it after loading the weights. Loading allocates nothing beyond the arena, so any other change in those
    /// minutes is due to another process.
    pub fn record_arenas(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let gpu = &mut self.gpus[rank];
            gpu.record(now.own_bytes.unwrap_or(gpu.held + plan.ranks()[rank].arena_bytes()), now);
        }
        Ok(())
    }

    pub fn within_fraction(mut self, replica: &Replica, plan: &Plan) -> Result<Vec<GpuUse>> {
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let gpu = &mut self.gpus[rank];
            let held = now.own_bytes.unwrap_or_else(|| {
                // On a GPU that is not shared, any drop that fits the reserve counts as ours.
                let most = gpu.graphs + if gpu.is_shared() { HEADROOM } else { plan.tightest_rank().reserve };
                gpu.held
                    + self.profilers[rank].memory_drop("the warmup", gpu.free, now.free, most).unwrap_or(gpu.graphs)
            });
            gpu.record(held, now);
            let (name, budget, fraction) = (replica.name(rank), gpu.budget, plan.memory_fraction());
            let caveat =
                if now.own_bytes.is_some() { "" } else { ", unless another process has just taken some of it" };
            ensure!(
                held <= budget,
                "{name} holds {held}, above the {budget} that a memory fraction of {fraction} allows{caveat}"
            );
        }
        Ok(self.gpus)
    }

    fn measure_overhead(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        replica.run(Setup::FreeArena)?;
        profiler::find_own_pids(&mut self.profilers, replica)?;
        let allowance = plan.tightest_rank().reserve - plan.graph_memory() - USUAL_CONTEXT - HEADROOM;
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let overhead = self.profilers[rank].overhead(now, allowance);
            self.gpus[rank].record(overhead.held, now);
            self.gpus[rank].uncertainty = overhead.uncertainty;
        }
        Ok(())
    }

    /// Measures the CUDA graphs by capturing them with a minimal KV cache. They are freed with that arena, and are
    /// captured again for the real one.
    fn measure_graphs(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        let fitted = self.refit(replica, plan).or_else(|_| {
            // The plan does not fit even without graphs. Count their planned size, so the error gives the full need.
            self.gpus.iter_mut().for_each(|gpu| gpu.graphs = plan.graph_memory());
            self.refit(replica, plan)
        })?;
        // A recurrent model's batch, and so its graphs, may have shrunk to fit.
        self.allocate_own(replica, &fitted.with_least_cache())?;
        replica.run(Setup::AssumeFp8)?;
        let before = self.read(replica)?;
        replica.run(Setup::CaptureGraphs).context("cannot capture the decode graphs")?;
        for (rank, (before, after)) in before.iter().zip(self.read(replica)?).enumerate() {
            let own_bytes = after.own_bytes.zip(before.own_bytes).map(|(after, before)| after - before);
            let memory_drop = || {
                self.profilers[rank].memory_drop("the graphs", before.free, after.free, plan.tightest_rank().reserve)
            };
            self.gpus[rank].graphs = own_bytes.or_else(memory_drop).unwrap_or(plan.graph_memory());
        }
        Ok(())
    }

    /// Frees the arenas, and fits the plan to the memory that is free now.
    fn refit(&mut self, replica: &Replica, plan: &Plan) -> Result<Plan> {
        replica.run(Setup::FreeArena)?;
        let snapshots = self.read(replica)?;
        self.gpus.iter_mut().zip(&snapshots).for_each(|(gpu, now)| gpu.record(gpu.held, now));
        fit(&self.gpus, plan, self.node_rank)
    }

    /// The cache has the same blocks on all nodes, so the tightest decides. Each explains its own shortfall first.
    fn refit_together(&mut self, replica: &Replica, group: &Group, plan: &Plan) -> Result<Plan> {
        self.refit(replica, plan)?;
        let all = group.all_gather(Vec::from_iter(self.gpus.iter().map(GpuUse::measured)))?.concat();
        plan.refit(|rank| all.get(rank).copied().unwrap_or_default()).map_err(|(rank, need)| {
            let node_rank = rank / self.gpus.len();
            anyhow!(
                "too little GPU memory on node rank {node_rank} for a layout that suits all nodes: it needs {}",
                need.total()
            )
        })
    }

    fn allocate_own(&self, replica: &Replica, plan: &Plan) -> Result<()> {
        allocate_arenas(replica, &Arc::new(plan.of_stage(self.node_rank as usize)))
    }

    fn read(&self, replica: &Replica) -> Result<Vec<MemorySnapshot>> {
        let free = replica.call(Setup::MeasureFreeMemory)?;
        Ok(self.profilers.iter().zip(free).map(|(profiler, free)| profiler.read(free)).collect())
    }
}

fn is_out_of_memory(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|rank: &RankError| rank.is_out_of_memory)
}

/// Opens each on its own thread, because creating a context is slow, and may hang on a broken GPU.
fn open_profilers(
    gpus: &[GpuInfo],
    nvml: &[NvmlGpu],
    mps_limits: &[Option<Bytes>],
    timeout: Duration,
) -> Result<Vec<MemoryProfiler>> {
    let mut pending = Vec::new();
    for ((gpu, nvml), &limit) in gpus.iter().cloned().zip(nvml.iter().cloned()).zip(mps_limits) {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(sender.send(MemoryProfiler::new(&gpu, nvml, limit))))?;
        pending.push(receiver);
    }
    let wait = |(rank, (gpu, profiler)): (usize, (&GpuInfo, mpsc::Receiver<Result<MemoryProfiler>>))| {
        let hung = |_| Err(anyhow!("it hung: timed out after {} s without progress", timeout.as_secs()));
        let profiler = profiler.recv_timeout(timeout).unwrap_or_else(hung);
        profiler.with_context(|| format!("cannot make a CUDA context for rank {rank} ({})", gpu.uuid))
    };
    gpus.iter().zip(pending).enumerate().map(wait).collect()
}

pub fn allocate_arenas(replica: &Replica, plan: &Arc<Plan>) -> Result<()> {
    replica.run(Setup::AllocateArena(plan.clone())).context("cannot take the planned memory")
}
