//! Tells what this process holds on a GPU from what others hold.
//!
//! NVML's process list is exact, if our entry can be found in it. Otherwise there is only the fall in free memory, which
//! a neighbour moves too: a fall that this process could have caused is recorded as ours, and any other is set aside.

use anyhow::Result;
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

use super::baseline::{Baseline, USUAL_CONTEXT};
use super::nvml::{NvmlGpu, Processes};
use crate::command::Command;
use crate::replica::Replica;

const PROBES: usize = 3;
/// The driver's page. An allocation may take one more, for its page tables.
const PAGE: Bytes = Bytes::mib(2);

pub struct Meter {
    uuid: String,
    /// The whole GPU's, whatever MPS allows.
    memory: Bytes,
    nvml: NvmlGpu,
    baseline: Baseline,
    /// Those that were there while we had no context.
    others: Processes,
    is_under_mps: bool,
    /// Ours, as NVML has it.
    pid: Option<u32>,
}

/// A GPU at one moment.
#[derive(Clone, Copy)]
pub struct Reading {
    /// What this process could still take.
    pub free: Bytes,
    /// By all processes.
    pub used: Bytes,
    /// By this one, if the process list says.
    pub listed: Option<Bytes>,
}

/// What the context and the libraries hold.
pub struct Overhead {
    pub held: Bytes,
    /// How much more it could be, if a neighbour has shrunk meanwhile.
    pub doubt: Bytes,
}

impl Meter {
    pub fn new(gpu: &GpuInfo, nvml: NvmlGpu, mps_limit: Option<Bytes>) -> Result<Self> {
        let mut others = nvml.processes();
        let baseline = Baseline::read(gpu, &nvml)?;
        // If we are the first client of MPS, that context has started its server, which stays.
        others.extend(nvml.processes());
        let is_under_mps = mps_limit.or(baseline.mps_limit).is_some();
        Ok(Self { uuid: gpu.uuid.clone(), memory: gpu.memory, nvml, baseline, others, is_under_mps, pid: None })
    }

    pub fn baseline(&self) -> &Baseline {
        &self.baseline
    }

    pub fn read(&self, free: Bytes) -> Reading {
        let used = self.nvml.memory().map_or(self.memory - free, |memory| memory.used);
        Reading { free, used, listed: self.pid.and_then(|pid| self.nvml.processes().remove(&pid)) }
    }

    /// `allowance` is the part of the reserve that is for the libraries.
    pub fn overhead(&self, now: &Reading, allowance: Bytes) -> Overhead {
        if let Some(held) = now.listed {
            return Overhead { held, doubt: Bytes(0) };
        }
        let taken = self.memory - self.baseline.free;
        let context = self.baseline.context.unwrap_or(taken.min(USUAL_CONTEXT * 2));
        // Twice the reserve leaves room for libraries that are far costlier than any that is known.
        match self.fall("the libraries", self.baseline.free, now.free, (USUAL_CONTEXT + allowance) * 2) {
            Some(libraries) => {
                Overhead { held: context + libraries, doubt: (allowance - libraries).min(taken - context) }
            }
            None => Overhead { held: context + allowance, doubt: Bytes(0) },
        }
    }

    /// The fall in free memory, unless it is not between nothing and the `most` that `taker` could take.
    pub fn fall(&self, taker: &str, from: Bytes, to: Bytes, most: Bytes) -> Option<Bytes> {
        let fall = (to <= from && from - to <= most).then_some(from - to);
        if fall.is_none() {
            tracing::warn!(
                "the free memory of {} went from {from} to {to}, which is put down to another process; \
                 what {taker} took is estimated",
                self.uuid
            );
        }
        fall
    }

    /// The one entry that followed an allocation of `probe` up and down.
    fn recognise(&mut self, [before, during, after]: [&Processes; 3], probe: Bytes) {
        let follows = |pid: &u32, high: Bytes| {
            let is_a_probe_below = |low: &Bytes| (probe..=probe + PAGE).contains(&(high - *low));
            [before, after].iter().all(|list| list.get(pid).is_some_and(is_a_probe_below))
        };
        // An MPS server follows too, but it stands for all of its clients.
        let could_be_ours =
            |pid: &u32| *pid == std::process::id() || !(self.is_under_mps || self.others.contains_key(pid));
        let mut found = during.iter().filter(|(pid, high)| could_be_ours(pid) && follows(pid, **high));
        if let (Some((pid, _)), None) = (found.next(), found.next()) {
            self.pid = Some(*pid);
        }
    }
}

/// Finds this process in each GPU's list, by an allocation of a random size. Its id would not do: in a container the
/// list may have the host's ids, and ours may be another process's there. The ranks must hold no arenas.
pub fn find_own_entries(meters: &mut [Meter], replica: &Replica) -> Result<()> {
    let lists = |meters: &[Meter]| meters.iter().map(|meter| meter.nvml.processes()).collect::<Vec<_>>();
    for _ in 0..PROBES {
        let before = lists(meters);
        if meters.iter().zip(&before).all(|(meter, list)| meter.pid.is_some() || list.is_empty()) {
            break;
        }
        let probe = PAGE * fastrand::u64(4..32);
        // A GPU that is too full for this gets its verdict from the plan.
        replica.run(Command::AllocateProbe(probe))?;
        let during = lists(meters);
        replica.run(Command::FreeArena)?;
        let after = lists(meters);
        for (index, meter) in meters.iter_mut().enumerate() {
            meter.recognise([&before[index], &during[index], &after[index]], probe);
        }
    }
    for meter in meters.iter().filter(|meter| meter.pid.is_none()) {
        tracing::warn!("NVML does not list this process on {}, so its use is worked out from free memory", meter.uuid);
    }
    Ok(())
}
