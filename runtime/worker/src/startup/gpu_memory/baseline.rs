//! Measures a GPU with only a CUDA context on it, before any library has taken memory.
//!
//! A context can be created and destroyed repeatedly. That separates its size from other processes' allocations, even
//! without NVML's process list.

use anyhow::Result;
use shardwright_kernels::cuda::GpuInfo;
use shardwright_planner::Bytes;

use super::nvml::NvmlGpu;

/// The part of the planner's reserve that a context is expected to take.
pub const USUAL_CONTEXT: Bytes = Bytes::mib(512);
const READINGS: usize = 4;
/// Readings that differ by no more than this count as equal: the driver keeps a few pages for itself.
const NOISE: Bytes = Bytes::mib(8);
/// CUDA and NVML always differ a little on free memory. A gap above this share of the GPU means an MPS limit.
const LIMIT_GAP: f64 = 1.0 / 16.0;

#[derive(Clone, Copy)]
pub struct Baseline {
    /// Free memory as CUDA reports it while the context exists.
    pub free: Bytes,
    /// The context's size. `None` without NVML, or if other processes kept changing their usage.
    pub context: Option<Bytes>,
    /// The MPS daemon's limit for a client, inferred from CUDA reporting less free memory than NVML.
    pub mps_limit: Option<Bytes>,
}

impl Baseline {
    /// An unexpected reading may be another process's doing, so it is accepted only if the next one agrees.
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
