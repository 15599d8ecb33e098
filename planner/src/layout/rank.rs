//! One rank's arena: weights, then LoRA slots, then workspace, then recurrent states, then the KV cache.
//!
//! A draft's weights come before the workspace, and its states and its KV cache at the end.

use std::sync::Arc;

use shardwright_ops::Element::{F32, Half, U32};
use shardwright_ops::{
    BLOCK_TOKENS, Bytes, Element, GatheredSamples, Heads, LoraTile, Mixers, Precision, Result, Sample, SampleRequest,
    SampleResult, Tensor,
};

use super::kv_cache::{KvCacheGroup, KvCacheSpec};
use super::lora::{LoraSlice, LoraSlots};
use super::shard::{Shard, width};
use super::stage::Stage;
use super::weights::Weights;
use super::workspace::{Buffer, Views, Workspace};
use crate::config::ModelConfig;
use crate::pooler::Pooling;
use crate::spec::Mixer;
use crate::task::Task;

/// Room for the 2048 best tokens of one row of logits.
const LEAST_LOGITS_SCRATCH: Bytes = Bytes(16 << 10);

/// All that one rank keeps on its device.
#[derive(Clone, Debug, PartialEq)]
pub struct RankLayout {
    pub stage: Stage,
    pub shard: Shard,
    pub weights: Weights,
    pub lora: LoraSlots,
    pub workspace: Workspace,
    pub(crate) model: Arc<ModelConfig>,
    pub(crate) limits: StepLimits,
    pub(crate) kv_spec: Arc<KvCacheSpec>,
    pub(crate) states_start: Bytes,
    /// The elements in a row of each of the KV cache's tensors.
    pub(crate) kv_row: usize,
    /// The numbers of the stage's layers that keep a state, in order.
    pub(crate) recurrent_layers: Vec<usize>,
    pub state_slots: u64,
    pub(crate) kv_blocks: u64,
    pub(super) draft: Option<Box<RankLayout>>,
    /// Only a draft has these: the embedding and the LM head of the model that it drafts for.
    pub(super) target_vocabulary: Option<[Tensor; 2]>,
}

/// The largest step, and where it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StepLimits {
    pub on_gpu: bool,
    pub tokens: u64,
    /// A draft token counts as one.
    pub sequences: u64,
    pub context: u64,
}

/// The sizes of one step, which are all that its ops depend on.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BatchShape {
    pub tokens: usize,
    pub sequences: usize,
    /// The tokens at the start that are each the only one of their sequence. A draft token counts as a sequence.
    pub decodes: usize,
    /// The tokens that get a row of logits, or the sequences that are pooled.
    pub logits: usize,
    /// The step takes whole inputs through the encoder.
    pub is_encoder: bool,
    /// Some of its sequences have an adapter.
    pub has_lora: bool,
}

impl BatchShape {
    /// One token in and one out, for each sequence.
    pub fn decode(sequences: usize) -> Self {
        Self { sequences, decodes: sequences, ..Self::prefill(sequences, sequences) }
    }

    pub fn prefill(tokens: usize, logits: usize) -> Self {
        Self { tokens, sequences: logits.max(1), decodes: 0, logits, is_encoder: false, has_lora: false }
    }

    pub fn is_decode(self) -> bool {
        self == Self { has_lora: self.has_lora, ..Self::decode(self.tokens) }
    }
}

/// A step's lists on the device. They lie end to end in this order, so that one copy uploads them.
#[derive(Clone, Debug)]
pub struct Inputs {
    /// `[tokens]`
    pub token_ids: Tensor,
    /// `[tokens]`
    pub positions: Tensor,
    /// `[tokens]` for each KV cache group, and then for cross-attention: where the token's block table starts in
    /// `block_tables`. A step of the encoder has one list.
    pub table_starts: Vec<Tensor>,
    /// `[tokens]`, if the model has an encoder: the length of the token's input to that.
    pub key_counts: Tensor,
    /// `[tokens]`, in a step of the encoder.
    pub token_types: Tensor,
    /// `[tokens]`, if there is a [padding token](RankLayout::padding_token): the rows of the table of positions.
    pub position_ids: Tensor,
    /// `[tokens]`, for a draft head: the token's row of [`Buffer::HiddenStates`].
    pub hidden_rows: Tensor,
    /// `[sequences + 1]` and `[sequences]`, if the model has recurrent layers, as in `StateSlots`.
    pub sequence_starts: Tensor,
    pub state_slots: Tensor,
    /// `[logits]`: the tokens that get logits. In a step of the encoder, a start and an end for each pooled output.
    pub logits_indices: Tensor,
    pub block_tables: Tensor,
}

/// What a step takes from the pipeline stage before, and gives to the next: the residual stream, and any inputs for
/// each layer.
///
/// Each is `[shards, columns]`, f32. A rank sends only its own row, and the next stage all-gathers them, so that the
/// network carries each value once.
#[derive(Clone, Debug, Default)]
pub struct IntermediateTensors {
    pub received: Vec<Tensor>,
    pub sent: Vec<Tensor>,
}

impl RankLayout {
    pub fn arena_bytes(&self) -> Bytes {
        self.draft.as_deref().unwrap_or(self).caches_end()
    }

    pub(super) fn caches_end(&self) -> Bytes {
        self.kv_start() + self.block_bytes() * self.stored_blocks()
    }

    /// Of its recurrent states and its KV cache.
    pub(crate) fn cache_bytes(&self) -> Bytes {
        self.slot_bytes() * self.state_slots + self.block_bytes() * self.stored_blocks()
    }

    /// The slots for adapters, if any.
    pub fn max_loras(&self) -> usize {
        self.model.lora.map_or(0, |lora| lora.max_loras as usize)
    }

    /// Each module that an adapter may change, once or in several parts. None if the plan has no room for adapters.
    pub fn lora_slices(&self) -> impl Iterator<Item = LoraSlice> {
        self.lora.slices(&self.weights)
    }

    /// The size of the whole vocabulary.
    pub fn vocab(&self) -> usize {
        self.model.vocab as usize
    }

    pub fn mixers(&self) -> Mixers {
        let mut all = self.model.spec.layer_kinds().filter_map(|layer| self.heads_of(&layer.mixer));
        let first = all.next();
        let recurrent = self.model.recurrent_heads().map(|heads| self.shard.recurrent_heads(heads));
        Mixers { attention: [first, all.find(|other| Some(*other) != first)], recurrent }
    }

    pub(super) fn heads_of(&self, mixer: &Mixer) -> Option<Heads> {
        self.shard.heads_of(&self.model, mixer)
    }

    /// Whether some layers keep a state for each sequence, in any stage.
    pub fn is_recurrent(&self) -> bool {
        self.model.recurrent_heads().is_some()
    }

    /// The convolutions' states, and the scans'. Each is `[recurrent layers × slots, floats]`, so that one launch can
    /// copy a slot in all layers.
    pub fn state_tensors(&self) -> [Tensor; 2] {
        let ([conv, scan], rows) = (self.state_floats(), self.recurrent_layers.len() as u64 * self.state_slots);
        [(0, conv), (conv, scan)].map(|(floats_before, columns)| Tensor {
            offset: (self.states_start + Bytes(4) * floats_before * rows).0,
            rows: rows as usize,
            columns: columns as usize,
            element: F32,
            packing: None,
        })
    }

    /// Those of the convolution and of the scan, in one recurrent layer.
    pub(super) fn states_of(&self, layer: usize) -> [Tensor; 2] {
        let (before, slots) = (self.recurrent_layers.partition_point(|each| *each < layer), self.state_slots as usize);
        self.state_tensors().map(|states| states.part(before * slots..(before + 1) * slots))
    }

    fn state_floats(&self) -> [u64; 2] {
        let heads = self.model.recurrent_heads().map(|heads| self.shard.recurrent_heads(heads));
        heads.map_or([0; 2], |heads| [heads.conv_state() as u64, heads.scan_state() as u64])
    }

    /// The recurrent state of one sequence, in all layers.
    pub(crate) fn slot_bytes(&self) -> Bytes {
        Bytes(4) * self.state_floats().iter().sum::<u64>() * self.recurrent_layers.len() as u64
    }

    pub(crate) fn kv_start(&self) -> Bytes {
        self.states_start + self.slot_bytes() * self.state_slots
    }

    /// Those of the pool, and the spare one.
    pub(crate) fn stored_blocks(&self) -> u64 {
        self.kv_blocks + u64::from(self.is_recurrent())
    }

    /// A block that no sequence is given. A recurrent model's padding writes its keys there.
    pub fn spare_block(&self) -> Option<u32> {
        self.is_recurrent().then_some(self.kv_blocks as u32)
    }

    /// A sequence has a block table for each.
    pub fn kv_cache_groups(&self) -> &[KvCacheGroup] {
        &self.kv_spec.groups
    }

    /// Each is `[blocks, elements]`. A block is the same row of every one.
    pub fn kv_cache_tensors(&self) -> impl Iterator<Item = Tensor> {
        (0..self.kv_spec.tensors).map(|place| self.kv_cache_tensor(place))
    }

    /// Whether its decoder attends to an encoder's output.
    pub fn has_cross_attention(&self) -> bool {
        self.kv_spec.has_cross
    }

    /// None if the model generates.
    pub fn pooling(&self) -> Option<Pooling> {
        (self.model.task != Task::Generate).then(|| self.model.pooling())
    }

    /// Where a step leaves the embedding, or the score, of so many sequences.
    pub fn pooled(&self, sequences: usize) -> Result<Tensor> {
        let width = if self.model.task == Task::Rerank { 1 } else { self.model.hidden as usize };
        Tensor::new(self.workspace.region(Buffer::Projected), sequences, width, F32)
    }

    pub fn inputs(&self, shape: BatchShape) -> Result<Inputs> {
        let views = self.workspace.views();
        let inputs = self.inputs_in(&views, shape);
        views.check().map(|()| inputs)
    }

    /// The lists of [`LoraTile`]s for a step's tokens, and for its logits.
    pub fn lora_tiles(&self, shape: BatchShape) -> Result<[Tensor; 2]> {
        let views = self.workspace.views();
        let tiles = self.lora_tiles_in(&views, shape);
        views.check().map(|()| tiles)
    }

    /// The op that samples the first `rows` of the logits, and where all ranks' results are gathered.
    pub fn sampler(&self, rows: usize) -> Result<(Sample, GatheredSamples)> {
        let views = self.workspace.views();
        let sampler = self.sampler_in(&views, rows);
        views.check().map(|()| sampler)
    }

    /// The keys and values of one block, in all the layers of a group.
    pub(crate) fn block_bytes(&self) -> Bytes {
        self.row_bytes() * self.kv_spec.tensors
    }

    /// The format in which matrix products take their input.
    pub(super) fn activations(&self) -> Element {
        if self.limits.on_gpu { Half(self.model.dtype) } else { F32 }
    }

    pub(super) fn kv_cache_tensor(&self, place: u64) -> Tensor {
        Tensor {
            offset: (self.kv_start() + self.row_bytes() * self.stored_blocks() * place).0,
            rows: self.stored_blocks() as usize,
            columns: self.kv_row,
            element: Precision { kv_cache: self.model.kv_cache_dtype, ..self.model.dtype.into() }.kv_cache_element(),
            packing: None,
        }
    }

    /// A model that does not generate has no other kind of step.
    pub(super) fn encodes(&self, shape: BatchShape) -> bool {
        shape.is_encoder || self.pooling().is_some()
    }

    /// The token that takes up no position. It has row 0 of the table of positions, and position 0 has row 1.
    pub fn padding_token(&self) -> Option<u32> {
        let dimensions = &self.model.spec.dimensions;
        dimensions.skips_padding.then(|| (dimensions.first_position - 1) as u32)
    }

    /// The blocks that the inputs of one step of the encoder fill, at most.
    pub fn encoder_blocks(&self) -> u64 {
        let StepLimits { tokens, sequences, .. } = self.limits;
        (tokens + sequences * (BLOCK_TOKENS - 1)) / BLOCK_TOKENS
    }

    pub(super) fn inputs_in(&self, views: &Views, shape: BatchShape) -> Inputs {
        let (StepLimits { tokens, sequences, context, .. }, encodes) = (self.limits, self.encodes(shape));
        let (tables, table_entries) = match encodes {
            true => (1, self.encoder_blocks()),
            false => (
                self.kv_spec.tables_per_sequence(),
                self.kv_spec.table_entries(context.div_ceil(BLOCK_TOKENS), sequences, tokens)
                    + u64::from(self.is_recurrent()),
            ),
        };
        let mut used = 0;
        let mut list = |length: usize| {
            used += length;
            let so_far = views.tensor(Buffer::Inputs, used, 1, U32);
            Tensor { rows: 1, columns: length, ..so_far.part(used - length..used) }
        };
        Inputs {
            token_ids: list(shape.tokens),
            positions: list(shape.tokens),
            table_starts: (0..tables).map(|_| list(shape.tokens)).collect(),
            key_counts: list(if self.model.has_encoder() { shape.tokens } else { 0 }),
            token_types: list(if encodes { shape.tokens } else { 0 }),
            position_ids: list(if self.padding_token().is_some() { shape.tokens } else { 0 }),
            hidden_rows: list(if self.model.draft_head().is_some() { shape.tokens } else { 0 }),
            sequence_starts: list(if self.is_recurrent() { shape.sequences + 1 } else { 0 }),
            state_slots: list(if self.is_recurrent() { shape.sequences } else { 0 }),
            logits_indices: list(if encodes { 2 * shape.logits } else { shape.logits }),
            block_tables: list(table_entries as usize),
        }
    }

    pub(super) fn lora_tiles_in(&self, views: &Views, shape: BatchShape) -> [Tensor; 2] {
        let [of_tokens, of_logits] = [shape.tokens, shape.logits].map(|rows| LoraTile::most(rows, self.max_loras()));
        // Two tiles are a multiple of 16 bytes, so the second list is aligned too.
        let second = of_tokens.next_multiple_of(2);
        let both = views.tensor(Buffer::LoraTiles, second + of_logits, size_of::<LoraTile>() / 4, U32);
        [both.part(0..of_tokens), both.part(second..both.rows)]
    }

    pub(super) fn sampler_in(&self, views: &Views, rows: usize) -> (Sample, GatheredSamples) {
        let Shard { rank, world_size, .. } = self.shard;
        let vocab = &self.shard.part_of(self.model.scored_vocab());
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

    fn row_bytes(&self) -> Bytes {
        self.model.kv_cache_dtype.bytes() * self.kv_row as u64
    }
}
