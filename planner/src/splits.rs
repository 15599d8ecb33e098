//! Chooses the pipeline-parallel and the tensor-parallel size.

use std::cell::LazyCell;

use crate::config::ModelConfig;
use crate::gpu::GpuNode;
use crate::layout::Shard;
use crate::plan::{Plan, RESERVE_SHARDED};
use crate::request::Limits;
use crate::search::first_found;

/// The preferred split that fits, on the fewest nodes, before spare memory is spent.
pub fn choose(model: &ModelConfig, limits: Limits, node: &GpuNode) -> Option<Plan> {
    // A pipeline has many ranks to lay out, which is not worth doing if the weights alone are too many.
    let (weights, room) =
        (LazyCell::new(|| model.unsplit().bytes()), node.gpu.memory.share(limits.fraction) - RESERVE_SHARDED);
    first_found(limits.least_nodes..=limits.most_nodes, |nodes| {
        let may_fit = |shards: &u32| nodes == 1 || *weights < room * u64::from(nodes * shards);
        let counts = splits(model, limits, node.count).filter(may_fit);
        counts.map(|shards| Plan::on_gpus(model, limits, nodes, shards, &node.gpu)).find(Plan::fits)
    })
}

/// Whether the model asks for speculation, and one node would hold it without. More nodes are then of no use, since
/// pipeline stages cannot speculate.
pub fn fits_one_node_without_speculation(model: &ModelConfig, limits: Limits, node: &GpuNode) -> bool {
    model.speculation.is_some()
        && limits.least_nodes == 1
        && choose(&model.without_speculation(), limits.with_nodes(1..=1), node).is_some()
}

/// The shard counts that may be used, best first.
pub fn splits(model: &ModelConfig, limits: Limits, gpus: u32) -> impl Iterator<Item = u32> {
    let allowed = |shards: &u32| limits.shards.is_none_or(|asked| asked == *shards);
    let mut counts: Vec<u32> = (1..=gpus.min(model.max_shards())).filter(allowed).collect();
    counts.sort_by_key(|&shards| !Shard::is_even(model, shards));
    counts.into_iter()
}
