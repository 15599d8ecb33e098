//! What a GPU has executed.

use std::collections::BTreeMap;
use std::sync::Arc;

/// How a launch used memory and the tensor cores, and how long its slowest block ran.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub read_bytes: u64,
    pub write_bytes: u64,
    pub uncoalesced_accesses: u64,
    pub bank_conflicts: u64,
    pub mma_instructions: u64,
    /// The warp instructions of the block that executed the most.
    pub critical_path: u64,
}

impl Traffic {
    /// That of a library's routine, which is taken to touch each byte once, and to execute no instruction.
    pub fn ideal(read_bytes: usize, write_bytes: usize) -> Self {
        Self { read_bytes: read_bytes as u64, write_bytes: write_bytes as u64, ..Self::default() }
    }
}

#[derive(Clone, Default)]
pub struct KernelCounters {
    pub launches: u64,
    pub traffic: Traffic,
}

#[derive(Clone, Default)]
pub struct Counters {
    pub launches: u64,
    pub direct_launches: u64,
    pub graph_launches: u64,
    /// Host waits that left the GPU with nothing to do.
    pub stream_drains: u64,
    pub kernels: BTreeMap<Arc<str>, KernelCounters>,
}

impl Counters {
    /// Those of one kernel or library routine.
    pub fn of(&self, name: &str) -> KernelCounters {
        self.kernels.get(name).cloned().unwrap_or_default()
    }

    pub fn count_launch(&mut self, name: &Arc<str>, from_graph: bool) {
        self.launches += 1;
        self.direct_launches += u64::from(!from_graph);
        self.kernels.entry(name.clone()).or_default().launches += 1;
    }

    pub fn count_traffic(&mut self, name: &Arc<str>, traffic: Traffic) {
        let total = &mut self.kernels.entry(name.clone()).or_default().traffic;
        total.read_bytes += traffic.read_bytes;
        total.write_bytes += traffic.write_bytes;
        total.uncoalesced_accesses += traffic.uncoalesced_accesses;
        total.bank_conflicts += traffic.bank_conflicts;
        total.mma_instructions += traffic.mma_instructions;
        total.critical_path += traffic.critical_path;
    }
}
