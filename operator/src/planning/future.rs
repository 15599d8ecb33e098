//! Pools of nodes that do not exist yet, as the spec's `gpu` describes them.

use std::collections::BTreeSet;

use shardwright_crds::Gpu as WantedGpu;
use shardwright_planner::{Gpu, GpuNode};

use super::PlanInput;
use super::pools::{Pool, memory_mib, type_name};
use crate::fleet::{Fleet, Sharing, architecture, instance_types, is_mig_slice, whole_gpus};
use crate::reason::{Cause, Reason};

/// The most GPUs that nodes commonly have.
const LARGEST_NODE: u32 = 8;

/// For a type that no eligible node has.
pub fn described<'a>(input: &PlanInput, wanted: &WantedGpu, fleet: &Fleet) -> Result<Pool<'a>, Cause> {
    let name = &variant(input, wanted, fleet)?;
    let gpu = memory_mib(wanted).map(|mib| Gpu::labelled(name, mib)).or_else(|| Gpu::known(name));
    let gpu = gpu.ok_or_else(|| {
        let known = Gpu::known_names().collect::<Vec<_>>().join(", ");
        Reason::InvalidSpec.because(format!("gpu.type {name} is on no node and is none of {known}; set gpu.memory."))
    })?;
    let (sharing, count) = match is_mig_slice(name) {
        true => (Sharing::Mig, 1),
        false => (Sharing::Exclusive, most_gpus(name, wanted, fleet)),
    };
    let node = GpuNode { gpu, count };
    Ok(Pool { node, sharing, request: whole_gpus(), members: Vec::new(), outgrown: Vec::new(), can_grow: true })
}

/// Nodes with the GPUs of `pool`, but more of them or, in a cloud, with more of what the pool's `are_too_small` in.
pub fn larger<'a>(pool: &Pool<'a>, are_too_small: bool, wanted: &WantedGpu, fleet: &Fleet) -> Option<Pool<'a>> {
    let count = most_gpus(&pool.node.gpu.product, wanted, fleet).max(pool.node.count);
    let could_help = if are_too_small { !fleet.platforms().is_empty() } else { count > pool.node.count };
    (could_help && pool.sharing == Sharing::Exclusive).then(|| Pool {
        node: GpuNode { gpu: pool.node.gpu.clone(), count },
        sharing: pool.sharing,
        request: whole_gpus(),
        members: Vec::new(),
        outgrown: pool.members.clone(),
        can_grow: true,
    })
}

/// What the spec says, or else the most that the cluster's cloud puts in a node.
fn most_gpus(product: &str, wanted: &WantedGpu, fleet: &Fleet) -> u32 {
    let (platforms, short_name) = (fleet.platforms(), Gpu::short_name(product));
    // A board with a Grace processor has the same number of GPUs wherever it is.
    let is_sold_here = |cloud| platforms.contains(cloud) || architecture::of_gpu(product).is_some();
    let sold = instance_types::all().iter().filter(|each| Some(each.gpu) == short_name && is_sold_here(&each.cloud));
    wanted.per_node.unwrap_or_else(|| sold.map(|each| each.count).max().unwrap_or(LARGEST_NODE).min(LARGEST_NODE))
}

/// The type's name. If that leaves the memory open, as `A100` does, something else must say which is meant.
fn variant(input: &PlanInput, wanted: &WantedGpu, fleet: &Fleet) -> Result<String, Cause> {
    let name = type_name(wanted);
    let variants = Gpu::variants(&name);
    if variants.is_empty() {
        return Ok(name);
    }
    let variant_of = |product: &&str| Gpu::short_name(product).is_some_and(|short| variants.contains(&short));
    let by_memory = memory_mib(wanted).and_then(|mib| {
        let stated = Gpu::labelled(&name, mib).memory.0;
        variants.iter().copied().min_by_key(|each| Gpu::known(each).map(|gpu| gpu.memory.0.abs_diff(stated)))
    });
    // Earlier releases planned for the smaller one, and recorded the name as it was given. Such a plan stays as it is.
    let planned = input.current_plan.and_then(|plan| plan.gpu_product.as_deref()).filter(variant_of);
    let planned = planned.and_then(|product| if product == name { Some(product) } else { Gpu::short_name(product) });
    let products = fleet.device_sets().filter_map(|(_, devices)| devices.kind.product.as_deref());
    let on_nodes: BTreeSet<&str> = products.filter(variant_of).filter_map(Gpu::short_name).collect();
    let by_nodes = on_nodes.first().copied().filter(|_| on_nodes.len() == 1);
    by_memory.or(planned).or(by_nodes).map(str::to_owned).ok_or_else(|| {
        let variants = variants.join(" or ");
        Reason::InvalidSpec.because(format!("gpu.type {name} may be {variants}, and no node says which. Name one."))
    })
}
