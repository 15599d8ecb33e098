//! The GPUs of one kind on one node, whether the device plugin or DRA advertises them.

use shardwright_crds::{GpuRequest, Plan};
use shardwright_planner::{Bytes, Gpu};

use super::{GPU_RESOURCE, Node};

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceSet {
    pub kind: GpuKind,
    /// `installed` counts physical GPUs. `allocatable` is what pods may request, so it counts each replica of a shared
    /// GPU.
    pub installed: u32,
    pub allocatable: u32,
    /// Allocations of these GPUs are grouped under this key: a node's name, or a DRA pool's. Each lists `units`: the
    /// name of an extended resource, or of DRA devices.
    pub(super) allocation_key: String,
    pub(super) units: Vec<String>,
}

/// Two device sets of equal kind are interchangeable for a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuKind {
    /// `None` if no label or attribute names the product.
    pub product: Option<String>,
    /// What CUDA sees of one, if the node says.
    pub memory: Option<Bytes>,
    pub compute: Option<u32>,
    pub sharing: Sharing,
    pub request: GpuRequest,
    /// The labels of GPU feature discovery that tell this kind from others, each with its value or absent.
    pub labels: Vec<(String, Option<String>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    Exclusive,
    /// A MIG slice, with memory of its own.
    Mig,
    /// MPS with this many clients, each limited to an equal share of the memory.
    Mps(u32),
    /// Memory is not isolated between the pods that share the GPU.
    TimeSlicing,
}

impl DeviceSet {
    /// How many GPUs one pod can use together. Two replicas of a shared GPU may be the same GPU, and CUDA gives a
    /// process only one MIG slice.
    pub fn usable(&self) -> u32 {
        if self.kind.sharing == Sharing::Exclusive { self.allocatable } else { self.allocatable.min(1) }
    }

    /// Whether these are GPUs that the pods of `plan` ask for.
    pub fn serves(&self, plan: &Plan, node: &Node) -> bool {
        plan.gpu_request.as_ref() == Some(&self.kind.request)
            && (plan.node_selector_terms.is_empty() || node.matches_any(&plan.node_selector_terms))
    }
}

pub fn whole_gpus() -> GpuRequest {
    GpuRequest { name: GPU_RESOURCE.to_owned(), device_selector: None }
}

pub fn is_mig_slice(product: &str) -> bool {
    product.contains("-MIG-")
}

/// What CUDA sees of a GPU that is said to have `mib`.
pub(super) fn visible(mib: u64) -> Option<Bytes> {
    (mib > 0).then(|| Gpu::labelled("", mib).memory)
}

/// The compute capability as one number: 8.6 is 86.
pub(super) fn compute(major: u32, minor: u32) -> u32 {
    major.saturating_mul(10).saturating_add(minor)
}
