//! One GPU, and the accounting of its memory.

use parking_lot::{Mutex, MutexGuard};

use super::catalogue::Model;
use super::counters::Counters;
use super::faults::Faults;
use crate::MIB;
use crate::handles::Handle;
use crate::status::{Result, require};

pub struct Gpu {
    /// The place in `GPUSIM_DEVICES`, whatever `CUDA_VISIBLE_DEVICES` says.
    pub index: usize,
    pub model: &'static Model,
    pub faults: Faults,
    /// Stands for the GPU in NVML, and for its primary context in CUDA.
    pub handle: Handle,
    /// Stands in NVML for the whole GPU, if this is a MIG instance.
    pub parent: Option<Handle>,
    usage: Mutex<Usage>,
    counters: Mutex<Counters>,
}

/// This process's use of device memory.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub peak_bytes: u64,
    pub allocations: u64,
    /// What the neighbour holds, once it has changed.
    moved_neighbour: Option<u64>,
}

/// Device memory that counts as used until this is dropped.
pub struct Charge {
    gpu: &'static Gpu,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.gpu.usage.lock().bytes -= self.bytes;
    }
}

impl Gpu {
    pub(super) fn new(index: usize, model: &'static Model, faults: Faults) -> Self {
        let (usage, counters) = Default::default();
        let parent = model.is_mig_instance().then(Handle::unique);
        Self { index, model, faults, handle: Handle::unique(), parent, usage, counters }
    }

    pub fn uuid(&self) -> [u8; 16] {
        let mut uuid = *b"?shardwright-gpu";
        uuid[0] = 0xa0 + self.index as u8;
        uuid
    }

    pub fn uuid_text(&self) -> String {
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid()));
        let kind = if self.parent.is_some() { "MIG" } else { "GPU" };
        format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }

    pub fn label_bytes(&self) -> u64 {
        (self.model.label_mib - self.faults.smaller_mib) * MIB
    }

    pub fn total_bytes(&self) -> u64 {
        (self.model.cuda_mib - self.faults.smaller_mib) * MIB
    }

    /// What this process could still take. An MPS limit shows here, and in neither total.
    pub fn free_bytes(&self) -> u64 {
        self.free_beside(&self.usage())
    }

    pub fn other_process_bytes(&self, usage: &Usage) -> u64 {
        self.faults.occupied_mib * MIB + usage.moved_neighbour.unwrap_or(self.faults.neighbour.before_mib * MIB)
    }

    pub fn context_bytes(&self) -> u64 {
        let usual_mib = if self.model.sm >= 90 { 480 } else { 300 };
        (usual_mib + self.faults.overhead_mib) * MIB
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    pub fn charge(&'static self, purpose: &str, bytes: u64) -> Result<Charge> {
        let mut usage = self.usage.lock();
        let neighbour = self.faults.neighbour;
        if usage.moved_neighbour.is_none() && usage.bytes.saturating_add(bytes) > neighbour.moves_above_mib * MIB {
            let room = self.total_bytes() - self.faults.occupied_mib * MIB - usage.bytes;
            usage.moved_neighbour = Some(room.min(neighbour.after_mib * MIB));
        }
        let free = self.free_beside(&usage);
        require!(bytes <= free, OutOfMemory, "{purpose} needs {bytes} bytes, and GPU {} has {free} free", self.index);
        usage.bytes += bytes;
        usage.peak_bytes = usage.peak_bytes.max(usage.bytes);
        usage.allocations += 1;
        Ok(Charge { gpu: self, bytes })
    }

    pub fn start_graph(&'static self) -> Result {
        self.counters().graph_launches += 1;
        if self.faults.leak_mib > 0 && self.counters().graph_launches == 1 {
            std::mem::forget(self.charge("the first launch of a graph", self.faults.leak_mib * MIB)?);
        }
        Ok(())
    }

    pub fn counters(&self) -> MutexGuard<'_, Counters> {
        self.counters.lock()
    }

    pub fn is_hung(&self) -> bool {
        self.faults.hang_from.is_some_and(|launch| self.counters().launches >= launch)
    }

    fn free_beside(&self, usage: &Usage) -> u64 {
        let left = self.total_bytes() - self.other_process_bytes(usage);
        self.faults.mps_mib.map_or(left, |mib| left.min(mib * MIB)) - usage.bytes
    }
}
