//! Tensor parallelism: which heads, MLP columns, experts and tokens of the vocabulary each rank has.

use std::ops::Range;

use shardwright_ops::{EXPERT_RUN, Heads, Packing, RecurrentHeads};

use crate::config::ModelConfig;
use crate::spec::{HeadShape, Mixer, Mlp, Moe};

/// Keeps each rank's MLP width friendly to tensor cores and vector loads.
const MLP_BLOCK: u64 = 64;
/// With a thinner slice of each expert, the row-parallel product spends its time on writing and summing its output.
const LEAST_FAST_SLICE: u64 = 128;
/// With whole experts, a rank's load depends on the routing. So slices are kept unless they cost one part in so many.
const UNEVEN_PARTS: u64 = 16;
/// The GPUs of a large node.
const USUAL_SHARDS: u64 = 8;

/// How the experts are divided between the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum ExpertPlacement {
    /// Every rank has a slice of every expert.
    Sliced,
    /// Expert parallelism: every rank has some of the experts, whole.
    Whole,
}

impl ExpertPlacement {
    /// Those worth trying, best first.
    pub(crate) fn candidates(model: &ModelConfig, shards: u32) -> &'static [Self] {
        let moe = model.spec.layer_kinds().find_map(|layer| layer.ffn.moe()).filter(|_| !model.is_of_version_1);
        let Some(Moe { experts, mlp, .. }) = moe.filter(|moe| (2..=moe.experts.count).contains(&shards.into())) else {
            return &[Self::Sliced];
        };
        if u64::from(shards) > mlp.width / model.least_mlp_part(mlp) {
            return &[Self::Whole];
        }
        let slice = |rank| width(&Shard::new(model, rank, shards, Self::Sliced).mlp(model, mlp));
        let widest = (0..shards).map(slice).fold(0, u64::max);
        let (sliced, whole) = (experts.count * widest, experts.count.div_ceil(shards.into()) * mlp.width);
        if sliced > whole + whole / UNEVEN_PARTS || (sliced >= whole && widest < LEAST_FAST_SLICE) {
            &[Self::Whole, Self::Sliced]
        } else if sliced > whole {
            &[Self::Sliced, Self::Whole]
        } else {
            &[Self::Sliced]
        }
    }
}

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
    pub(crate) placement: ExpertPlacement,
}

/// One rank's heads of one layer.
pub(super) struct OwnHeads {
    pub queries: Range<u64>,
    pub kv: Range<u64>,
    /// The ranks that have these KV heads.
    pub sharers: u64,
}

impl Shard {
    pub(crate) fn new(model: &ModelConfig, rank: u32, shards: u32, placement: ExpertPlacement) -> Self {
        let (rank, shards) = (u64::from(rank), u64::from(shards));
        let OwnHeads { queries: heads, kv: kv_heads, .. } = attention_part(model, model.usual_shape(), rank, shards);
        let vocab = part(model.vocab, rank, shards);
        Self { rank: rank as usize, world_size: shards as usize, heads, kv_heads, vocab, placement }
    }

    pub(super) fn attention(&self, model: &ModelConfig, shape: HeadShape) -> OwnHeads {
        attention_part(model, shape, self.rank as u64, self.world_size as u64)
    }

    /// None if the mixer does not read the KV cache.
    pub(super) fn heads_of(&self, model: &ModelConfig, mixer: &Mixer) -> Option<Heads> {
        let shape = mixer.attention_scale().map(|_| model.shape_of(mixer))?;
        let OwnHeads { queries, kv, .. } = self.attention(model, shape);
        let latent_dim = if let Mixer::Latent(latent) = mixer { Some(latent.latent_dim as usize) } else { None };
        let (kv_heads, head_dim) = (width(&kv) as usize, shape.head_dim as usize);
        Some(Heads { latent_dim, ..Heads::new(kv_heads, width(&queries) as usize / kv_heads, head_dim) })
    }

    pub(super) fn recurrent_heads(&self, all: RecurrentHeads) -> RecurrentHeads {
        RecurrentHeads { key_heads: width(&self.part_of(all.key_heads as u64)) as usize, ..all }
    }

    /// This rank's part of so many things that can be divided anywhere.
    pub(super) fn part_of(&self, total: u64) -> Range<u64> {
        part(total, self.rank as u64, self.world_size as u64)
    }

    /// This rank's part of the width of an MLP, or of each of its experts.
    pub(super) fn mlp(&self, model: &ModelConfig, mlp: &Mlp) -> Range<u64> {
        if mlp.down_proj.is_of_experts() && self.placement == ExpertPlacement::Whole {
            return 0..mlp.width;
        }
        let (all, least) = (mlp.width, model.least_mlp_part(mlp));
        let block = if all >= MLP_BLOCK * self.world_size as u64 { MLP_BLOCK.max(least) } else { least };
        let blocks = self.part_of(all.div_ceil(block));
        blocks.start * block..all.min(blocks.end * block)
    }

    pub(super) fn experts(&self, count: u64) -> Range<u64> {
        if self.placement == ExpertPlacement::Whole { self.part_of(count) } else { 0..count }
    }

    /// Whether all ranks get the same number of heads.
    pub(crate) fn is_even(model: &ModelConfig, shards: u32) -> bool {
        let shards = u64::from(shards);
        let is_even = |shape @ HeadShape { kv_heads, .. }| match model.least_kv_heads(shape) {
            1 => {
                model.heads.is_multiple_of(shards)
                    && (kv_heads.is_multiple_of(shards) || shards.is_multiple_of(kv_heads))
            }
            least => kv_heads.is_multiple_of(shards * least),
        };
        model.spec.layer_kinds().all(|layer| match &layer.mixer {
            Mixer::Recurrent(recurrent) => (recurrent.heads.key_heads as u64).is_multiple_of(shards),
            mixer => is_even(model.shape_of(mixer)),
        })
    }
}

impl ModelConfig {
    /// The largest tensor-parallel size. Every rank needs a head of each layer, a part of each dense MLP, an expert or a
    /// part of each, and a vocabulary row. The same goes for a draft model.
    pub fn max_shards(&self) -> u32 {
        let model = self.with_edits();
        let mlp_parts = |mlp: &Mlp| mlp.width / model.least_mlp_part(mlp);
        let parts = model.spec.layer_kinds().flat_map(|layer| {
            let shape = model.shape_of(&layer.mixer);
            let heads = match (&layer.mixer, model.least_kv_heads(shape)) {
                (Mixer::Recurrent(recurrent), _) => recurrent.heads.key_heads as u64,
                (_, 1) => model.heads,
                (_, least) => shape.kv_heads / least,
            };
            let experts = layer
                .ffn
                .moe()
                .map(|moe| mlp_parts(&moe.mlp).max(if model.is_of_version_1 { 0 } else { moe.experts.count }));
            [heads].into_iter().chain(experts).chain(layer.ffn.dense().map(mlp_parts))
        });
        let of_draft = model.draft.as_ref().map(|draft| draft.max_shards().into());
        parts.chain(of_draft).fold(model.scored_vocab(), u64::min) as u32
    }

    fn usual_shape(&self) -> HeadShape {
        HeadShape { kv_heads: self.kv_heads, head_dim: self.head_dim }
    }

    pub(crate) fn shape_of(&self, mixer: &Mixer) -> HeadShape {
        if let Mixer::Attention(attention) = mixer { attention.shape } else { None }.unwrap_or(self.usual_shape())
    }

    /// A rank has a multiple of so many KV heads. With quantised weights they must make whole groups, which takes four
    /// if each is 40 wide as BlenderBot's are.
    pub(super) fn least_kv_heads(&self, shape: HeadShape) -> u64 {
        let in_whole_groups = Packing::LEAST_GROUP >> shape.head_dim.trailing_zeros().min(Packing::LEAST_GROUP.ilog2());
        if in_whole_groups > 1 && self.has_packed_weights() && !self.has_latent_attention() {
            in_whole_groups
        } else {
            1
        }
    }

    /// The columns of an MLP's `down_proj` come in runs of this, which a quantised group must divide. A shared expert may
    /// be as narrow as four groups, so it takes smaller ones, or it would limit the shard count.
    pub(super) fn mlp_unit(&self, mlp: &Mlp) -> u64 {
        let is_shared =
            || self.spec.layer_kinds().any(|layer| layer.ffn.moe().is_some_and(|moe| moe.shared.as_ref() == Some(mlp)));
        let is_narrow = mlp.width < USUAL_SHARDS * Packing::GROUPS[0] && mlp.width.is_multiple_of(MLP_BLOCK);
        if is_narrow && is_shared() { MLP_BLOCK } else { mlp.width }
    }

    /// A rank's part of an MLP is a multiple of this width.
    fn least_mlp_part(&self, mlp: &Mlp) -> u64 {
        let group = [&mlp.down_proj, &mlp.gate_up_proj]
            .into_iter()
            .find_map(|each| self.column_group(each, self.mlp_unit(mlp)));
        group.unwrap_or(if mlp.down_proj.is_of_experts() { EXPERT_RUN } else { 1 })
    }
}

fn attention_part(model: &ModelConfig, shape: HeadShape, rank: u64, shards: u64) -> OwnHeads {
    let group = model.heads / shape.kv_heads;
    if shards <= shape.kv_heads {
        let least = model.least_kv_heads(shape);
        let units = part(shape.kv_heads / least, rank, shards);
        let kv = units.start * least..units.end * least;
        return OwnHeads { queries: kv.start * group..kv.end * group, kv, sharers: 1 };
    }
    // With more ranks than KV heads, each KV head is copied to several ranks, which divide its query heads.
    let kv_head = ((rank + 1) * shape.kv_heads - 1) / shards;
    let sharers = part(shards, kv_head, shape.kv_heads);
    let own = part(group, rank - sharers.start, width(&sharers));
    let queries = kv_head * group + own.start..kv_head * group + own.end;
    OwnHeads { queries, kv: kv_head..kv_head + 1, sharers: width(&sharers) }
}

/// Part `index` of `0..total`, cut into `parts` that differ in size by at most one.
fn part(total: u64, index: u64, parts: u64) -> Range<u64> {
    total * index / parts..total * (index + 1) / parts
}

pub(crate) fn width(range: &Range<u64>) -> u64 {
    range.end - range.start
}
