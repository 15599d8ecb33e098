//! One GPU's memory usage, and the diagnosis when the plan does not fit it.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::{Bytes, Plan, RankMemory, Shortfall};

use super::baseline::USUAL_CONTEXT;
use super::profiler::MemorySnapshot;

/// Left free within the budget, for the driver's rounding and for code that it loads later.
pub const HEADROOM: Bytes = Bytes::mib(128);

#[derive(Clone, Serialize, Deserialize)]
pub struct GpuUse {
    uuid: String,
    name: String,
    /// The GPU's memory, or what MPS allows this process.
    #[serde(rename = "totalBytes")]
    total: Bytes,
    /// The memory fraction of the total.
    #[serde(rename = "budgetBytes")]
    pub(super) budget: Bytes,
    #[serde(rename = "otherProcessBytes")]
    others: Bytes,
    /// What this process holds: the arena, the context, the libraries and the graphs.
    #[serde(rename = "heldBytes")]
    pub(super) held: Bytes,
    /// True if `held` was inferred from free memory, because NVML's process list lacks this process.
    #[serde(rename = "heldIsEstimate")]
    is_estimate: bool,
    #[serde(rename = "graphBytes")]
    pub(super) graphs: Bytes,
    #[serde(skip)]
    pub(super) free: Bytes,
    /// By how much `held` may be an underestimate.
    #[serde(skip)]
    pub(super) uncertainty: Bytes,
    /// The measured size of a CUDA context without libraries.
    #[serde(skip)]
    pub(super) context: Option<Bytes>,
    #[serde(skip)]
    is_mps_share: bool,
}

impl GpuUse {
    /// The usage before this process has a CUDA context on the GPU.
    pub(super) fn before_context(gpu: &GpuInfo, mps_limit: Option<Bytes>, others: Bytes, plan: &Plan) -> Self {
        let total = mps_limit.unwrap_or(gpu.memory);
        Self {
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            total,
            budget: total.share(plan.memory_fraction()),
            others,
            held: Bytes(0),
            is_estimate: true,
            graphs: Bytes(0),
            free: gpu.memory - others,
            uncertainty: Bytes(0),
            context: None,
            is_mps_share: mps_limit.is_some(),
        }
    }

    pub(super) fn record(&mut self, held: Bytes, now: &MemorySnapshot) {
        (self.held, self.is_estimate) = (held, now.own_bytes.is_none());
        (self.free, self.others) = (now.free, now.used - held);
    }

    /// Whether another process uses the GPU. Any CUDA context is larger than `HEADROOM`.
    pub(super) fn is_shared(&self) -> bool {
        self.others > HEADROOM
    }

    fn room(&self) -> Bytes {
        self.budget.min(self.held + self.free)
    }

    /// Its budget and reserve, as [`Plan::refit`] takes them.
    pub(super) fn measured(&self) -> (Bytes, Bytes) {
        (self.room(), self.held + self.uncertainty + self.graphs + HEADROOM)
    }

    fn cause(&self, need: RankMemory, planned_reserve: Bytes) -> (String, Option<Shortfall>) {
        let (total, others, gpu_bytes) = (self.total, self.others, self.total.0);
        let overhead = |extra: Bytes| {
            let message = format!(
                "the CUDA context and libraries have an overhead of {}, above the {planned_reserve} reserved",
                planned_reserve + extra
            );
            (message, Some(Shortfall::Overhead { gpu_bytes, extra_bytes: extra.0 }))
        };
        // The operator adds a reported overhead to later plans, so report only what is certainly ours. For an estimate,
        // that is the context's excess.
        let extra = if self.is_estimate {
            self.context.unwrap_or_default() - USUAL_CONTEXT
        } else {
            need.reserve - planned_reserve
        };
        let as_planned = need.total() - need.reserve + planned_reserve;
        let is_crowded = self.room() < self.budget;
        if is_crowded && need.total() <= self.budget {
            let message = format!("another process holds {others}, which leaves less free than planned");
            (message, Some(Shortfall::OtherProcess { held_bytes: others.0 }))
        } else if extra > Bytes(0) && as_planned + extra > self.budget {
            overhead(extra)
        } else if as_planned > self.budget {
            let message = match self.is_mps_share {
                true => format!("MPS allows this process only {total}"),
                false => format!("the GPU is smaller than planned, with {total}"),
            };
            (message, Some(Shortfall::GpuSize { gpu_bytes }))
        } else {
            let message = format!(
                "{} went where {planned_reserve} was reserved, and NVML cannot say whether to this process or another",
                need.reserve
            );
            (message, None)
        }
    }
}

/// Refits `plan` to the measured usage of this node's GPUs, as if other nodes had no limit. The ranks must have freed
/// their arenas.
pub fn fit(gpus: &[GpuUse], plan: &Plan, node_rank: u32) -> Result<Plan> {
    let is_own = |rank: usize| rank / gpus.len() == node_rank as usize;
    let measured = |rank| if is_own(rank) { gpus[rank % gpus.len()].measured() } else { (Bytes(u64::MAX), Bytes(0)) };
    plan.refit(measured).map_err(|(rank, need)| {
        let rank = rank % gpus.len();
        let gpu = &gpus[rank];
        let (cause, shortfall) = gpu.cause(need, plan.tightest_rank().reserve);
        let message = format!(
            "too little GPU memory for rank {rank} ({}), which needs {} and can have {}: {cause}",
            gpu.uuid,
            need.total(),
            gpu.room()
        );
        match shortfall {
            Some(shortfall) => anyhow::Error::new(shortfall).context(message),
            None => anyhow!(message),
        }
    })
}
