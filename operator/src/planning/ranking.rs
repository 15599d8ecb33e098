//! Plans the model for each pool of GPUs, and chooses the best pool.

use std::collections::BTreeSet;

use shardwright_planner::{self as planner, ModelConfig, Refusal};

use super::pools::{Pool, pools};
use super::verdict::{Misfit, PoolVerdict};
use super::{DRA_REMARK, PlanInput, future};
use crate::fleet::{Fleet, Sharing};
use crate::reason::{Cause, Reason};

pub struct PoolRanking<'a> {
    pub verdicts: Vec<PoolVerdict<'a>>,
    /// Why the other GPU nodes were left out. Each entry completes "nodes that …".
    pub left_out: BTreeSet<String>,
}

impl<'a> PoolRanking<'a> {
    pub fn new(input: &PlanInput<'a>, config: &ModelConfig, fleet: &'a Fleet) -> Result<Self, Cause> {
        let (pools, mut left_out) = pools(input, fleet);
        let judge = |pool: Pool<'a>| PoolVerdict::new(input, config, pool, fleet);
        let mut verdicts: Vec<_> = pools.iter().cloned().map(judge).collect();
        // With `gpu`, the nodes that exist do not limit those that an autoscaler may add.
        if let Some(wanted) = input.spec.gpu.as_ref().filter(|_| verdicts.iter().all(|each| each.layout.is_err())) {
            let outgrown = pools.iter().zip(&verdicts).filter_map(|(pool, verdict)| {
                future::larger(pool, matches!(verdict.layout, Err(Misfit::Nodes(_))), wanted, fleet)
            });
            let mut to_come: Vec<Pool> = outgrown.collect();
            if pools.is_empty() {
                let pool = future::described(input, wanted, fleet)?;
                match input.placement().gpu_exclusion(&pool.node.gpu.product) {
                    Some(exclusion) => _ = left_out.insert(exclusion),
                    None => to_come.push(pool),
                }
            }
            for (pool, verdict) in pools.iter().zip(&mut verdicts) {
                if matches!(verdict.layout, Err(Misfit::TooFewNodes(_))) {
                    *verdict = judge(Pool { can_grow: true, ..pool.clone() });
                }
            }
            verdicts.extend(to_come.into_iter().map(judge));
        }
        Ok(Self { verdicts, left_out })
    }

    /// Only the pools that hold a replica on the fewest nodes count. Of those:
    ///
    /// The current pool, while it has room. Otherwise the pool with room for the most replicas, and of those the one
    /// where a replica takes the least GPU memory. Time-sliced GPUs come later, because their memory is not isolated,
    /// and pools for which a quota admits no pod come last.
    pub fn choice(&self, input: &PlanInput) -> Result<(&PoolVerdict<'a>, &planner::Plan), Cause> {
        let current_plan = input.current_plan.filter(|plan| plan.revision_digest == input.revision_digest());
        let fits = self.verdicts.iter().filter_map(|verdict| Some((verdict, verdict.layout.as_ref().ok()?)));
        let best = fits.min_by_key(|(PoolVerdict { pool, room, allowance, .. }, layout)| {
            let stays =
                current_plan.is_some_and(|plan| pool.members.iter().any(|(node, devices)| devices.serves(plan, node)));
            let over_quota = (allowance.excess.is_some(), allowance.replicas == 0);
            let unplaced = input.spec.most_replicas().max(1).unsigned_abs().saturating_sub(*room);
            let memory = pool.node.gpu.memory * layout.shards().into();
            let is_time_sliced = pool.sharing == Sharing::TimeSlicing;
            (layout.nodes(), over_quota, !(stays && *room > 0), is_time_sliced, unplaced, !stays, memory)
        });
        best.ok_or_else(|| self.rejection(input))
    }

    /// Gives the arithmetic for the pool that came nearest, and names the nodes that were not tried.
    fn rejection(&self, input: &PlanInput) -> Cause {
        let nearness = |verdict: &&PoolVerdict| {
            let stage = match verdict.layout {
                Err(Misfit::Gpus(Refusal::DoesNotFit(_))) => 1,
                Err(Misfit::Gpus(_)) => 0,
                _ => 2,
            };
            (stage, verdict.pool.node.gpu.memory * verdict.pool.node.count.into())
        };
        let nearest = self.verdicts.iter().max_by_key(nearness);
        let no_nodes = || Reason::NoEligibleNodes.because("No node has GPUs that this model may use.");
        let mut cause = nearest.map_or_else(no_nodes, |verdict| verdict.cause(input));
        if !self.left_out.is_empty() {
            let exclusions: Vec<&str> = self.left_out.iter().map(String::as_str).collect();
            cause.message += &format!(" Left out: GPU nodes that {}.", exclusions.join(", or that "));
        } else if nearest.is_none() {
            cause.message += " Add a GPU node, describe one to come with gpu.type, or set device: cpu.";
        }
        let request = input.current_plan.and_then(|plan| plan.gpu_request.as_ref());
        if nearest.is_none() && request.is_some_and(|request| request.device_selector.is_some()) {
            cause.message += DRA_REMARK;
        }
        cause
    }
}
