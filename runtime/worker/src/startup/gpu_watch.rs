//! Watches each GPU through NVML, for as long as the process lives: its memory, and its XID errors.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use shardwright_kernels::cuda::GpuInfo;

use super::xid::Xids;
use crate::fault::Fault;
use crate::replica::Replica;
use crate::watchdog::Watchdog;

const INTERVAL: Duration = Duration::from_secs(1);
/// These blame a program and leave the GPU sound, as NVIDIA's device plugin also holds. If that
/// program is this one, its CUDA calls fail by themselves.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// What NVML reports in place of a number.
const UNKNOWN_XID: u64 = 999;

/// One GPU's memory, by all its processes.
pub struct GpuMemorySample<'a> {
    pub uuid: &'a str,
    pub rank: usize,
    pub used_bytes: u64,
    pub total_bytes: u64,
}

pub fn start(
    gpus: &[GpuInfo],
    replica: &Replica,
    report: impl Fn(GpuMemorySample) + Clone + Send + 'static,
) -> Result<()> {
    for (rank, gpu) in gpus.iter().enumerate() {
        let (gpu, name) = (gpu.clone(), replica.name(rank).to_owned());
        let watch = Watch { rank, gpu, name, watchdog: replica.watchdog.clone(), report: Box::new(report.clone()) };
        std::thread::Builder::new().name(format!("gpu-watch-{rank}")).spawn(move || {
            if let Err(error) = watch.run() {
                tracing::warn!(
                    "NVML cannot watch {} ({error}), so its memory and XID errors go unreported",
                    watch.name
                );
            }
        })?;
    }
    Ok(())
}

struct Watch {
    rank: usize,
    gpu: GpuInfo,
    name: String,
    watchdog: Arc<Watchdog>,
    report: Box<dyn Fn(GpuMemorySample) + Send>,
}

impl Watch {
    fn run(&self) -> Result<()> {
        let nvml = Nvml::init()?;
        let device = nvml.device_by_uuid(self.gpu.uuid.as_str())?;
        let events = Xids::register(&device, self.gpu.is_mig_instance());
        let events = events.inspect_err(|error| tracing::warn!("{} reports no XID errors ({error})", self.name)).ok();
        let fault = loop {
            match self.report_memory(&device).and_then(|()| next_xid(events.as_ref())) {
                Ok(Some(xid)) if APPLICATION_XIDS.contains(&xid) => {
                    tracing::warn!("{} reported XID {xid}, which leaves the GPU sound", self.name);
                }
                Ok(Some(UNKNOWN_XID)) => break "reported a fatal XID of an unknown kind".to_owned(),
                Ok(Some(xid)) => break format!("reported the fatal XID {xid}"),
                Ok(None) | Err(NvmlError::Timeout) => {}
                Err(NvmlError::GpuLost) => break "has fallen off the bus".to_owned(),
                Err(error) => return Err(error.into()),
            }
        };
        self.watchdog.report(Fault::own(format!("{} {fault}", self.name)));
        Ok(())
    }

    /// GPUs that share the host's memory have none to report.
    fn report_memory(&self, device: &Device) -> Result<(), NvmlError> {
        let memory = match device.memory_info() {
            Err(NvmlError::NotSupported | NvmlError::NoPermission) => return Ok(()),
            memory => memory?,
        };
        let (used_bytes, total_bytes) = (memory.used, memory.total);
        (self.report)(GpuMemorySample { uuid: &self.gpu.uuid, rank: self.rank, used_bytes, total_bytes });
        Ok(())
    }
}

fn next_xid(events: Option<&Xids>) -> Result<Option<u64>, NvmlError> {
    match events {
        Some(events) => events.next(INTERVAL),
        None => {
            std::thread::sleep(INTERVAL);
            Ok(None)
        }
    }
}
