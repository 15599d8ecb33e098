//! The verdict for `device: cpu`. There is no pool to choose, so this only asks whether some node could run a pod.

use shardwright_planner as planner;

use super::{PlanInput, host};
use crate::fleet::{Fleet, architecture};
use crate::reason::{Cause, Reason};

/// Returns what the verdict must add.
///
/// No field describes a node to come, as `gpu` does. So the nodes rule a model out only outside the clouds, and only
/// if some node matches its selectors: otherwise an autoscaler may have a node group that is empty now.
pub fn check(input: &PlanInput, layout: &planner::Plan, fleet: &Fleet) -> Result<String, Cause> {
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
        Some(shortage) => Err(host::with_remedy(shortage, input.spec)),
    }
}
