//! Groups the GPUs that a model may use into pools, one for each kind of GPU.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_crds::{Gpu as WantedGpu, GpuRequest};
use shardwright_planner::{Gpu, GpuNode};

use super::PlanInput;
use crate::fleet::{DeviceSet, Fleet, GPU_RESOURCE, GpuKind, Node, PRODUCT, Sharing, is_mig_slice};
use crate::quantity;

pub type Member<'a> = (&'a Node, &'a DeviceSet);

#[derive(Clone)]
pub struct Pool<'a> {
    /// The node that has the most GPUs. The GPU request keeps pods off those with too few.
    pub node: GpuNode,
    pub sharing: Sharing,
    pub request: GpuRequest,
    /// Empty if the pool is only described by the spec.
    pub members: Vec<Member<'a>>,
    /// For such a pool, the nodes that have its kind of GPU but are too small.
    pub outgrown: Vec<Member<'a>>,
    /// An autoscaler is expected to add as many nodes as a group needs.
    pub can_grow: bool,
}

/// Returns the pools, in an order that does not depend on node names, and why other GPU nodes were left out. Each
/// reason completes "nodes that …".
pub fn pools<'a>(input: &PlanInput, fleet: &'a Fleet) -> (Vec<Pool<'a>>, BTreeSet<String>) {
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
    (pools, left_out)
}

fn exclusion(devices: &DeviceSet, wanted: Option<&WantedGpu>) -> Option<String> {
    if wanted.and_then(|wanted| wanted.per_node).is_some_and(|count| count != devices.installed) {
        return Some("do not match gpu.perNode".to_owned());
    }
    (devices.allocatable == 0).then(|| format!("have no allocatable {GPU_RESOURCE}"))
}

impl<'a> Pool<'a> {
    fn of(kind: &GpuKind, members: Vec<Member<'a>>, wanted: Option<&WantedGpu>) -> Result<Self, String> {
        let product = kind
            .product
            .as_deref()
            .ok_or_else(|| format!("lack the label {PRODUCT} and are of no known instance type"))?;
        if wanted.is_some_and(|wanted| !is_of_type(product, &type_name(wanted))) {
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
        Ok(Self {
            node: GpuNode { gpu, count },
            sharing: kind.sharing,
            request: kind.request.clone(),
            members,
            outgrown: Vec::new(),
            can_grow: false,
        })
    }
}

/// `gpu.type` as GPU feature discovery would write it, with dashes for spaces.
pub fn type_name(wanted: &WantedGpu) -> String {
    wanted.r#type.split_whitespace().collect::<Vec<_>>().join("-")
}

/// `A100-80GB` names `NVIDIA-A100-SXM4-80GB`, but not a slice of one; `A10` does not name `NVIDIA-A10G`. `H100` names
/// every H100, and `H100-SXM` neither the NVL nor the PCIe card.
fn is_of_type(product: &str, name: &str) -> bool {
    let has_word = |word: &str| product.split('-').any(|own| own.eq_ignore_ascii_case(word));
    let has_words = name.split('-').all(has_word) && is_mig_slice(product) == is_mig_slice(name);
    // The planner puts a product in the place of a short name, and leaves any other name as it is.
    let is_short_name = Gpu::labelled(name, 0).product != name;
    has_words || (is_short_name && Gpu::known(product).is_some() && Gpu::short_name(product) == Gpu::short_name(name))
}

pub fn memory_mib(wanted: &WantedGpu) -> Option<u64> {
    Some(quantity::parse(wanted.memory.as_deref()?)? as u64 >> 20)
}
