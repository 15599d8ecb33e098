//! Groups the GPUs that a model may use into pools, one for each kind of GPU.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_crds::{Gpu as WantedGpu, GpuRequest};
use shardwright_planner::{Gpu, GpuNode};

use super::PlanInput;
use crate::fleet::{DeviceSet, Fleet, GPU_RESOURCE, GpuKind, Node, PRODUCT, Sharing, is_mig_slice, whole_gpus};
use crate::quantity;
use crate::reason::{Cause, Reason};

/// The most GPUs that nodes commonly have.
const LARGEST_NODE: u32 = 8;

pub struct Pool<'a> {
    /// The node that has the most GPUs. The GPU request keeps pods off those with too few.
    pub node: GpuNode,
    pub sharing: Sharing,
    pub request: GpuRequest,
    /// Empty if the pool is only described by the spec.
    pub members: Vec<(&'a Node, &'a DeviceSet)>,
}

/// Returns the pools, in an order that does not depend on node names, and why other GPU nodes were left out. Each
/// reason completes "nodes that …".
pub fn pools<'a>(input: &PlanInput, fleet: &'a Fleet) -> Result<(Vec<Pool<'a>>, BTreeSet<String>), Cause> {
    let (placement, wanted) = (input.placement(), input.spec.gpu.as_ref());
    let mut by_kind = BTreeMap::<&GpuKind, Vec<_>>::new();
    let mut left_out = BTreeSet::new();
    for (node, devices) in fleet.device_sets() {
        match placement.exclusion(node).or_else(|| exclusion(devices, wanted)) {
            Some(exclusion) => _ = left_out.insert(exclusion),
            None => by_kind.entry(&devices.kind).or_default().push((node, devices)),
        }
    }
    let mut pools = Vec::new();
    for (kind, members) in by_kind {
        match Pool::of(kind, members, wanted) {
            Ok(pool) => pools.push(pool),
            Err(exclusion) => _ = left_out.insert(exclusion),
        }
    }
    if let Some(wanted) = wanted.filter(|_| pools.is_empty()) {
        pools.push(Pool::from_spec(wanted)?);
    }
    Ok((pools, left_out))
}

fn exclusion(devices: &DeviceSet, wanted: Option<&WantedGpu>) -> Option<String> {
    if wanted.and_then(|wanted| wanted.per_node).is_some_and(|count| count != devices.installed) {
        return Some("do not match gpu.perNode".to_owned());
    }
    (devices.allocatable == 0).then(|| format!("have no allocatable {GPU_RESOURCE}"))
}

impl<'a> Pool<'a> {
    fn of(kind: &GpuKind, members: Vec<(&'a Node, &'a DeviceSet)>, wanted: Option<&WantedGpu>) -> Result<Self, String> {
        let product = kind.product.as_deref().ok_or_else(|| format!("lack the label {PRODUCT}"))?;
        if wanted.is_some_and(|wanted| !is_of_type(product, &wanted.r#type)) {
            return Err("do not match gpu.type".to_owned());
        }
        // What the node says of itself comes first, then the spec, then the planner's table.
        let stated = || Some(Gpu::labelled(product, memory_mib(wanted?)?).memory);
        let memory = kind.memory.or_else(stated).or_else(|| Some(Gpu::known(product)?.memory));
        let mut gpu = Gpu {
            product: product.to_owned(),
            memory: memory.ok_or_else(|| format!("have {product} but no label for its memory (set gpu.memory)"))?,
            compute: kind.compute.or(Gpu::labelled(product, 0).compute),
        };
        if let Sharing::Mps(clients) = kind.sharing {
            gpu.memory.0 /= u64::from(clients);
        }
        let count = members.iter().map(|(_, devices)| devices.usable()).max().unwrap_or(0);
        Ok(Self { node: GpuNode { gpu, count }, sharing: kind.sharing, request: kind.request.clone(), members })
    }

    fn from_spec(wanted: &WantedGpu) -> Result<Self, Cause> {
        let name = &wanted.r#type;
        let gpu = memory_mib(wanted).map(|mib| Gpu::labelled(name, mib)).or_else(|| Gpu::known(name));
        let gpu = gpu.ok_or_else(|| {
            let known = Gpu::known_names().collect::<Vec<_>>().join(", ");
            Reason::InvalidSpec
                .because(format!("gpu.type {name} is on no node and is none of {known}; set gpu.memory."))
        })?;
        let (sharing, count) = match is_mig_slice(name) {
            true => (Sharing::Mig, 1),
            false => (Sharing::Exclusive, wanted.per_node.unwrap_or(LARGEST_NODE)),
        };
        Ok(Self { node: GpuNode { gpu, count }, sharing, request: whole_gpus(), members: Vec::new() })
    }
}

/// `A100-80GB` names `NVIDIA-A100-SXM4-80GB`, but not a slice of one; `A10` does not name `NVIDIA-A10G`.
fn is_of_type(product: &str, name: &str) -> bool {
    let has_word = |word: &str| product.split('-').any(|own| own.eq_ignore_ascii_case(word));
    let has_words = name.split('-').all(has_word) && is_mig_slice(product) == is_mig_slice(name);
    has_words || Gpu::known(name).is_some_and(|gpu| gpu.product == product)
}

fn memory_mib(wanted: &WantedGpu) -> Option<u64> {
    Some(quantity::parse(wanted.memory.as_deref()?)? as u64 >> 20)
}
