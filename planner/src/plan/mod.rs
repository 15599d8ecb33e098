//! A model laid out over its ranks.

mod host_memory;
mod spare;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwright_ops::{BLOCK_TOKENS, Bytes};

use crate::config::ModelConfig;
use crate::gpu::Gpu;
use crate::graphs;
use crate::layout::{
    ExpertPlacement, KvCacheGroup, KvCacheSpec, RankLayout, Retention, Shard, Stage, StepLimits, partition,
};
use crate::lora::LoraConfig;
use crate::request::{Limits, step_tokens};
use crate::search::last_that;
use crate::speculation::SpeculativeConfig;
use crate::task::Task;

/// For the CUDA context, kernels and cuBLAS.
const RESERVE_ALONE: Bytes = Bytes::mib(768);
/// NCCL's communicators and their buffers come on top: one among the shards, and one along the pipeline.
pub(crate) const RESERVE_SHARDED: Bytes = Bytes::mib(2048);
/// Host memory has no fraction to fill, so the cache holds this many contexts unless more are asked for.
const CPU_CONTEXTS: u64 = 4;
/// An encoder-decoder model's context is short, and each of its requests has several beams.
const CPU_CONTEXTS_WITH_ENCODER: u64 = 8;
/// The prefix cache wants a state for each sequence of a batch, and at least this many.
const FEW_SNAPSHOTS: u64 = 16;
/// Block ids and offsets into the block tables are 32-bit.
const MAX_BLOCKS: u64 = u32::MAX as u64;

/// How one rank's budget is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankMemory {
    #[serde(rename = "weightBytes")]
    pub weights: Bytes,
    /// The part of `weights` that is the slots of LoRA adapters.
    #[serde(rename = "loraBytes", skip_serializing_if = "is_nothing")]
    pub lora: Bytes,
    /// The part of `weights` that is the draft model's, or the draft head's.
    #[serde(rename = "draftWeightBytes", skip_serializing_if = "is_nothing")]
    pub draft_weights: Bytes,
    #[serde(rename = "kvCacheBytes")]
    pub kv_cache: Bytes,
    /// The part of `kv_cache` that holds the states of recurrent layers.
    #[serde(rename = "recurrentStateBytes", skip_serializing_if = "is_nothing")]
    pub recurrent_state: Bytes,
    /// The part of `kv_cache` that is the draft's, with any states of its own.
    #[serde(rename = "draftKvCacheBytes", skip_serializing_if = "is_nothing")]
    pub draft_kv_cache: Bytes,
    #[serde(rename = "workspaceBytes")]
    pub workspace: Bytes,
    /// Left outside the arena, for the CUDA context, libraries and graphs.
    #[serde(rename = "reserveBytes")]
    pub reserve: Bytes,
    #[serde(rename = "budgetBytes")]
    pub budget: Bytes,
}

fn is_nothing(bytes: &Bytes) -> bool {
    bytes.0 == 0
}

impl RankMemory {
    pub fn total(&self) -> Bytes {
        self.weights + self.kv_cache + self.workspace + self.reserve
    }
}

/// What one GPU offers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuBudget {
    budget: Bytes,
    reserve: Bytes,
}

/// How a model is divided: into pipeline stages, one on each node, and each of those into shards.
#[derive(Clone, Debug)]
pub(crate) struct Split {
    pub stages: Vec<Stage>,
    pub shards: u32,
}

impl Split {
    pub fn new(model: &Arc<ModelConfig>, nodes: u32, shards: u32) -> Self {
        Self { stages: partition(model, nodes as usize), shards }
    }
}

/// A model laid out over its ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    model: Arc<ModelConfig>,
    pub(crate) limits: Limits,
    /// Stage after stage.
    ranks: Vec<RankLayout>,
    /// One for each rank on GPUs; none on the CPU.
    pub(crate) budgets: Vec<GpuBudget>,
}

impl Plan {
    pub(crate) fn on_cpu(model: &ModelConfig, limits: Limits, nodes: u32, shards: u32) -> Self {
        let model = Arc::new(model.over_nodes(nodes));
        let split = Split::new(&model, nodes, shards);
        let plans = ExpertPlacement::candidates(&model, shards)
            .iter()
            .map(|each| Self::placed_on_cpu(&model, limits, &split, *each));
        plans.min_by_key(Self::host_memory).expect("the experts have a placement")
    }

    fn placed_on_cpu(model: &Arc<ModelConfig>, limits: Limits, split: &Split, placement: ExpertPlacement) -> Self {
        let with =
            |retention| Self::new(model, limits, split, Vec::new(), retention, placement).with_snapshots(FEW_SNAPSHOTS);
        let least = if model.has_encoder() { CPU_CONTEXTS_WITH_ENCODER } else { CPU_CONTEXTS };
        let (contexts, each) = (limits.concurrent_sequences.max(least), limits.blocks_per_sequence());
        let uniform = with(Retention::Everything);
        let blocks = uniform.blocks_for(contexts * each);
        let uniform = uniform.with_blocks(blocks);
        if model.has_encoder() {
            return uniform;
        }
        let hybrid = with(Retention::Windows);
        // A batch of short sequences needs a window for each, so there is room for that too.
        let in_group = |group: &KvCacheGroup| {
            let windows = contexts.max(limits.batch_sequences) * group.kept_blocks(each as usize) as u64;
            (contexts * each).min(windows + limits.batch_tokens.div_ceil(BLOCK_TOKENS))
        };
        let wanted = hybrid.blocks_for(contexts * each)..=hybrid.kv_spec().groups.iter().map(in_group).sum();
        // Groups are padded, but must not take more memory than keeping every token does.
        let blocks =
            last_that(wanted, |blocks| hybrid.clone().with_blocks(blocks).host_memory() <= uniform.host_memory());
        blocks.map_or(uniform, |blocks| hybrid.with_blocks(blocks))
    }

    /// The least that the request needs on these GPUs, whether or not it [fits](Self::fits).
    pub(crate) fn on_gpus(model: &ModelConfig, limits: Limits, nodes: u32, shards: u32, gpu: &Gpu) -> Self {
        let model = Arc::new(model.over_nodes(nodes));
        let split = Split::new(&model, nodes, shards);
        let libraries = if nodes * shards == 1 { RESERVE_ALONE } else { RESERVE_SHARDED };
        let reserve = graphs::memory(&model, &limits, &split.stages) + libraries;
        let budget = GpuBudget { budget: gpu.memory.share(limits.fraction), reserve };
        Self::least(&model, limits, &split, vec![budget; (nodes * shards) as usize])
    }

    fn least(model: &Arc<ModelConfig>, limits: Limits, split: &Split, budgets: Vec<GpuBudget>) -> Self {
        let placed = |placement: &ExpertPlacement| Self::least_placed(model, limits, split, &budgets, *placement);
        let plans = ExpertPlacement::candidates(model, split.shards).iter().map(placed);
        // The first that fits, or else the smallest.
        let excess = |plan: &Self| if plan.fits() { Bytes(0) } else { plan.tightest_rank().total() };
        plans.min_by_key(excess).expect("the experts have a placement")
    }

    fn least_placed(
        model: &Arc<ModelConfig>,
        limits: Limits,
        split: &Split,
        budgets: &[GpuBudget],
        placement: ExpertPlacement,
    ) -> Self {
        let with = |retention| Self::new(model, limits, split, budgets.to_vec(), retention, placement);
        let hybrid = with(Retention::Windows);
        if !hybrid.frees_blocks() || hybrid.fits() {
            return hybrid;
        }
        // If the context is barely longer than the window, padding the groups can cost more than freeing saves.
        let uniform = with(Retention::Everything);
        if uniform.tightest_rank().total() < hybrid.tightest_rank().total() { uniform } else { hybrid }
    }

    /// With the smallest cache that the request allows.
    pub(crate) fn new(
        model: &Arc<ModelConfig>,
        limits: Limits,
        split: &Split,
        budgets: Vec<GpuBudget>,
        retention: Retention,
        placement: ExpertPlacement,
    ) -> Self {
        let Limits { on_gpu, batch_tokens, batch_sequences, context, .. } = limits;
        let tokens = step_tokens(model, batch_tokens, context);
        let sequences = model.step_rows(batch_sequences, tokens);
        let (step, shards) = (StepLimits { on_gpu, tokens, sequences, context }, split.shards);
        let ranks = split.stages.iter().flat_map(|stage| {
            let kv_spec = Arc::new(KvCacheSpec::new(model, shards, stage, retention, context));
            let layout = move |shard| RankLayout::new(model, step, &kv_spec, stage.clone(), shard);
            (0..shards).map(|rank| Shard::new(model, rank, shards, placement)).map(layout)
        });
        let plan = Self { model: model.clone(), limits, ranks: ranks.collect(), budgets };
        let blocks = plan.needed_blocks();
        plan.with_blocks(blocks).with_snapshots(1)
    }

    /// With room for the state of each sequence of a batch and of one's draft tokens, and for so many in the prefix cache.
    pub(crate) fn with_snapshots(mut self, snapshots: u64) -> Self {
        let running = self.limits.batch_sequences + self.model.speculative_tokens();
        let slots = self.model.recurrent_heads().map_or(0, |_| running + snapshots);
        self.ranks.iter_mut().for_each(|rank| rank.resize_caches(slots, rank.kv_blocks));
        self
    }

    fn split(&self) -> Split {
        Split { stages: self.stages().map(|ranks| ranks[0].stage.clone()).collect(), shards: self.shards() }
    }

    pub(crate) fn stages(&self) -> impl Iterator<Item = &[RankLayout]> {
        self.ranks.chunks(self.shards() as usize)
    }

    /// What one node allocates: the same plan, with only the ranks of that stage. It cannot be refitted.
    #[doc(hidden)]
    pub fn of_stage(&self, stage: usize) -> Self {
        let shards = self.shards() as usize;
        let ranks = self.ranks.iter().skip(stage * shards).take(shards).cloned().collect();
        let budgets = self.budgets.iter().skip(stage * shards).take(shards).copied().collect();
        Self { model: self.model.clone(), limits: self.limits, ranks, budgets }
    }

    pub(crate) fn placement(&self) -> ExpertPlacement {
        self.ranks[0].shard.placement
    }

    fn kv_spec(&self) -> &KvCacheSpec {
        &self.ranks[0].kv_spec
    }

    /// Whether some layers keep only their sliding window.
    pub(crate) fn frees_blocks(&self) -> bool {
        self.kv_spec().groups.iter().any(|group| *group != KvCacheGroup::Full)
    }

    pub(crate) fn blocks_per_group(&self) -> u64 {
        self.kv_blocks() / self.kv_spec().groups.len().max(1) as u64
    }

    fn blocks_for(&self, token_blocks: u64) -> u64 {
        self.kv_spec().blocks_for(token_blocks, self.limits.blocks_per_sequence(), self.limits.batch_tokens)
    }

    fn needed_blocks(&self) -> u64 {
        self.blocks_for(self.limits.blocks_per_sequence() * self.limits.concurrent_sequences)
    }

    pub(crate) fn with_blocks(mut self, blocks: u64) -> Self {
        self.ranks.iter_mut().for_each(|rank| rank.resize_caches(rank.state_slots, blocks));
        self
    }

    pub(crate) fn with_limits(&self, limits: Limits) -> Self {
        Self::least(&self.model, limits, &self.split(), self.budgets.clone())
    }

    pub(crate) fn fits(&self) -> bool {
        let (rows, tokens) = (self.max_batch_rows(), self.limits.batch_tokens);
        let table_entries = self.kv_spec().table_entries(self.limits.blocks_per_sequence(), rows, tokens);
        self.kv_blocks().max(table_entries) <= MAX_BLOCKS
            && self.memory().all(|rank| rank.total() <= rank.budget && rank.total() < Bytes(u64::MAX))
    }

    /// The recurrent state of one sequence, on the rank that has the most.
    pub(crate) fn slot_bytes(&self) -> Bytes {
        self.ranks.iter().map(RankLayout::slot_bytes).fold(Bytes(0), Bytes::max)
    }

    /// The same plan, with each rank's `(budget, reserve)` as measured on its GPU. The cache may grow or shrink.
    /// A step or a batch that was enlarged may shrink too, but never grows, so a [rehearsal](Self::rehearsal) still covers it.
    ///
    /// # Errors
    /// The first rank that cannot hold the context and sequences that were asked for, with what it needs.
    pub fn refit(&self, measured: impl Fn(usize) -> (Bytes, Bytes)) -> Result<Self, (usize, RankMemory)> {
        let budgets =
            (0..self.ranks.len()).map(measured).map(|(budget, reserve)| GpuBudget { budget, reserve }).collect();
        let least = Self::least(&self.model, self.least_limits(), &self.split(), budgets);
        let short = least.memory().enumerate().find(|(_, rank)| rank.total() > rank.budget);
        short.map_or_else(|| Ok(least.filled()), Err)
    }

    /// The smallest plan that [`refit`](Self::refit) could give with the same batch, and so the same graphs.
    pub fn with_least_cache(&self) -> Self {
        self.with_limits(Limits { batch_sequences: self.limits.batch_sequences, ..self.least_limits() })
    }

    fn least_limits(&self) -> Limits {
        Limits {
            context: self.limits.least_context,
            // With an encoder, a longer context would enlarge the step.
            longest_context: if self.model.has_encoder() { self.limits.context } else { self.limits.longest_context },
            batch_tokens: self.limits.least_batch_tokens,
            most_batch_tokens: self.limits.batch_tokens,
            batch_sequences: self.limits.least_batch_sequences,
            most_batch_sequences: self.limits.batch_sequences,
            ..self.limits
        }
    }

    /// A plan with one layer of each kind and the same step shapes, to warm the libraries before the arena is taken.
    /// It is a single stage, so that each node rehearses by itself.
    pub fn rehearsal(&self) -> Self {
        let model = Arc::new(self.model.with_one_layer_of_each_kind());
        let (split, budgets) = (Split::new(&model, 1, self.shards()), self.of_stage(0).budgets);
        let plan = Self::new(&model, self.limits, &split, budgets, Retention::Everything, self.placement());
        let each = self.max_batch_tokens().div_ceil(BLOCK_TOKENS) + self.max_batch_rows();
        let blocks = (each * plan.kv_spec().tables_per_sequence() as u64).min(self.blocks_per_group());
        plan.with_blocks(blocks)
    }

    pub fn model(&self) -> &ModelConfig {
        &self.model
    }

    /// Those of each stage in turn.
    pub fn ranks(&self) -> &[RankLayout] {
        &self.ranks
    }

    pub fn is_on_gpus(&self) -> bool {
        self.limits.on_gpu
    }

    pub fn task(&self) -> Task {
        self.model.task
    }

    /// None if it has no room for adapters.
    pub fn lora(&self) -> Option<LoraConfig> {
        self.model.lora
    }

    /// The tensor-parallel size: the ranks on each node.
    pub fn shards(&self) -> u32 {
        self.ranks[0].shard.world_size as u32
    }

    /// The pipeline-parallel size: each node holds one stage.
    pub fn nodes(&self) -> u32 {
        self.ranks[0].stage.count as u32
    }

    pub fn memory_fraction(&self) -> f64 {
        self.limits.fraction
    }

    /// For an encoder-decoder model, this limits the input and the output separately.
    pub fn max_context_tokens(&self) -> u64 {
        self.limits.context
    }

    pub fn min_concurrent_sequences(&self) -> u64 {
        self.limits.concurrent_sequences
    }

    pub fn max_batch_tokens(&self) -> u64 {
        self.ranks[0].limits.tokens
    }

    pub fn max_batch_sequences(&self) -> u64 {
        self.limits.batch_sequences
    }

    /// The rows of logits that a step can have: one for each sequence, and the rest for draft tokens.
    #[doc(hidden)]
    pub fn max_batch_rows(&self) -> u64 {
        self.ranks[0].limits.sequences
    }

    /// None if it was not asked for, or if the plan has several nodes.
    pub fn speculation(&self) -> Option<SpeculativeConfig> {
        self.model.speculation()
    }

    /// The batch sizes that get a CUDA graph, in ascending order. The CPU has none.
    pub fn graph_sizes(&self) -> Vec<u64> {
        graphs::sizes(&self.model, self.limits.on_gpu, self.max_batch_rows())
    }

    /// The part of each rank's reserve that is for its graphs.
    pub fn graph_memory(&self) -> Bytes {
        graphs::memory(&self.model, &self.limits, &self.split().stages)
    }

    /// The blocks in the pool that all KV cache groups share.
    pub fn kv_blocks(&self) -> u64 {
        self.ranks[0].kv_blocks
    }

    /// How many recurrent states there is room for: one for each sequence of a step, and the rest for the prefix cache.
    /// Zero if the model has none.
    #[doc(hidden)]
    pub fn state_slots(&self) -> u64 {
        self.ranks[0].state_slots
    }

    /// The tokens that the cache holds, in sequences of the whole context. If some layers slide, it holds fewer in
    /// shorter ones. An encoder-decoder model's cache also holds as many tokens of input.
    pub fn kv_cache_tokens(&self) -> u64 {
        let most = self.kv_blocks().saturating_mul(self.limits.blocks_per_sequence()).min(u64::MAX >> 16);
        last_that(0..=most, |token_blocks| self.blocks_for(token_blocks) <= self.kv_blocks()).unwrap_or(0)
            * BLOCK_TOKENS
    }

    /// How many sequences of the whole context the cache holds at once.
    pub fn full_sequences(&self) -> u64 {
        self.kv_cache_tokens() / BLOCK_TOKENS / self.limits.blocks_per_sequence()
    }

    /// Each rank's memory. On the CPU, the budget is the arena itself.
    pub fn memory(&self) -> impl Iterator<Item = RankMemory> + '_ {
        self.ranks.iter().enumerate().map(|(index, rank)| {
            let on_cpu = GpuBudget { budget: rank.arena_bytes(), reserve: Bytes(0) };
            let GpuBudget { budget, reserve } = self.budgets.get(index).copied().unwrap_or(on_cpu);
            let (draft_weights, draft_kv_cache) =
                rank.draft().map(|draft| (draft.weights.bytes(), draft.cache_bytes())).unwrap_or_default();
            let (lora, weights) = (rank.lora.bytes(), rank.weights.bytes() + rank.lora.bytes() + draft_weights);
            let (recurrent_state, kv_cache) =
                (rank.slot_bytes() * rank.state_slots, rank.cache_bytes() + draft_kv_cache);
            let workspace = rank.states_start - weights;
            RankMemory {
                weights,
                lora,
                draft_weights,
                kv_cache,
                recurrent_state,
                draft_kv_cache,
                workspace,
                reserve,
                budget,
            }
        })
    }

    /// The rank that needs the most.
    pub fn tightest_rank(&self) -> RankMemory {
        self.memory().max_by_key(RankMemory::total).expect("a plan has at least one rank")
    }
}
