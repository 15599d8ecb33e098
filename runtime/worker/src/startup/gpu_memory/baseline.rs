//! A GPU with a bare context on it, before any library has taken memory.
//!
//! A context can be made and ended again, so its cost can be told from another process's change without a process list.

use anyhow::Result;
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

use super::nvml::NvmlGpu;

/// The part of the planner's reserve that a context is expected to take.
pub const USUAL_CONTEXT: Bytes = Bytes::mib(512);
const READINGS: usize = 4;
/// Readings this close are the same: the driver keeps a few pages for itself.
const NOISE: Bytes = Bytes::mib(8);
/// CUDA and NVML never quite agree on what is free. A gap above this part of the GPU is a limit.
const LIMIT_GAP: f64 = 1.0 / 16.0;

#[derive(Clone, Copy)]
pub struct Baseline {
    /// By CUDA, with the context made.
    pub free: Bytes,
    /// None without NVML, or if other processes never stood still.
    pub context: Option<Bytes>,
    /// What the MPS daemon allows a client. It shows only in that CUDA finds less free than NVML does.
    pub mps_limit: Option<Bytes>,
}

impl Baseline {
    /// An unusual reading counts only if the next repeats it.
    pub fn read(gpu: &GpuInfo, nvml: &NvmlGpu) -> Result<Self> {
        let mut last = Self::read_once(gpu, nvml)?;
        for _ in 1..READINGS {
            if last.is_usual() || nvml.memory().is_none() {
                break;
            }
            let earlier = std::mem::replace(&mut last, Self::read_once(gpu, nvml)?);
            if last.repeats(&earlier) {
                return Ok(last);
            }
        }
        Ok(if last.is_usual() { last } else { Self { free: last.free, context: None, mps_limit: None } })
    }

    fn read_once(gpu: &GpuInfo, nvml: &NvmlGpu) -> Result<Self> {
        let before = nvml.memory();
        let (free, during) = gpu.with_bare_context(|free| (free, nvml.memory()))?;
        Ok(match (before, during, nvml.memory()) {
            (Some(before), Some(during), Some(after)) if close(before.used, after.used) && during.used > after.used => {
                let context = during.used - after.used;
                let is_limited = during.free - free > gpu.memory.share(LIMIT_GAP);
                Self { free, context: Some(context), mps_limit: is_limited.then_some(free + context) }
            }
            _ => Self { free, context: None, mps_limit: None },
        })
    }

    fn is_usual(&self) -> bool {
        self.context.is_some_and(|context| context <= USUAL_CONTEXT) && self.mps_limit.is_none()
    }

    fn repeats(&self, earlier: &Self) -> bool {
        self.context.zip(earlier.context).is_some_and(|(now, earlier)| close(now, earlier))
            && close(self.mps_limit.unwrap_or_default(), earlier.mps_limit.unwrap_or_default())
    }
}

fn close(one: Bytes, other: Bytes) -> bool {
    one.0.abs_diff(other.0) <= NOISE.0
}
