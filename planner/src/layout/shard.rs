//! Tensor parallelism: which heads, MLP columns and tokens of the vocabulary each rank has.

use std::ops::Range;

use crate::config::ModelConfig;
use crate::spec::Ffn;

/// Keeps each rank's MLP width friendly to tensor cores and vector loads.
const MLP_BLOCK: u64 = 64;

/// The part of a model that one rank computes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shard {
    pub rank: usize,
    /// The tensor-parallel size.
    pub world_size: usize,
    pub heads: Range<u64>,
    /// Beyond the KV head count, several ranks hold the same head.
    pub kv_heads: Range<u64>,
    pub vocab: Range<u64>,
}

impl Shard {
    pub(crate) fn new(model: &ModelConfig, rank: u32, shards: u32) -> Self {
        let (rank, shards) = (u64::from(rank), u64::from(shards));
        let (heads, kv_heads) = attention_part(model, rank, shards);
        Self {
            rank: rank as usize,
            world_size: shards as usize,
            heads,
            kv_heads,
            vocab: part(model.vocab, rank, shards),
        }
    }

    /// This rank's part of the width of an MLP, or of each expert.
    pub(crate) fn mlp(&self, model: &ModelConfig, ffn: &Ffn) -> Range<u64> {
        let (all, least, shards) = (ffn.mlp().width, model.least_mlp_part(ffn), self.world_size as u64);
        let block = if all >= MLP_BLOCK * shards { MLP_BLOCK.max(least) } else { least };
        let blocks = part(all.div_ceil(block), self.rank as u64, shards);
        blocks.start * block..all.min(blocks.end * block)
    }

    /// Whether all ranks get the same number of heads.
    pub(crate) fn is_even(model: &ModelConfig, shards: u32) -> bool {
        let shards = u64::from(shards);
        if model.least_kv_heads() > 1 {
            return model.kv_heads.is_multiple_of(shards * model.least_kv_heads());
        }
        model.heads.is_multiple_of(shards)
            && (model.kv_heads.is_multiple_of(shards) || shards.is_multiple_of(model.kv_heads))
    }
}

fn attention_part(model: &ModelConfig, rank: u64, shards: u64) -> (Range<u64>, Range<u64>) {
    let group = model.heads / model.kv_heads;
    if shards <= model.kv_heads {
        let least = model.least_kv_heads();
        let units = part(model.kv_heads / least, rank, shards);
        let kv_heads = units.start * least..units.end * least;
        return (kv_heads.start * group..kv_heads.end * group, kv_heads);
    }
    // With more ranks than KV heads, each KV head is copied to several ranks, which divide its query heads.
    let kv_head = ((rank + 1) * model.kv_heads - 1) / shards;
    let sharers = part(shards, kv_head, model.kv_heads);
    let queries = part(group, rank - sharers.start, width(&sharers));
    (kv_head * group + queries.start..kv_head * group + queries.end, kv_head..kv_head + 1)
}

/// Part `index` of `0..total`, cut into `parts` that differ in size by at most one.
fn part(total: u64, index: u64, parts: u64) -> Range<u64> {
    total * index / parts..total * (index + 1) / parts
}

pub(crate) fn width(range: &Range<u64>) -> u64 {
    range.end - range.start
}
