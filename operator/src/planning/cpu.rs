//! The verdict for `device: cpu`. There is no pool to choose, so this only asks whether the nodes could run a replica.

use shardwright_crds::Plan;
use shardwright_planner::{self as planner, Hardware, ModelConfig};

use super::host::{self, Footprint};
use super::{PlanInput, spanning};
use crate::fleet::{Fleet, Node, Room, architecture};
use crate::reason::{Cause, Reason};

/// Takes the layout for one node, unless memory is short and a group would fit the nodes that there are. Returns it
/// with what the verdict must add.
pub fn place(
    input: &PlanInput,
    config: &ModelConfig,
    on_one: planner::Plan,
    fleet: &Fleet,
) -> Result<(planner::Plan, String), Cause> {
    let placement = input.placement();
    let eligible = || fleet.nodes().filter(|node| placement.exclusion(node).is_none());
    let shortage = match input.footprint(&on_one, None) {
        Ok(footprint) => footprint.demand(input.spec).shortage(eligible()),
        Err(cause) => Some(cause),
    };
    let lacks_memory = shortage.is_some_and(|cause| cause.reason == Reason::InsufficientHostMemory);
    let mut remark = input.claim_remark();
    for nodes in (2..=input.max_nodes()).filter(|_| lacks_memory) {
        // The planner refuses more stages than the model can be cut into.
        let layout = match planner::plan_over_nodes(config, &input.request(), &Hardware::Cpu, nodes..=nodes) {
            Ok(layout) => layout,
            Err(refusal) => {
                remark = format!(" Nor can it span {nodes} nodes: {refusal}");
                break;
            }
        };
        remark = match input.footprint(&layout, None).map(|footprint| room(input, footprint, eligible())) {
            Ok(room) if room.replicas() > 0 => return Ok((layout, String::new())),
            Ok(room) => format!(" Nor does a group fit. {}", spanning::too_few(input.spec, nodes, &room)),
            Err(cause) => format!(" Over {nodes} nodes: {}", cause.message),
        };
    }
    match check(input, &on_one, fleet) {
        Ok(remark) => Ok((on_one, remark)),
        Err(Cause { reason, message }) if lacks_memory => Err(reason.because(message + &remark)),
        Err(cause) => Err(cause),
    }
}

/// What `nodes` would hold if nothing else ran there.
fn room<'a>(input: &PlanInput, footprint: Footprint, nodes: impl Iterator<Item = &'a Node>) -> Room {
    let demand = footprint.demand(input.spec);
    Room::new(input.spec, footprint.pods_per_replica, nodes.map(|node| (node, demand.pods_on(node))))
}

/// Returns what the verdict must add.
///
/// No field describes a node to come, as `gpu` does. So the nodes rule a model out only outside the clouds, and only
/// if some node matches its selectors: otherwise an autoscaler may have a node group that is empty now. With no
/// replicas, nothing has to fit yet.
fn check(input: &PlanInput, layout: &planner::Plan, fleet: &Fleet) -> Result<String, Cause> {
    let demand = input.footprint(layout, None)?.demand(input.spec);
    let (placement, can_grow) = (input.placement(), !fleet.platforms().is_empty());
    let anywhere = input.placement().on_any_processor();
    let (eligible, foreign): (Vec<_>, Vec<_>) = fleet
        .nodes()
        .filter(|node| anywhere.exclusion(node).is_none())
        .partition(|node| placement.exclusion(node).is_none());

    let selected = input.spec.pod.node_selector.get(architecture::LABEL).map(String::as_str);
    let found = foreign.first().and_then(|node| node.label(architecture::LABEL));
    let processor = selected.or(found.filter(|_| eligible.is_empty() && !can_grow));
    if let Some(exclusion) = processor.and_then(|processor| placement.processor_exclusion(processor)) {
        return Err(Reason::NoEligibleNodes.because(format!("The model may use only nodes that {exclusion}.")));
    }
    match demand.shortage(eligible.into_iter()) {
        None => Ok(String::new()),
        Some(shortage) if can_grow => Ok(format!(" {} It waits for a larger one.", shortage.message)),
        Some(shortage) if input.spec.replicas == 0 => Ok(format!(" {}", shortage.message)),
        Some(shortage) => Err(host::with_remedy(shortage, input.spec)),
    }
}

/// Whether a replica of `plan` is too large for the nodes that it may use, and no larger one is expected.
pub fn is_too_large(input: &PlanInput, plan: &Plan, fleet: &Fleet) -> bool {
    let placement = input.placement();
    let eligible = fleet.nodes().filter(|node| placement.exclusion(node).is_none());
    let is_too_large = match plan.spans_nodes() {
        true => room(input, plan.into(), eligible).replicas() == 0,
        false => Footprint::from(plan).demand(input.spec).shortage(eligible).is_some(),
    };
    fleet.platforms().is_empty() && is_too_large
}
