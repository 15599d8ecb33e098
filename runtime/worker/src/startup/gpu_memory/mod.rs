//! Measures what the process holds on each GPU, and keeps that within the memory fraction.

mod account;
mod baseline;
mod meter;
mod mps;
mod nvml;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::{Bytes, Plan};

pub use self::account::GpuUse;
use self::account::{SPARE, fit};
use self::baseline::USUAL_CONTEXT;
use self::meter::{Meter, Reading};
pub use self::mps::mps_limits;
use self::nvml::NvmlGpu;
use crate::command::{Command, RankError};
use crate::replica::Replica;

/// A neighbour may take memory between our measuring it and our asking for it.
const ARENA_ATTEMPTS: usize = 3;

/// Each rank's GPU. It is empty on the CPU.
pub struct GpuMemory {
    meters: Vec<Meter>,
    gpus: Vec<GpuUse>,
}

/// Fails if other processes leave too little even for the arena. It makes no context.
pub fn check_room(gpus: &[GpuInfo], mps_limits: &[Option<Bytes>], plan: &Plan) -> Result<()> {
    untouched(gpus, &gpus.iter().map(NvmlGpu::open).collect::<Vec<_>>(), mps_limits, plan).map(drop)
}

fn untouched(gpus: &[GpuInfo], nvml: &[NvmlGpu], mps_limits: &[Option<Bytes>], plan: &Plan) -> Result<Vec<GpuUse>> {
    let describe = |((gpu, nvml), limit): ((_, &NvmlGpu), &Option<Bytes>)| {
        GpuUse::untouched(gpu, *limit, nvml.memory().map_or(Bytes(0), |memory| memory.used), plan)
    };
    let gpus: Vec<GpuUse> = gpus.iter().zip(nvml).zip(mps_limits).map(describe).collect();
    fit(&gpus, plan).map(|_| gpus)
}

impl GpuMemory {
    /// Comes before the ranks make their contexts.
    pub fn measure(gpus: &[GpuInfo], mps_limits: &[Option<Bytes>], plan: &Plan, timeout: Duration) -> Result<Self> {
        if gpus.is_empty() {
            return Ok(Self { meters: Vec::new(), gpus: Vec::new() });
        }
        let nvml: Vec<_> = gpus.iter().map(NvmlGpu::open).collect();
        let meters = match open_meters(gpus, &nvml, mps_limits, timeout) {
            Ok(meters) => meters,
            // A GPU that is too full for a context has the better explanation.
            Err(error) => return untouched(gpus, &nvml, mps_limits, plan).and(Err(error)),
        };
        let tighter =
            |(meter, limit): (&Meter, &Option<Bytes>)| meter.baseline().mps_limit.into_iter().chain(*limit).min();
        let limits: Vec<_> = meters.iter().zip(mps_limits).map(tighter).collect();
        for (gpu, limit) in gpus.iter().zip(&limits) {
            limit.inspect(|limit| tracing::info!("this process is limited to {limit} of {}, as by MPS", gpu.uuid));
        }
        let mut gpus = untouched(gpus, &nvml, &limits, plan)?;
        gpus.iter_mut().zip(&meters).for_each(|(gpu, meter)| gpu.context = meter.baseline().context);
        Ok(Self { meters, gpus })
    }

    /// Sizes the plan by what the context, the libraries and the graphs really take, and has the ranks allocate it.
    pub fn take_arenas(&mut self, replica: &Replica, plan: Plan, uses_graphs: bool) -> Result<Arc<Plan>> {
        if self.gpus.is_empty() {
            let plan = Arc::new(plan);
            return allocate_arenas(replica, &plan).map(|()| plan);
        }
        self.measure_overhead(replica, &plan)?;
        let mut attempt = || {
            if uses_graphs {
                self.measure_graphs(replica, &plan)?;
            }
            let fitted = Arc::new(self.refit(replica, &plan)?);
            allocate_arenas(replica, &fitted).map(|()| fitted)
        };
        for _ in 1..ARENA_ATTEMPTS {
            match attempt() {
                Err(error) if error.downcast_ref().is_some_and(|rank: &RankError| rank.is_out_of_memory) => {
                    tracing::warn!("measuring again, as memory that was free has gone: {error:#}");
                }
                outcome => return outcome,
            }
        }
        attempt()
    }

    /// Comes after loading, which can take minutes and needs only the arena. Any other change is another process's.
    pub fn record_arenas(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let gpu = &mut self.gpus[rank];
            gpu.record(now.listed.unwrap_or(gpu.held + plan.ranks()[rank].arena_bytes()), now);
        }
        Ok(())
    }

    pub fn within_fraction(mut self, replica: &Replica, plan: &Plan) -> Result<Vec<GpuUse>> {
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let gpu = &mut self.gpus[rank];
            let held = now.listed.unwrap_or_else(|| {
                // On a GPU that we had to ourselves, a fall that the libraries could have caused is ours.
                let most = gpu.graphs + if gpu.is_shared() { SPARE } else { plan.tightest_rank().reserve };
                gpu.held + self.meters[rank].fall("the warmup", gpu.free, now.free, most).unwrap_or(gpu.graphs)
            });
            gpu.record(held, now);
            let (name, budget, fraction) = (replica.name(rank), gpu.budget, plan.memory_fraction());
            let doubt = if now.listed.is_some() { "" } else { ", unless another process has just taken some of it" };
            ensure!(
                held <= budget,
                "{name} holds {held}, above the {budget} that a memory fraction of {fraction} allows{doubt}"
            );
        }
        Ok(self.gpus)
    }

    fn measure_overhead(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        replica.run(Command::FreeArena)?;
        meter::find_own_entries(&mut self.meters, replica)?;
        let allowance = plan.tightest_rank().reserve - plan.graph_memory() - USUAL_CONTEXT - SPARE;
        for (rank, now) in self.read(replica)?.iter().enumerate() {
            let overhead = self.meters[rank].overhead(now, allowance);
            self.gpus[rank].record(overhead.held, now);
            self.gpus[rank].doubt = overhead.doubt;
        }
        Ok(())
    }

    /// Captures the whole model's graphs over the smallest cache. They end with that arena, and are captured again.
    fn measure_graphs(&mut self, replica: &Replica, plan: &Plan) -> Result<()> {
        if self.refit(replica, plan).is_err() {
            // There is no room to measure them, and the next plan must allow for them too.
            self.gpus.iter_mut().for_each(|gpu| gpu.graphs = plan.graph_memory());
            self.refit(replica, plan)?;
        }
        allocate_arenas(replica, &Arc::new(plan.with_least_cache()))?;
        replica.run(Command::AssumeFp8)?;
        let before = self.read(replica)?;
        replica.run(Command::CaptureGraphs).context("cannot capture the decode graphs")?;
        for (rank, (before, after)) in before.iter().zip(self.read(replica)?).enumerate() {
            let listed = after.listed.zip(before.listed).map(|(after, before)| after - before);
            let fall = || self.meters[rank].fall("the graphs", before.free, after.free, plan.tightest_rank().reserve);
            self.gpus[rank].graphs = listed.or_else(fall).unwrap_or(plan.graph_memory());
        }
        Ok(())
    }

    /// Frees the arenas, and fits the plan to what other processes leave now.
    fn refit(&mut self, replica: &Replica, plan: &Plan) -> Result<Plan> {
        replica.run(Command::FreeArena)?;
        let readings = self.read(replica)?;
        self.gpus.iter_mut().zip(&readings).for_each(|(gpu, now)| gpu.record(gpu.held, now));
        fit(&self.gpus, plan)
    }

    fn read(&self, replica: &Replica) -> Result<Vec<Reading>> {
        let free = replica.call(Command::MeasureFreeMemory)?;
        Ok(self.meters.iter().zip(free).map(|(meter, free)| meter.read(free)).collect())
    }
}

/// Each on a thread, since making a context is slow, and on a broken GPU may never end.
fn open_meters(
    gpus: &[GpuInfo],
    nvml: &[NvmlGpu],
    mps_limits: &[Option<Bytes>],
    timeout: Duration,
) -> Result<Vec<Meter>> {
    let mut pending = Vec::new();
    for ((gpu, nvml), &limit) in gpus.iter().cloned().zip(nvml.iter().cloned()).zip(mps_limits) {
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || drop(sender.send(Meter::new(&gpu, nvml, limit))))?;
        pending.push(receiver);
    }
    let wait = |(rank, (gpu, meter)): (usize, (&GpuInfo, mpsc::Receiver<Result<Meter>>))| {
        let hung = |_| Err(anyhow!("it hung: timed out after {} s without progress", timeout.as_secs()));
        let meter = meter.recv_timeout(timeout).unwrap_or_else(hung);
        meter.with_context(|| format!("cannot make a CUDA context for rank {rank} ({})", gpu.uuid))
    };
    gpus.iter().zip(pending).enumerate().map(wait).collect()
}

pub fn allocate_arenas(replica: &Replica, plan: &Arc<Plan>) -> Result<()> {
    replica.run(Command::AllocateArena(plan.clone())).context("cannot take the planned memory")
}
