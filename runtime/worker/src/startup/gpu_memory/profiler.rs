//! Separates this process's memory on a GPU from that of other processes.
//!
//! NVML's process list is exact, if we can find our entry in it. Otherwise we use the drop in free memory, which other
//! processes affect too. A drop of a plausible size counts as ours, and any other is replaced by an estimate.

use anyhow::Result;
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

use super::baseline::{Baseline, USUAL_CONTEXT};
use super::nvml::{NvmlGpu, Processes};
use crate::command::Setup;
use crate::replica::Replica;

const PROBES: usize = 3;
/// The driver's page size. An allocation may take one extra page, for its page tables.
const PAGE: Bytes = Bytes::mib(2);

pub struct MemoryProfiler {
    uuid: String,
    /// The GPU's total memory, regardless of any MPS limit.
    memory: Bytes,
    nvml: NvmlGpu,
    baseline: Baseline,
    /// The processes that were listed before we had a context, and so are not us.
    others: Processes,
    is_under_mps: bool,
    /// Our process id as NVML reports it, once found.
    pid: Option<u32>,
}

/// A GPU's memory at one moment.
#[derive(Clone, Copy)]
pub struct MemorySnapshot {
    /// What this process could still allocate.
    pub free: Bytes,
    /// The memory in use by all processes.
    pub used: Bytes,
    /// The memory in use by this process, if it is in NVML's process list.
    pub own_bytes: Option<Bytes>,
}

/// What the context and the libraries hold.
pub struct Overhead {
    pub held: Bytes,
    /// By how much `held` may be too low, if another process freed memory during the measurement.
    pub uncertainty: Bytes,
}

impl MemoryProfiler {
    pub fn new(gpu: &GpuInfo, nvml: NvmlGpu, mps_limit: Option<Bytes>) -> Result<Self> {
        let mut others = nvml.processes();
        let baseline = Baseline::read(gpu, &nvml)?;
        // If we are the first MPS client, the baseline's context has started the MPS server, which keeps running.
        others.extend(nvml.processes());
        let is_under_mps = mps_limit.or(baseline.mps_limit).is_some();
        Ok(Self { uuid: gpu.uuid.clone(), memory: gpu.memory, nvml, baseline, others, is_under_mps, pid: None })
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    pub fn read(&self, free: Bytes) -> MemorySnapshot {
        let used = self.nvml.memory().map_or(self.memory - free, |memory| memory.used);
        MemorySnapshot { free, used, own_bytes: self.pid.and_then(|pid| self.nvml.processes().remove(&pid)) }
    }

    /// Measures or estimates the overhead. `allowance` is the part of the reserve that is meant for the libraries.
    pub fn overhead(&self, now: &MemorySnapshot, allowance: Bytes) -> Overhead {
        if let Some(held) = now.own_bytes {
            return Overhead { held, uncertainty: Bytes(0) };
        }
        let taken = self.memory - self.baseline.free;
        let context = self.baseline.context.unwrap_or(taken.min(USUAL_CONTEXT * 2));
        // Twice the reserve is far more than any known libraries take, so a larger drop is not ours.
        match self.memory_drop("the libraries", self.baseline.free, now.free, (USUAL_CONTEXT + allowance) * 2) {
            Some(libraries) => {
                Overhead { held: context + libraries, uncertainty: (allowance - libraries).min(taken - context) }
            }
            None => Overhead { held: context + allowance, uncertainty: Bytes(0) },
        }
    }

    /// The drop in free memory, if it is between zero and the `most` that `consumer` could take. Otherwise another
    /// process has interfered, and this warns and returns `None`.
    pub fn memory_drop(&self, consumer: &str, from: Bytes, to: Bytes, most: Bytes) -> Option<Bytes> {
        let memory_drop = (to <= from && from - to <= most).then_some(from - to);
        if memory_drop.is_none() {
            tracing::warn!(
                "the free memory of {} went from {from} to {to}, which is put down to another process; \
                 what {consumer} took is estimated",
                self.uuid
            );
        }
        memory_drop
    }

    /// Sets `pid` if exactly one process grew by `probe` when we allocated it, and shrank when we freed it.
    fn identify_own_pid(&mut self, [before, during, after]: [&Processes; 3], probe: Bytes) {
        let follows = |pid: &u32, high: Bytes| {
            let is_a_probe_below = |low: &Bytes| (probe..=probe + PAGE).contains(&(high - *low));
            [before, after].iter().all(|list| list.get(pid).is_some_and(is_a_probe_below))
        };
        // An MPS server's entry changes in the same way, but it includes the memory of all its clients.
        let could_be_ours =
            |pid: &u32| *pid == std::process::id() || !(self.is_under_mps || self.others.contains_key(pid));
        let mut found = during.iter().filter(|(pid, high)| could_be_ours(pid) && follows(pid, **high));
        if let (Some((pid, _)), None) = (found.next(), found.next()) {
            self.pid = Some(*pid);
        }
    }
}

/// Finds this process in each GPU's NVML process list, by allocating a random size and seeing which entry grows. Our
/// pid is not enough: in a container, the list may have the host's pids. The ranks must have freed their arenas.
pub fn find_own_pids(profilers: &mut [MemoryProfiler], replica: &Replica) -> Result<()> {
    let lists =
        |profilers: &[MemoryProfiler]| profilers.iter().map(|profiler| profiler.nvml.processes()).collect::<Vec<_>>();
    for _ in 0..PROBES {
        let before = lists(profilers);
        if profilers.iter().zip(&before).all(|(profiler, list)| profiler.pid.is_some() || list.is_empty()) {
            break;
        }
        let probe = PAGE * fastrand::u64(4..32);
        replica.run(Setup::AllocateProbe(probe))?;
        let during = lists(profilers);
        replica.run(Setup::FreeArena)?;
        let after = lists(profilers);
        for (index, profiler) in profilers.iter_mut().enumerate() {
            profiler.identify_own_pid([&before[index], &during[index], &after[index]], probe);
        }
    }
    for profiler in profilers.iter().filter(|profiler| profiler.pid.is_none()) {
        tracing::warn!(
            "NVML does not list this process on {}, so its use is worked out from free memory",
            profiler.uuid
        );
    }
    Ok(())
}
