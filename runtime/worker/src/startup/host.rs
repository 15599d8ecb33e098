//! What this machine offers, and starting the ranks on it.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use shardwright_kernels::Error;
use shardwright_kernels::cuda::{self, Cuda, GpuInfo, Library, NcclId, SmallProducts};
use shardwright_planner::{Bytes, Gpu, GpuNode, Hardware, ModelConfig, Plan, Refusal, Request, plan_over_nodes};

use super::collective::{Collective, Fallback};
use super::config::{CollectiveChoice, DeviceChoice, HostConfig, MatmulChoice};
use super::gpu_memory;
use crate::backend::DeviceConfig;
use crate::command::Setup;
use crate::replica::Replica;
use crate::watchdog::Watchdog;

pub struct Host {
    /// One for each rank; none on the CPU.
    gpus: Vec<GpuInfo>,
    /// What the environment limits an MPS client to, on each.
    mps_limits: Vec<Option<Bytes>>,
    threads: usize,
    /// None for a single rank.
    collective: Option<Collective>,
    fallback: Option<Fallback>,
    small_products: SmallProducts,
    uses_graphs: bool,
    overlaps_launches: bool,
    shards: usize,
    /// How it would pass activations to other nodes.
    link: Collective,
    demands_nccl: bool,
}

impl Host {
    /// The plan is for the fewest of `nodes` that hold the model, if all are like this one.
    pub fn find_and_plan(
        config: &HostConfig,
        model: &ModelConfig,
        request: &Request,
        nodes: RangeInclusive<u32>,
        node_rank: u32,
    ) -> Result<(Self, Plan)> {
        let mut gpus = find_gpus(config.device)?;
        gpus.truncate(request.shards.map_or(usize::MAX, |shards| shards.max(1) as usize));
        let mps_limits = gpu_memory::mps_limits(&gpus);
        let plan = plan_over_nodes(model, request, &hardware(&gpus, &mps_limits), nodes)
            .map_err(|refusal| explain(refusal, &mps_limits))?;
        ensure!(
            node_rank < plan.nodes(),
            "--node-rank must be below the plan's number of nodes, which is {}",
            plan.nodes()
        );
        let shards = plan.shards() as usize;
        gpus.truncate(shards);

        if gpus.is_empty() {
            ensure!(config.collective != CollectiveChoice::Nccl, "--collective nccl needs --device cuda");
            ensure!(config.matmul == MatmulChoice::Auto, "--matmul needs --device cuda");
            request.memory_fraction.inspect(|_| tracing::warn!("--memory-fraction has no effect on the CPU"));
            if config.enforce_eager || config.disable_launch_overlap {
                tracing::warn!("--enforce-eager and --disable-launch-overlap have no effect on the CPU");
            }
            check_host_memory(&plan.of_stage(node_rank as usize))?;
        } else {
            config.threads.inspect(|_| tracing::warn!("--threads has no effect on GPUs"));
            [Library::Nvrtc, Library::Cublas].into_iter().try_for_each(Library::probe)?;
            // If other processes leave too little, this says so before the download.
            gpu_memory::check_room(&gpus, &mps_limits, &plan, node_rank)?;
        }
        let is_alone = plan.ranks().len() == 1;
        let link = if gpus.is_empty() || is_alone { Collective::Copy } else { Collective::choose(config.collective)? };
        let collective = (shards > 1).then_some(link);
        let host = Self {
            collective,
            fallback: collective.filter(|each| each.is_nccl()).and_then(|_| Fallback::next(config.collective)),
            mps_limits,
            small_products: match config.matmul {
                MatmulChoice::Auto => SmallProducts::Fastest,
                MatmulChoice::Own => SmallProducts::Own,
                MatmulChoice::Cublas => SmallProducts::Cublas,
            },
            uses_graphs: !config.enforce_eager,
            overlaps_launches: !config.disable_launch_overlap,
            gpus,
            threads: config.threads.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get),
            shards,
            link,
            demands_nccl: config.collective == CollectiveChoice::Nccl,
        };
        Ok((host, plan))
    }

    pub(super) fn gpus(&self) -> &[GpuInfo] {
        &self.gpus
    }

    pub(super) fn mps_limits(&self) -> &[Option<Bytes>] {
        &self.mps_limits
    }

    pub(super) fn links_by_nccl(&self) -> bool {
        self.link.is_nccl()
    }

    pub(super) fn demands_nccl(&self) -> bool {
        self.demands_nccl
    }

    pub(super) fn small_products(&self) -> SmallProducts {
        self.small_products
    }

    pub(super) fn uses_graphs(&self) -> bool {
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
    pub(super) fn compile_kernels(&self, plan: &Plan) -> Result<()> {
        let (precision, mixers) = (plan.ranks()[0].precision(), plan.ranks()[0].mixers_with_draft());
        Ok(self.gpus.iter().try_for_each(|gpu| Cuda::prepare(gpu, precision, mixers))?)
    }

    pub(super) fn start_ranks(&self, plan: &Plan, watchdog: Arc<Watchdog>) -> Result<Replica> {
        let Self { threads, shards, uses_graphs, overlaps_launches, .. } = *self;
        let device = |rank: usize| match self.gpus.get(rank) {
            Some(gpu) => DeviceConfig::Cuda { uuid: gpu.uuid.clone(), uses_graphs, overlaps_launches },
            None => DeviceConfig::Cpu { threads: (threads.saturating_add(rank) / shards).max(1) },
        };
        Replica::start(plan, (0..shards).map(device).collect(), watchdog)
    }

    /// Joins the ranks, and has `self_test` prove that they sum.
    pub(super) fn connect(&self, replica: &Replica, self_test: impl FnOnce() -> Result<()>) -> Result<()> {
        let joined = self.join(replica).context("cannot connect the ranks; --collective copy works without NCCL");
        let Err(mut error) = joined.and_then(|()| self_test()) else { return Ok(()) };
        // A call that fails quotes NCCL by itself, but a hang or a wrong sum does not.
        let warning = self.uses_nccl().then(NcclId::last_error).flatten().map(|words| format!("{words:?}"));
        if let Some(warning) = warning.filter(|warning| !format!("{error:#}").contains(warning)) {
            error = error.context(format!("NCCL last said {warning}"));
        }
        // No other route would mend a broken GPU.
        match self.fallback.filter(|_| replica.health().is_ok()) {
            Some(step) => Err(error.context(step)),
            None => Err(error),
        }
    }

    fn uses_nccl(&self) -> bool {
        self.collective.is_some_and(Collective::is_nccl)
    }

    fn join(&self, replica: &Replica) -> Result<()> {
        if self.uses_nccl() {
            replica.run(Setup::JoinNccl(NcclId::new()?))?;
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

/// GPUs of different kinds are all planned as the weakest of them.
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
