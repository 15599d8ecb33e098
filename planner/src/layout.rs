//! The byte layout of one rank's arena: weights, then workspace, then the KV cache.

use crate::request::Limits;
use crate::shard::width;
use crate::{
    BLOCK_TOKENS, Bytes, Dtype, ModelConfig, ROUTING_LISTS, Region, SAMPLE_PARTS, SAMPLE_RECORD_BYTES, Shard, Weights,
};

/// Attention has room for about this many partial results, which fills the largest GPU a few times over.
const ATTENTION_PIECES: u64 = 2048;
/// What cuBLAS asks of its operands and its workspace.
const ALIGNMENT: u64 = 256;
/// NVIDIA's recommendation for Hopper, the largest of any architecture.
const BLAS_WORKSPACE: Bytes = Bytes::mib(32);
/// Room for the 2048 best tokens of one row of logits.
const LEAST_SCRATCH: Bytes = Bytes(16 << 10);
/// A larger matrix is widened a part at a time, each still large enough to fill a GPU.
const MOST_WIDENED: Bytes = Bytes::mib(128);
const WORD: Bytes = Bytes(4);

/// Hands out consecutive, aligned regions.
pub(crate) struct Cursor(Bytes);

impl Cursor {
    pub fn at(position: Bytes) -> Self {
        Self(position)
    }

    pub fn position(&self) -> Bytes {
        self.0
    }

    pub fn take(&mut self, bytes: Bytes) -> Region {
        let region = Region { offset: self.0.0, bytes: bytes.0 };
        self.0 = Bytes(region.end().div_ceil(ALIGNMENT)) * ALIGNMENT;
        region
    }
}

/// Every buffer that a step uses, sized for the largest step.
///
/// The operands of matrix products are 16-bit on a GPU and f32 on the CPU.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workspace {
    /// RoPE's radians per position; f32.
    pub frequencies: Region,
    /// The same for the sliding layers.
    pub sliding_frequencies: Region,
    /// The step's token ids, positions, block tables and sampled rows; u32.
    pub inputs: Region,
    /// The residual stream; f32.
    pub residual: Region,
    /// This rank's share of a sublayer's output, which the ranks sum; f32, or operands in a large step.
    /// During attention, it may hold that one's partial results. Between passes, the operands of the ops on logits.
    pub partial: Region,
    /// The normalised residual; an operand.
    pub normed: Region,
    /// QKV, then gate and up, and at the end the logits of as many rows as a step has sequences; f32.
    /// The router's scores and the experts' outputs pass through it too.
    pub projected: Region,
    /// The output of attention or of the activation; an operand.
    pub mixed: Region,
    /// The lists of attention's work, and its partial results unless `partial` has more room.
    pub attention: Region,
    /// Each chosen expert's share of its token; f32.
    pub shares: Region,
    /// The [`ROUTING_LISTS`]; u32.
    pub routing: Region,
    pub sample_requests: Region,
    pub sample_results: Region,
    /// Where the copy collective receives its peers' data; f32.
    pub exchange: Region,
    pub blas: Region,
    /// Quantised weights at 16 bits, while cuBLAS multiplies a large batch by them.
    pub widened: Region,
}

impl Workspace {
    fn new(cursor: &mut Cursor, model: &ModelConfig, weights: &Weights, limits: &Limits, shards: u32) -> Self {
        let Limits { batch_tokens: tokens, batch_sequences: sequences, context, on_gpu, .. } = *limits;
        let layer = weights.layer(0);
        let operand = if on_gpu { Bytes(Dtype::BYTES) } else { WORD };
        let stream = WORD * tokens * model.hidden;
        // A token has a row for each expert that it chooses.
        let (experts, chosen) = model.experts.map_or((0, 0), |experts| (experts.count, experts.chosen));
        let (gate_up, activated) = (2 * layer.down.columns * chosen.max(1), layer.down.columns * chosen.max(1));
        let projections = WORD * tokens * layer.qkv.rows.max(gate_up).max(experts).max(chosen * model.hidden);
        let logits = WORD * sequences * weights.head.rows;
        let partial_attention = WORD * (model.heads / model.kv_heads) * (model.head_dim + 8);
        let dense = [layer.qkv, layer.attention_output, layer.gate_up, layer.down, weights.head]
            .into_iter()
            .filter(|matrix| on_gpu && matrix.packing.is_some() && matrix.experts == 1);
        let widened = dense.map(|matrix| Bytes(Dtype::BYTES) * matrix.rows * matrix.columns).max().unwrap_or(Bytes(0));
        // Each peer's segment is rounded up to a whole element.
        let exchange = if shards > 1 { stream + WORD * shards.into() } else { Bytes(0) };
        Self {
            frequencies: cursor.take(WORD * (model.head_dim / 2)),
            sliding_frequencies: cursor.take(WORD * (model.head_dim / 2)),
            inputs: cursor.take(WORD * (3 * tokens + sequences * (1 + context.div_ceil(BLOCK_TOKENS)))),
            residual: cursor.take(stream),
            partial: cursor.take(stream.max(WORD * weights.head.rows.div_ceil(32)).max(LEAST_SCRATCH)),
            normed: cursor.take(operand * tokens * model.hidden),
            projected: cursor.take(projections.max(logits)),
            mixed: cursor.take(operand * tokens * layer.attention_output.columns.max(activated)),
            attention: cursor.take(if on_gpu { partial_attention * ATTENTION_PIECES } else { Bytes(0) }),
            shares: cursor.take(WORD * tokens * chosen),
            routing: cursor.take(WORD * tokens * chosen * ROUTING_LISTS),
            sample_requests: cursor.take(Bytes(SAMPLE_RECORD_BYTES) * sequences),
            sample_results: cursor.take(Bytes(SAMPLE_RECORD_BYTES) * SAMPLE_PARTS.max(shards.into()) * sequences),
            exchange: cursor.take(exchange),
            blas: cursor.take(if on_gpu { BLAS_WORKSPACE } else { Bytes(0) }),
            widened: cursor.take(widened.min(MOST_WIDENED)),
        }
    }
}

/// All that one rank keeps on its device.
#[derive(Clone, Debug, PartialEq)]
pub struct RankLayout {
    pub shard: Shard,
    pub weights: Weights,
    pub workspace: Workspace,
    pub(crate) kv_start: Bytes,
    pub(crate) kv_blocks: u64,
    /// The keys and values of one block, in one layer.
    layer_block_bytes: Bytes,
    layers: u64,
}

impl RankLayout {
    /// The layout with an empty KV cache, whose size depends on what all the ranks have left.
    pub(crate) fn new(model: &ModelConfig, limits: &Limits, rank: u32, shards: u32) -> Self {
        let shard = Shard::new(model, rank, shards);
        let weights = Weights::new(model, &shard);
        let mut cursor = Cursor::at(weights.bytes());
        let workspace = Workspace::new(&mut cursor, model, &weights, limits, shards);
        let layer_block_bytes =
            model.kv_cache_dtype.bytes() * 2 * BLOCK_TOKENS * width(&shard.kv_heads) * model.head_dim;
        let kv_start = cursor.position();
        Self { shard, weights, workspace, kv_start, kv_blocks: 0, layer_block_bytes, layers: model.layers }
    }

    /// One layer's cache: blocks, each with the keys and values of every KV head of this rank.
    pub fn kv_cache(&self, layer: u64) -> Region {
        let bytes = self.layer_block_bytes * self.kv_blocks;
        Region { offset: (self.kv_start + bytes * layer).0, bytes: bytes.0 }
    }

    pub fn arena_bytes(&self) -> Bytes {
        self.kv_start + self.block_bytes() * self.kv_blocks
    }

    pub(crate) fn block_bytes(&self) -> Bytes {
        self.layer_block_bytes * self.layers
    }
}
