//! Reads one GPU's memory usage from NVML. Any query may be denied, as in a sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

/// Memory by process id. The ids may be from another pid namespace.
pub type Processes = BTreeMap<u32, Bytes>;

#[derive(Clone)]
pub struct NvmlGpu {
    nvml: Option<Arc<Nvml>>,
    uuid: String,
}

/// The totals over all processes.
#[derive(Clone, Copy)]
pub struct Memory {
    pub used: Bytes,
    pub free: Bytes,
}

impl NvmlGpu {
    pub fn open(gpu: &GpuInfo) -> Self {
        let open = || -> Result<Nvml> {
            let nvml = Nvml::init()?;
            nvml.device_by_uuid(gpu.uuid.as_str())?.memory_info()?;
            Ok(nvml)
        };
        let nvml = open().inspect_err(|error| tracing::warn!("NVML cannot read the memory of {} ({error})", gpu.uuid));
        Self { nvml: nvml.ok().map(Arc::new), uuid: gpu.uuid.clone() }
    }

    pub fn memory(&self) -> Option<Memory> {
        let memory = self.device()?.memory_info().ok()?;
        Some(Memory { used: Bytes(memory.used), free: Bytes(memory.free) })
    }

    /// Empty if NVML denies the list. It includes MPS clients, which NVML lists separately.
    pub fn processes(&self) -> Processes {
        let Some(device) = self.device() else { return Processes::new() };
        let lists = [device.running_compute_processes(), device.mps_running_compute_processes()];
        let known = lists.into_iter().flatten().flatten().filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((process.pid, Bytes(bytes))),
            UsedGpuMemory::Unavailable => None,
        });
        known.collect()
    }

    fn device(&self) -> Option<Device<'_>> {
        self.nvml.as_ref()?.device_by_uuid(self.uuid.as_str()).ok()
    }
}
