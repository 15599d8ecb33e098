//! Whether a model that no node holds may span several, and whether a pool has as many.

use shardwright_crds::InferenceModelSpec;
use shardwright_planner::{self as planner, GpuNode, Hardware, ModelConfig, Refusal, Request};

use super::PlanInput;
use super::pools::Pool;
use crate::claim::Access;
use crate::fleet::{Room, Sharing};

impl PlanInput<'_> {
    pub(super) fn max_nodes(&self) -> u32 {
        let can_span = self.strictest_claim().is_none_or(|claim| claim.access == Access::AnyNode);
        self.spec.max_nodes.filter(|_| can_span).unwrap_or(1).max(1)
    }

    /// What a rejection must add if `maxNodes` was of no use.
    pub(super) fn claim_remark(&self) -> String {
        let claim = self.strictest_claim().filter(|_| self.max_nodes() < self.spec.max_nodes.unwrap_or(1));
        let remark = |name| format!(" Only one node can mount the claim {name}, so maxNodes has no effect.");
        claim.map(|claim| remark(&claim.name)).unwrap_or_default()
    }
}

/// Sizes the model for the fewest nodes of `pool`, whose largest is `node`. Returns the kind of node that it took.
///
/// If the largest nodes are too few, more of the smaller ones may do. If none do, the result is for the largest.
pub(super) fn size(
    input: &PlanInput,
    (config, request): (&ModelConfig, &Request),
    pool: &Pool,
    node: GpuNode,
) -> (GpuNode, Result<planner::Plan, Refusal>) {
    // NCCL needs whole GPUs.
    let max_nodes = if pool.sharing == Sharing::Exclusive { input.max_nodes() } else { 1 };
    let on = |node: GpuNode| {
        let layout = planner::plan_over_nodes(config, request, &Hardware::Gpus(node.clone()), 1..=max_nodes);
        (node, layout)
    };
    let is_supplied = |layout: &planner::Plan| room_when_empty(input.spec, pool, layout).replicas() > 0;
    let largest = on(node);
    if !largest.1.as_ref().is_ok_and(|layout| layout.nodes() > 1 && !pool.can_grow && !is_supplied(layout)) {
        return largest;
    }
    let mut counts = Vec::from_iter(pool.members.iter().map(|(_, devices)| devices.usable()));
    counts.retain(|count| (1..largest.0.count).contains(count));
    counts.sort_unstable();
    counts.dedup();
    let mut smaller = counts.into_iter().rev().map(|count| on(GpuNode { count, ..largest.0.clone() }));
    smaller.find(|(_, layout)| layout.as_ref().is_ok_and(is_supplied)).unwrap_or(largest)
}

fn room_when_empty(spec: &InferenceModelSpec, pool: &Pool, layout: &planner::Plan) -> Room {
    let nodes = pool.members.iter().map(|(node, devices)| (*node, devices.usable() / layout.shards()));
    Room::new(spec, layout.nodes(), nodes)
}

/// Says that a group of `nodes` finds only `room`, and what its nodes must have.
pub(super) fn too_few(spec: &InferenceModelSpec, nodes: u32, room: &Room) -> String {
    let group = spec.group.clone().unwrap_or_default();
    let resources = group.resources.iter().map(|(name, amount)| format!("{} of {name}", amount.0));
    let demands = Vec::from_iter(resources.chain(group.topology_key.map(|key| format!("the same {key}"))));
    let demands = if demands.is_empty() { String::new() } else { format!(" with {}", demands.join(" and ")) };
    format!("A replica needs {nodes} such nodes{demands}, and there are {}.", room.most_pods())
}
