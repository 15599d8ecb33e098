//! One rank's arena: weights, then workspace, then the KV cache.

use std::sync::Arc;

use shardwright_ops::Element::{F32, Half, U32};
use shardwright_ops::{
    BLOCK_TOKENS, Bytes, Element, GatheredSamples, Heads, KvCache, Precision, Region, Result, Sample, SampleRequest,
    SampleResult, Tensor,
};

use super::kv_cache::{KvCacheGroup, KvCacheSpec};
use super::shard::{Shard, width};
use super::weights::Weights;
use super::workspace::{Buffer, Views, Workspace};
use crate::config::ModelConfig;

/// Room for the 2048 best tokens of one row of logits.
const LEAST_LOGITS_SCRATCH: Bytes = Bytes(16 << 10);

/// All that one rank keeps on its device.
#[derive(Clone, Debug, PartialEq)]
pub struct RankLayout {
    pub shard: Shard,
    pub weights: Weights,
    pub workspace: Workspace,
    pub(crate) model: Arc<ModelConfig>,
    pub(crate) limits: StepLimits,
    pub(crate) kv_spec: Arc<KvCacheSpec>,
    pub(crate) kv_start: Bytes,
    pub(crate) kv_blocks: u64,
}

/// The largest step, and where it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StepLimits {
    pub on_gpu: bool,
    pub tokens: u64,
    pub sequences: u64,
    pub context: u64,
}

/// The sizes of one step, which are all that its ops depend on.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BatchShape {
    pub tokens: usize,
    /// The tokens at the start that are each the only one of their sequence.
    pub decodes: usize,
    /// The tokens that get a row of logits.
    pub logits: usize,
}

impl BatchShape {
    /// One token in and one out, for each sequence.
    pub fn decode(sequences: usize) -> Self {
        Self { tokens: sequences, decodes: sequences, logits: sequences }
    }

    pub fn is_decode(self) -> bool {
        self == Self::decode(self.tokens)
    }
}

/// A step's lists on the device. They lie end to end in this order, so that one copy uploads them.
#[derive(Clone, Debug)]
pub struct Inputs {
    /// `[tokens]`
    pub token_ids: Tensor,
    /// `[tokens]`
    pub positions: Tensor,
    /// `[tokens]` for each KV cache group: where the token's block table starts in `block_tables`.
    pub table_starts: Vec<Tensor>,
    /// `[logits]`: the tokens that get logits.
    pub logits_indices: Tensor,
    pub block_tables: Tensor,
}

impl RankLayout {
    pub fn arena_bytes(&self) -> Bytes {
        self.kv_start + self.block_bytes() * self.kv_blocks
    }

    /// The formats that its device must handle.
    pub fn precision(&self) -> Precision {
        let model = &self.model;
        Precision { dtype: model.dtype, packed_weights: model.has_packed_weights(), kv_cache: model.kv_cache_dtype }
    }

    /// The size of the whole vocabulary.
    pub fn vocab(&self) -> usize {
        self.model.vocab as usize
    }

    pub fn heads(&self) -> Heads {
        let (heads, kv_heads) = (width(&self.shard.heads) as usize, width(&self.shard.kv_heads) as usize);
        Heads { kv_heads, group: heads / kv_heads, head_dim: self.model.head_dim as usize }
    }

    /// A sequence has a block table for each.
    pub fn kv_cache_groups(&self) -> &[KvCacheGroup] {
        &self.kv_spec.groups
    }

    /// `[blocks, block_elements]` for each place in a group. A block is the same row of every one.
    pub fn kv_cache_tensors(&self) -> impl Iterator<Item = Tensor> {
        (0..self.kv_spec.layers_per_group).map(|place| self.kv_cache_tensor(place))
    }

    /// What [`Buffer::Frequencies`] must hold: for each kind of layer, a region and its values.
    pub fn rope_frequencies(&self) -> impl Iterator<Item = (Region, &[f32])> {
        let views = self.workspace.views();
        self.model.spec.layers.kinds.iter().enumerate().map(move |(kind, layer)| {
            let tensor = self.frequencies_in(&views, kind);
            let region = Region { offset: tensor.offset, bytes: tensor.bytes() as u64 };
            (region, layer.attention().rope.frequencies(self.limits.context))
        })
    }

    pub fn inputs(&self, shape: BatchShape) -> Result<Inputs> {
        let views = self.workspace.views();
        let inputs = self.inputs_in(&views, shape);
        views.check().map(|()| inputs)
    }

    /// The op that samples the first `rows` of the logits, and where all ranks' results are gathered.
    pub fn sampler(&self, rows: usize) -> Result<(Sample, GatheredSamples)> {
        let views = self.workspace.views();
        let sampler = self.sampler_in(&views, rows);
        views.check().map(|()| sampler)
    }

    /// The keys and values of one block, in all the layers of a group.
    pub(crate) fn block_bytes(&self) -> Bytes {
        self.page_bytes() * self.kv_spec.layers_per_group
    }

    /// The format in which matrix products take their input.
    pub(super) fn activations(&self) -> Element {
        if self.limits.on_gpu { Half(self.model.dtype) } else { F32 }
    }

    pub(super) fn kv_cache_tensor(&self, place: u64) -> Tensor {
        Tensor {
            offset: (self.kv_start + self.page_bytes() * self.kv_blocks * place).0,
            rows: self.kv_blocks as usize,
            columns: KvCache::block_elements(self.heads().kv_heads, self.heads().head_dim),
            element: self.precision().kv_cache_element(),
            packing: None,
        }
    }

    pub(super) fn frequencies_in(&self, views: &Views, kind: usize) -> Tensor {
        let (kinds, most_pairs) = (&self.model.spec.layers.kinds, self.model.head_dim as usize / 2);
        let all = views.tensor(Buffer::Frequencies, kinds.len(), most_pairs, F32);
        Tensor {
            columns: kinds[kind].attention().rope.frequencies(self.limits.context).len(),
            ..all.part(kind..kind + 1)
        }
    }

    pub(super) fn inputs_in(&self, views: &Views, shape: BatchShape) -> Inputs {
        let StepLimits { tokens, sequences, context, .. } = self.limits;
        let table_entries = self.kv_spec.table_entries(context.div_ceil(BLOCK_TOKENS), sequences, tokens);
        let mut used = 0;
        let mut list = |length: usize| {
            used += length;
            let so_far = views.tensor(Buffer::Inputs, used, 1, U32);
            Tensor { rows: 1, columns: length, ..so_far.part(used - length..used) }
        };
        Inputs {
            token_ids: list(shape.tokens),
            positions: list(shape.tokens),
            table_starts: self.kv_spec.groups.iter().map(|_| list(shape.tokens)).collect(),
            logits_indices: list(shape.logits),
            block_tables: list(table_entries as usize),
        }
    }

    pub(super) fn sampler_in(&self, views: &Views, rows: usize) -> (Sample, GatheredSamples) {
        let Shard { rank, world_size, ref vocab, .. } = self.shard;
        let parts = (Sample::parts(self.model.vocab as usize) / world_size).max(1);
        let [request_words, result_words] =
            [size_of::<SampleRequest>(), size_of::<SampleResult>()].map(|bytes| bytes / 4);
        // These lie alike in every step, so that the next step can take its tokens from them.
        let rank_words = self.limits.sequences as usize * parts * result_words;
        let results = views.tensor(Buffer::SampleResults, world_size, rank_words, U32);
        // The ops that may follow on the logits need room for a row's token bitmask, or for its best tokens.
        views.scratch(Buffer::Partial, LEAST_LOGITS_SCRATCH.max(Bytes(4) * width(vocab).div_ceil(32)));
        let sample = Sample {
            logits: views.tensor(Buffer::Projected, rows, width(vocab) as usize, F32),
            first_token: vocab.start as u32,
            requests: views.tensor(Buffer::SampleRequests, rows, request_words, U32),
            results: Tensor { rows: rows * parts, columns: result_words, ..results.part(rank..rank + 1) },
        };
        (sample, GatheredSamples { results, parts })
    }

    /// The keys and values of one block, in one layer.
    fn page_bytes(&self) -> Bytes {
        self.model.kv_cache_dtype.bytes() * 2 * BLOCK_TOKENS * width(&self.shard.kv_heads) * self.model.head_dim
    }
}
