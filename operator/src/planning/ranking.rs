//! Plans the model for each pool of GPUs, and chooses the best pool.

use std::collections::BTreeSet;

use shardwright_crds::Measurement;
use shardwright_planner::{self as planner, Alternative, DEFAULT_MEMORY_FRACTION, Hardware, ModelConfig, Refusal};

use super::pools::{Pool, pools};
use super::{PlanInput, measurement};
use crate::fleet::{Fleet, Sharing};
use crate::reason::{Cause, Reason};

pub struct PoolRanking<'a> {
    pub verdicts: Vec<PoolVerdict<'a>>,
    /// Why the other GPU nodes were left out. Each entry completes "nodes that …".
    pub left_out: BTreeSet<String>,
}

pub struct PoolVerdict<'a> {
    pub pool: Pool<'a>,
    pub measurement: Option<&'a Measurement>,
    pub layout: Result<planner::Plan, Refusal>,
    /// How many replicas fit in the pool's free GPUs, counting the model's own as free.
    pub room: u32,
}

impl<'a> PoolRanking<'a> {
    pub fn new(input: &PlanInput<'a>, config: &ModelConfig, fleet: &'a Fleet) -> Result<Self, Cause> {
        let (pools, left_out) = pools(input, fleet)?;
        let judge = |mut pool: Pool<'a>| {
            let measurement = input.measurement(&pool.node.gpu.product);
            if let Some(measurement) = measurement {
                let fraction = input.spec.memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION);
                measurement::apply_to(measurement, &mut pool.node.gpu, fraction);
            }
            let layout = planner::plan(config, &input.request(), &Hardware::Gpus(pool.node.clone()));
            let room = layout.as_ref().map_or(0, |layout| {
                let free =
                    pool.members.iter().map(|(_, devices)| fleet.free(devices, |allocation| input.owns(allocation)));
                free.fold(0, |room: u32, free| room.saturating_add(free / layout.shards()))
            });
            PoolVerdict { pool, measurement, layout, room }
        };
        Ok(Self { verdicts: pools.into_iter().map(judge).collect(), left_out })
    }

    /// The current pool, while it has room. Otherwise the pool with room for the most replicas, and of those the one
    /// where a replica takes the least GPU memory. Time-sliced GPUs come last, because their memory is not isolated.
    pub fn choice(&self, input: &PlanInput) -> Result<(&PoolVerdict<'a>, &planner::Plan), Cause> {
        let current_plan = input.current_plan.filter(|plan| plan.revision_digest == input.revision_digest());
        let fits = self.verdicts.iter().filter_map(|verdict| Some((verdict, verdict.layout.as_ref().ok()?)));
        let best = fits.min_by_key(|(PoolVerdict { pool, room, .. }, layout)| {
            let stays =
                current_plan.is_some_and(|plan| pool.members.iter().any(|(node, devices)| devices.serves(plan, node)));
            let unplaced = input.spec.replicas.max(1).unsigned_abs().saturating_sub(*room);
            let memory = pool.node.gpu.memory * layout.shards().into();
            (!(stays && *room > 0), pool.sharing == Sharing::TimeSlicing, unplaced, !stays, memory)
        });
        best.ok_or_else(|| self.rejection())
    }

    /// Gives the arithmetic for the pool with the most memory in a node, and names the nodes that were not tried.
    fn rejection(&self) -> Cause {
        let is_too_small = |verdict: &PoolVerdict| matches!(verdict.layout, Err(Refusal::DoesNotFit(_)));
        let size = |verdict: &PoolVerdict| verdict.pool.node.gpu.memory * verdict.pool.node.count.into();
        let nearest = self.verdicts.iter().max_by_key(|verdict| (is_too_small(verdict), size(verdict)));
        let mut message =
            nearest.map_or_else(|| "No node has GPUs that this model may use.".to_owned(), PoolVerdict::describe);
        if !self.left_out.is_empty() {
            let exclusions: Vec<&str> = self.left_out.iter().map(String::as_str).collect();
            message += &format!(" Left out: GPU nodes that {}.", exclusions.join(", or that "));
        } else if nearest.is_none() {
            message += " Add a GPU node, describe one to come with gpu.type, or set device: cpu.";
        }
        if nearest.is_some_and(is_too_small) { Reason::InsufficientGpuMemory } else { Reason::NoEligibleNodes }
            .because(message)
    }
}

impl PoolVerdict<'_> {
    pub fn describe(&self) -> String {
        let text = match &self.layout {
            Ok(layout) => layout.describe(&Hardware::Gpus(self.pool.node.clone())),
            Err(Refusal::DoesNotFit(rejection)) if self.pool.sharing != Sharing::Exclusive => {
                let mut rejection = rejection.clone();
                // The planner treated a MIG slice or an MPS share as a whole GPU, and may suggest using more.
                if self.pool.sharing != Sharing::TimeSlicing {
                    let part = &self.pool.node.gpu.product;
                    rejection
                        .alternatives
                        .retain(|each| !matches!(each, Alternative::Gpus { product, .. } if product == part));
                }
                format!("{rejection} These GPUs are shared or sliced, so a replica can use only one.")
            }
            Err(refusal) => refusal.to_string(),
        };
        text + &measurement::remark(self.measurement)
    }
}
