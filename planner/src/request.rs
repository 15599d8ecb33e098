//! What the user asks of a plan.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use shardwright_ops::{BLOCK_TOKENS, KvCacheDtype};

use crate::config::ModelConfig;
use crate::quantization::Quantization;
use crate::task::Task;

pub const DEFAULT_MEMORY_FRACTION: f64 = 0.9;
/// The most nodes that one replica can span.
pub const MAX_NODES: u32 = 64;

/// With no context asked for, a plan must hold at least this much of the model's.
const DEFAULT_CONTEXT: u64 = 8192;
const MAX_BATCH_TOKENS: u64 = 1 << 20;
/// With this many tokens, multiplying by an expert takes longer than reading it, on any current GPU.
const TOKENS_PER_EXPERT: u64 = 512;
const LARGEST_DEFAULT_STEP: u64 = 8192;
const MAX_SEQUENCES: u64 = 1 << 16;

/// What the user asks for. What is unset is chosen by the planner.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// The tensor-parallel size.
    pub shards: Option<u32>,
    /// Caps all that the process holds on each GPU. The CPU has no use for it.
    pub memory_fraction: Option<f64>,
    pub max_context_tokens: Option<u64>,
    pub min_concurrent_sequences: Option<u64>,
    pub max_batch_tokens: Option<u64>,
    pub max_batch_sequences: Option<u64>,
    /// Unset, the weights keep the precision of the checkpoint.
    pub quantization: Option<Quantization>,
    pub kv_cache_dtype: KvCacheDtype,
}

/// A request that has been checked against the model, with its defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub on_gpu: bool,
    pub shards: Option<u32>,
    /// The bounds of the pipeline-parallel size.
    pub least_nodes: u32,
    pub most_nodes: u32,
    pub fraction: f64,
    pub context: u64,
    /// The bounds within which the context follows the memory. They are equal if one was asked for.
    pub least_context: u64,
    pub longest_context: u64,
    /// No context was asked for.
    pub context_is_open: bool,
    pub concurrent_sequences: u64,
    pub batch_tokens: u64,
    /// The bounds within which the step follows the memory. They differ only for the default of a model with experts.
    pub least_batch_tokens: u64,
    pub most_batch_tokens: u64,
    pub batch_sequences: u64,
    /// The bounds within which the batch follows the memory. They differ only for the default of a recurrent model,
    /// whose every sequence has a state.
    pub least_batch_sequences: u64,
    pub most_batch_sequences: u64,
    /// What was asked for, or else the default.
    pub wanted_batch_sequences: u64,
    /// It was asked for, whether or not the plan can do it.
    pub wants_speculation: bool,
}

impl Limits {
    /// The error says what is wrong with the request.
    pub fn new(
        request: &Request,
        nodes: RangeInclusive<u32>,
        model: &ModelConfig,
        on_gpu: bool,
    ) -> Result<Self, String> {
        let fraction = request.memory_fraction.unwrap_or(DEFAULT_MEMORY_FRACTION);
        if !(fraction > 0.0 && fraction <= 1.0) {
            return Err(format!("memoryFraction must be above 0 and at most 1, not {fraction}"));
        }
        within(
            "shards",
            request.shards.map(u64::from),
            model.max_shards().into(),
            match &model.draft {
                Some(draft) if draft.max_shards() == model.max_shards() => " (all that the draft model splits into)",
                _ => " (all that this model splits into)",
            },
        )?;
        let (least_nodes, most_nodes) = nodes.into_inner();
        within("maxNodes", Some(most_nodes.into()), MAX_NODES.into(), "")?;
        let most_nodes = most_nodes.min(model.max_stages() as u32);
        within("the pipeline-parallel size", Some(least_nodes.into()), most_nodes.into(), " for this model")?;
        within("maxContextTokens", request.max_context_tokens, model.max_positions, " (the model's own limit)")?;
        within("minConcurrentSequences", request.min_concurrent_sequences, MAX_SEQUENCES, "")?;
        within("batch.maxTokens", request.max_batch_tokens, MAX_BATCH_TOKENS, "")?;
        within("batch.maxSequences", request.max_batch_sequences, MAX_SEQUENCES, "")?;

        let (default_tokens, default_sequences) = match (on_gpu, model.task) {
            (true, Task::Generate) => (2048, 256),
            (true, _) => (8192, 1024),
            // Each beam is a sequence, and an encoder-decoder model usually searches.
            (false, Task::Generate) => (256, if model.is_encoder_decoder() { 128 } else { 32 }),
            (false, _) => (512, 256),
        };
        let batch_tokens = request.max_batch_tokens.unwrap_or(default_tokens);
        let for_experts = model
            .experts
            .filter(|_| on_gpu && request.max_batch_tokens.is_none())
            .map_or(0, |experts| (TOKENS_PER_EXPERT * experts.count / experts.chosen).next_power_of_two());
        let context = request.max_context_tokens.unwrap_or(model.default_positions().min(DEFAULT_CONTEXT));
        let longest_input = request.max_batch_tokens.unwrap_or(MAX_BATCH_TOKENS);
        let longest_input = if model.has_encoder() { longest_input } else { u64::MAX };
        if context > longest_input {
            return Err(format!(
                "batch.maxTokens ({longest_input}) must be at least maxContextTokens ({context}), since this model takes each input in one step"
            ));
        }
        let context_is_open = request.max_context_tokens.is_none();
        // Each sequence in a step brings at least one token.
        let most_batch_sequences =
            request.max_batch_sequences.unwrap_or(default_sequences).min(step_tokens(model, batch_tokens, context));
        let concurrent_sequences = request.min_concurrent_sequences.unwrap_or(1);
        let batch_is_open = on_gpu && request.max_batch_sequences.is_none() && model.recurrent_heads().is_some();
        let batch_sequences = most_batch_sequences.min(if batch_is_open { concurrent_sequences } else { u64::MAX });
        Ok(Self {
            on_gpu,
            shards: request.shards,
            least_nodes,
            most_nodes,
            fraction,
            context,
            least_context: context,
            longest_context: if on_gpu && context_is_open {
                model.default_positions().min(longest_input)
            } else {
                context
            },
            context_is_open,
            concurrent_sequences,
            batch_tokens,
            least_batch_tokens: batch_tokens,
            most_batch_tokens: batch_tokens.max(for_experts.min(LARGEST_DEFAULT_STEP)),
            batch_sequences,
            least_batch_sequences: batch_sequences,
            most_batch_sequences,
            wanted_batch_sequences: most_batch_sequences,
            wants_speculation: model.speculation.is_some(),
        })
    }

    /// As if this many had been asked for, in place of more.
    pub fn with_concurrent_sequences(self, concurrent_sequences: u64) -> Self {
        let is_open = self.least_batch_sequences < self.most_batch_sequences;
        let batch_sequences = self.batch_sequences.min(if is_open { concurrent_sequences } else { u64::MAX });
        Self { concurrent_sequences, batch_sequences, ..self }
    }

    pub fn with_nodes(self, nodes: RangeInclusive<u32>) -> Self {
        Self { least_nodes: *nodes.start(), most_nodes: *nodes.end(), ..self }
    }

    pub fn blocks_per_sequence(&self) -> u64 {
        self.context.div_ceil(BLOCK_TOKENS)
    }
}

/// An encoder takes each input in one step, which grows to hold it.
pub(crate) fn step_tokens(model: &ModelConfig, batch_tokens: u64, context: u64) -> u64 {
    if model.has_encoder() { batch_tokens.max(context) } else { batch_tokens }
}

fn within(field: &str, value: Option<u64>, most: u64, why: &str) -> Result<(), String> {
    match value {
        Some(value) if value == 0 || value > most => Err(format!("{field} must be from 1 to {most}{why}, not {value}")),
        _ => Ok(()),
    }
}
