//! What this machine offers, and starting the ranks on it.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shardwright_kernels::Error;
use shardwright_kernels::cpu::Cpu;
use shardwright_kernels::cuda::{self, Cuda, GpuInfo, Library, NcclId, SmallProducts};
use shardwright_planner::{Bytes, Gpu, GpuNode, Hardware, ModelConfig, Plan, Refusal, plan};

use super::collective::{Collective, StepDown};
use super::gpu_memory;
use crate::cli::{CollectiveChoice, DeviceChoice, MatmulChoice, ServeArgs};
use crate::replica::{Backend, Replica};

pub struct Host {
    /// One for each rank; none on the CPU.
    gpus: Vec<GpuInfo>,
    /// What the environment limits an MPS client to, on each.
    mps_limits: Vec<Option<Bytes>>,
    threads: usize,
    /// None for a single rank.
    collective: Option<Collective>,
    step_down: Option<StepDown>,
    small_products: SmallProducts,
    uses_graphs: bool,
    overlaps_launches: bool,
    shards: usize,
    stall_timeout: Duration,
}

impl Host {
    pub fn find_and_plan(arguments: &ServeArgs, model: &ModelConfig) -> Result<(Self, Plan)> {
        let mut gpus = find_gpus(arguments.device)?;
        gpus.truncate(arguments.sizing.shards.map_or(usize::MAX, |shards| shards.max(1) as usize));
        let mps_limits = gpu_memory::mps_limits(&gpus);
        let plan = plan(model, &arguments.sizing.request(), &hardware(&gpus, &mps_limits))
            .map_err(|refusal| explain(refusal, &mps_limits))?;
        let shards = plan.shards() as usize;
        gpus.truncate(shards);

        if gpus.is_empty() {
            ensure!(arguments.collective != CollectiveChoice::Nccl, "--collective nccl needs --device cuda");
            ensure!(arguments.matmul == MatmulChoice::Auto, "--matmul needs --device cuda");
            arguments.sizing.memory_fraction.inspect(|_| tracing::warn!("--memory-fraction has no effect on the CPU"));
            if arguments.enforce_eager || arguments.disable_launch_overlap {
                tracing::warn!("--enforce-eager and --disable-launch-overlap have no effect on the CPU");
            }
            check_host_memory(&plan)?;
        } else {
            arguments.threads.inspect(|_| tracing::warn!("--threads has no effect on GPUs"));
            [Library::Nvrtc, Library::Cublas].into_iter().try_for_each(Library::probe)?;
            // If other processes leave too little, this says so before the download.
            gpu_memory::check_room(&gpus, &mps_limits, &plan)?;
        }
        let collective = match shards {
            1 => None,
            _ if gpus.is_empty() => Some(Collective::Copy),
            _ => Some(Collective::choose(arguments.collective)?),
        };
        let host = Self {
            collective,
            step_down: collective.filter(|each| each.is_nccl()).and_then(|_| StepDown::next(arguments.collective)),
            mps_limits,
            small_products: match arguments.matmul {
                MatmulChoice::Auto => SmallProducts::Fastest,
                MatmulChoice::Own => SmallProducts::Own,
                MatmulChoice::Cublas => SmallProducts::Cublas,
            },
            uses_graphs: !arguments.enforce_eager,
            overlaps_launches: !arguments.disable_launch_overlap,
            gpus,
            threads: arguments.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get),
            shards,
            stall_timeout: Duration::from_secs(arguments.stall_timeout.get().into()),
        };
        Ok((host, plan))
    }

    pub fn gpus(&self) -> &[GpuInfo] {
        &self.gpus
    }

    pub fn mps_limits(&self) -> &[Option<Bytes>] {
        &self.mps_limits
    }

    pub fn stall_timeout(&self) -> Duration {
        self.stall_timeout
    }

    pub fn small_products(&self) -> SmallProducts {
        self.small_products
    }

    pub fn uses_graphs(&self) -> bool {
        self.uses_graphs
    }

    pub fn hardware(&self) -> Hardware {
        hardware(&self.gpus, &self.mps_limits)
    }

    pub fn device_name(&self) -> &'static str {
        if self.gpus.is_empty() { "cpu" } else { "cuda" }
    }

    pub fn collective(&self) -> Option<Collective> {
        self.collective
    }

    /// Not on the ranks, where slow compiling would pass for a hang.
    pub fn compile_kernels(&self, plan: &Plan) -> Result<()> {
        let (precision, head_dim) = (plan.model().precision(), plan.model().head_dim as usize);
        Ok(self.gpus.iter().try_for_each(|gpu| Cuda::prepare(gpu, precision, head_dim))?)
    }

    pub fn start_ranks(&self, plan: &Plan) -> Result<Replica> {
        let (gpus, threads, shards) = (self.gpus.clone(), self.threads, self.shards);
        let (precision, head_dim) = (plan.model().precision(), plan.model().head_dim as usize);
        let Self { uses_graphs, overlaps_launches, .. } = *self;
        let name = |rank: usize| {
            gpus.get(rank).map_or_else(|| format!("rank {rank}"), |gpu| format!("rank {rank} ({})", gpu.uuid))
        };
        Replica::start(plan, (0..shards).map(name).collect(), self.stall_timeout, move |rank, peers| {
            if let Some(gpu) = gpus.get(rank) {
                let mut cuda = Cuda::new(gpu, precision, head_dim, Box::new(peers))?;
                if !uses_graphs {
                    cuda.disable_graphs();
                }
                if !overlaps_launches {
                    cuda.disable_launch_overlap();
                }
                return Ok(Backend::Cuda(Box::new(cuda)));
            }
            let threads = (threads.saturating_add(rank) / shards).max(1);
            let cpu = Cpu::new(precision, threads, Box::new(peers))?;
            tracing::info!("rank {rank}: {} kernels, threads: {threads}", cpu.instructions());
            Ok(Backend::Cpu(cpu))
        })
    }

    /// Joins the ranks, and has `self_test` prove that they sum.
    pub fn connect(&self, replica: &Replica, self_test: impl FnOnce() -> Result<()>) -> Result<()> {
        let joined = self.join(replica).context("cannot connect the ranks; --collective copy works without NCCL");
        let Err(mut error) = joined.and_then(|()| self_test()) else { return Ok(()) };
        // A call that fails quotes NCCL by itself, but a hang or a wrong sum does not.
        let warning = self.uses_nccl().then(NcclId::last_error).flatten().map(|words| format!("{words:?}"));
        if let Some(warning) = warning.filter(|warning| !format!("{error:#}").contains(warning)) {
            error = error.context(format!("NCCL last said {warning}"));
        }
        // No other route would mend a broken GPU.
        match self.step_down.filter(|_| replica.health().is_ok()) {
            Some(step) => Err(error.context(step)),
            None => Err(error),
        }
    }

    fn uses_nccl(&self) -> bool {
        self.collective.is_some_and(Collective::is_nccl)
    }

    fn join(&self, replica: &Replica) -> Result<()> {
        if self.uses_nccl() {
            let id = NcclId::new()?;
            replica.each(move |rank| Ok(rank.backend.cuda().map(|cuda| cuda.join(id)).transpose()?))?;
        }
        Ok(())
    }
}

fn find_gpus(choice: DeviceChoice) -> Result<Vec<GpuInfo>> {
    if choice == DeviceChoice::Cpu {
        return Ok(Vec::new());
    }
    match cuda::gpus() {
        // A driver that is there but broken is an error even here.
        Err(absent @ (Error::MissingLibrary { .. } | Error::NoGpu)) if choice == DeviceChoice::Auto => {
            tracing::info!("using the CPU, as there is no GPU ({absent})");
            Ok(Vec::new())
        }
        found => found.context("cannot use CUDA"),
    }
}

/// Unlike GPUs are planned as so many of the weakest.
fn hardware(gpus: &[GpuInfo], mps_limits: &[Option<Bytes>]) -> Hardware {
    let sizes = gpus.iter().zip(mps_limits).map(|(gpu, limit)| (gpu, limit.unwrap_or(gpu.memory)));
    let Some((smallest, memory)) = sizes.min_by_key(|(_, memory)| *memory) else { return Hardware::Cpu };
    let compute = gpus.iter().map(|gpu| gpu.compute).min();
    Hardware::Gpus(GpuNode { gpu: Gpu { product: smallest.name.clone(), memory, compute }, count: gpus.len() as u32 })
}

/// An operator plans by a GPU's name, so say when this one has less than its name promises.
fn explain(refusal: Refusal, mps_limits: &[Option<Bytes>]) -> anyhow::Error {
    let Refusal::DoesNotFit(rejection) = &refusal else { return refusal.into() };
    let found = &rejection.node.gpu;
    let context = match Gpu::known(&found.product).filter(|usual| usual.memory > found.memory) {
        _ if mps_limits.contains(&Some(found.memory)) => {
            format!("the model does not fit in the {} that MPS allows this process", found.memory)
        }
        Some(usual) => format!("the GPU is smaller than planned: CUDA sees {}, not {}", found.memory, usual.memory),
        None => "the model does not fit in GPU memory".to_owned(),
    };
    anyhow::Error::new(refusal).context(context)
}

/// Better a message now than the kernel's out-of-memory killer later.
fn check_host_memory(plan: &Plan) -> Result<()> {
    let number = |path: &str, unit: u64| {
        let text = std::fs::read_to_string(path).ok()?;
        text.split_whitespace().find_map(|word| word.parse().ok()).map(|count| Bytes(count) * unit)
    };
    let limits =
        [("/proc/meminfo", 1024), ("/sys/fs/cgroup/memory.max", 1), ("/sys/fs/cgroup/memory/memory.limit_in_bytes", 1)];
    let Some(limit) = limits.into_iter().filter_map(|(path, unit)| number(path, unit)).min() else { return Ok(()) };
    // A cgroup rounds its limit down to whole pages.
    ensure!(
        plan.host_memory() <= limit + Bytes::mib(1),
        "the model needs {} of memory on the CPU, and this process may use {limit}; a lower --max-context needs less",
        plan.host_memory()
    );
    Ok(())
}
