//! Chooses the tensor-parallel size.

use crate::config::ModelConfig;
use crate::gpu::GpuNode;
use crate::layout::Shard;
use crate::plan::Plan;
use crate::request::Limits;

/// The preferred split that fits, before spare memory is spent.
pub fn choose(model: &ModelConfig, limits: Limits, node: &GpuNode) -> Option<Plan> {
    splits(model, limits, node.count).map(|shards| Plan::on_gpus(model, limits, shards, &node.gpu)).find(Plan::fits)
}

/// The shard counts that may be used, best first.
pub fn splits(model: &ModelConfig, limits: Limits, gpus: u32) -> impl Iterator<Item = u32> {
    let allowed = |shards: &u32| limits.shards.is_none_or(|asked| asked == *shards);
    let mut counts: Vec<u32> = (1..=gpus.min(model.max_shards())).filter(allowed).collect();
    counts.sort_by_key(|&shards| !Shard::is_even(model, shards));
    counts.into_iter()
}
