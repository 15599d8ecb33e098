//! Records what pods measured on their GPUs, and corrects later plans by it.

use shardwright_crds::Measurement;
use shardwright_planner::{Bytes, Gpu, Shortfall};

/// An overhead is rounded up to this, or a pod that finds a little more would force yet another plan.
const OVERHEAD_STEP: u64 = 64 << 20;

/// Keeps the worst figures seen, so that plans cannot alternate for ever.
pub fn learn(measurements: &mut Vec<Measurement>, product: &str, shortfall: Shortfall) {
    // Integers in Kubernetes are signed, and these come from a pod.
    let within_range = |bytes: u64| bytes.min(1 << 60);
    let (gpu_bytes, extra_overhead_bytes) = match shortfall {
        Shortfall::GpuSize { gpu_bytes } => (within_range(gpu_bytes), 0),
        Shortfall::Overhead { gpu_bytes, extra_bytes } => {
            (within_range(gpu_bytes), within_range(extra_bytes).next_multiple_of(OVERHEAD_STEP))
        }
        Shortfall::OtherProcess { .. } => return,
    };
    match measurements.iter_mut().find(|known| known.gpu_product == product) {
        Some(known) => {
            known.gpu_bytes = known.gpu_bytes.min(gpu_bytes);
            known.extra_overhead_bytes = known.extra_overhead_bytes.max(extra_overhead_bytes);
        }
        None => measurements.push(Measurement { gpu_product: product.to_owned(), gpu_bytes, extra_overhead_bytes }),
    }
}

/// Shrinks `gpu` to the measured size, and then so that its budget (`fraction` of it) falls by the extra overhead.
pub fn apply_to(measurement: &Measurement, gpu: &mut Gpu, fraction: f64) {
    let overhead = Bytes((measurement.extra_overhead_bytes as f64 / fraction).ceil() as u64);
    gpu.memory = gpu.memory.min(Bytes(measurement.gpu_bytes)) - overhead;
}

/// A sentence to end a verdict with.
pub fn remark(measurement: Option<&Measurement>) -> String {
    let Some(Measurement { gpu_bytes, extra_overhead_bytes, .. }) = measurement else { return String::new() };
    let overhead = match Bytes(*extra_overhead_bytes) {
        Bytes(0) => String::new(),
        extra => format!(", and an overhead of {extra} above the reserve, which is taken off the budget"),
    };
    format!(" A pod measured {} on this GPU{overhead}.", Bytes(*gpu_bytes))
}
