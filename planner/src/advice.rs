//! What else would fit. Each alternative is found by planning it, so none is a guess.

use std::fmt;

use serde::Serialize;

use crate::request::{Limits, MAX_NODES};
use crate::search::last_that;
use crate::splits::{choose, fits_one_node_without_speculation, splits};
use crate::{Gpu, GpuNode, KvCacheDtype, LoraConfig, ModelConfig, Plan, Quantization};

/// The most GPUs that nodes commonly have.
const LARGEST_NODE: u32 = 8;
/// A shorter context is not worth suggesting.
const SHORTEST_CONTEXT: u64 = 256;
/// Larger GPUs to suggest: the smallest of each size, and how people speak of that size.
const LARGER_GPUS: [(&str, &str); 2] = [("H100", "80 GiB GPUs"), ("H200", "NVIDIA-H200")];

/// One change to the request or the hardware with which the model fits.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum Alternative {
    /// Another shard count on the same node.
    Shards {
        shards: u32,
    },
    MemoryFraction {
        memory_fraction: f64,
    },
    MaxContextTokens {
        max_context_tokens: u64,
    },
    MinConcurrentSequences {
        min_concurrent_sequences: u64,
    },
    /// A smaller batch, for a model that keeps a recurrent state for each sequence of it.
    MaxBatchSequences {
        max_batch_sequences: u64,
    },
    /// Fewer slots for LoRA adapters.
    MaxLoras {
        max_loras: u32,
    },
    /// Plain decoding, which needs no room for a draft.
    NoSpeculation,
    /// Less precise weights on the same node, with their split and the KV cache that they leave room for.
    Quantization {
        quantization: Quantization,
        shards: u32,
        kv_cache_tokens: u64,
    },
    KvCacheDtype {
        kv_cache_dtype: KvCacheDtype,
    },
    /// Other hardware, a shard to each GPU, with the higher fraction that it needs, if any.
    Gpus {
        count: u32,
        product: String,
        memory_fraction: Option<f64>,
    },
    /// More nodes of the same kind, with a pipeline stage of so many shards on each.
    Nodes {
        nodes: u32,
        shards: u32,
    },
}

impl Alternative {
    pub(crate) fn costs_precision(&self) -> bool {
        matches!(self, Self::Quantization { .. } | Self::KvCacheDtype { .. })
    }

    pub(crate) fn needs_more_nodes(&self) -> bool {
        matches!(self, Self::Nodes { .. })
    }

    pub(crate) fn preposition(&self) -> &'static str {
        if matches!(self, Self::Gpus { .. }) { "on" } else { "with" }
    }
}

impl fmt::Display for Alternative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shards { shards } => f.write_str(&counted((*shards).into(), "shard")),
            Self::MemoryFraction { memory_fraction } => write!(f, "memoryFraction {memory_fraction}"),
            Self::MaxContextTokens { max_context_tokens } => write!(f, "maxContextTokens {max_context_tokens}"),
            Self::MinConcurrentSequences { min_concurrent_sequences } => {
                write!(f, "minConcurrentSequences {min_concurrent_sequences}")
            }
            Self::MaxBatchSequences { max_batch_sequences } => write!(f, "batch.maxSequences {max_batch_sequences}"),
            Self::MaxLoras { max_loras } => write!(f, "maxLoras {max_loras}"),
            Self::NoSpeculation => f.write_str("no speculation"),
            Self::Quantization { quantization, shards, kv_cache_tokens } => {
                let shards = counted((*shards).into(), "shard");
                write!(f, "quantization {quantization} ({shards}, KV cache of {kv_cache_tokens} tokens)")
            }
            Self::KvCacheDtype { kv_cache_dtype } => write!(f, "kvCacheDtype {kv_cache_dtype}"),
            Self::Gpus { count, product, memory_fraction } => {
                write!(f, "{count} × {product}")?;
                memory_fraction.map_or(Ok(()), |fraction| write!(f, " at memoryFraction {fraction}"))
            }
            Self::Nodes { nodes, shards } => {
                write!(f, "maxNodes {nodes} ({} on each node)", counted((*shards).into(), "shard"))
            }
        }
    }
}

pub(crate) fn for_rejection(model: &ModelConfig, limits: Limits, node: &GpuNode) -> Vec<Alternative> {
    let fits = |limits| choose(model, limits, node).is_some();
    let any_shards = Limits { shards: None, ..limits };

    let shards = choose(model, any_shards, node).map(|plan| Alternative::Shards { shards: plan.shards() });
    let fraction =
        least_fraction(model, limits, node).map(|memory_fraction| Alternative::MemoryFraction { memory_fraction });
    let context = last_that(SHORTEST_CONTEXT..=limits.context, |context| fits(Limits { context, ..limits }))
        .map(|max_context_tokens| Alternative::MaxContextTokens { max_context_tokens });
    let sequences = last_that(1..=limits.concurrent_sequences, |concurrent_sequences| {
        fits(limits.with_concurrent_sequences(concurrent_sequences))
    })
    .map(|min_concurrent_sequences| Alternative::MinConcurrentSequences { min_concurrent_sequences });
    let batch = model.recurrent_heads().and_then(|_| {
        let with = |count| Limits {
            batch_sequences: count,
            least_batch_sequences: count,
            most_batch_sequences: count,
            ..limits
        };
        last_that(1..=limits.batch_sequences, |count| fits(with(count)))
    });
    let batch = batch.map(|max_batch_sequences| Alternative::MaxBatchSequences { max_batch_sequences });
    let loras = model.lora.and_then(|lora| {
        let with = |count| ModelConfig { lora: Some(LoraConfig { max_loras: count as u32, ..lora }), ..model.clone() };
        last_that(1..=lora.max_loras.into(), |count| choose(&with(count), limits, node).is_some())
    });
    let loras = loras.map(|count| Alternative::MaxLoras { max_loras: count as u32 });
    let plain = fits_one_node_without_speculation(model, limits, node).then_some(Alternative::NoSpeculation);

    let one_node = any_shards.with_nodes(1..=1);
    let more_gpus = on_other_gpus(model, one_node, &node.gpu, &node.gpu.product)
        .filter(|option| matches!(option, Alternative::Gpus { count, .. } if *count > node.count));
    let larger_gpus = LARGER_GPUS.iter().find_map(|(name, label)| {
        let gpu = Gpu::known(name).filter(|gpu| gpu.memory.share(0.9) > node.gpu.memory)?;
        on_other_gpus(model, one_node, &gpu, label)
    });
    let more_nodes = limits.with_nodes(limits.most_nodes + 1..=MAX_NODES.min(model.max_stages() as u32));
    let more_nodes = choose(model, more_nodes, node).filter(|_| plain.is_none());
    let more_nodes = more_nodes.map(|plan| Alternative::Nodes { nodes: plan.nodes(), shards: plan.shards() });
    let as_precise = [shards, fraction, context, sequences, batch, loras, plain, more_gpus, larger_gpus];
    as_precise.into_iter().flatten().chain(less_precise(model, limits, node)).chain(more_nodes).collect()
}

fn less_precise(model: &ModelConfig, limits: Limits, node: &GpuNode) -> impl Iterator<Item = Alternative> {
    let fitted =
        |quantization, kv_cache_dtype| choose(&model.held_as(quantization, kv_cache_dtype).ok()?, limits, node);
    let kv_cache_dtype = KvCacheDtype::Fp8;
    let cache = fitted(model.quantization, kv_cache_dtype).map(|_| Alternative::KvCacheDtype { kv_cache_dtype });
    let weights = Quantization::ALL.map(|quantization| {
        let plan = fitted(Some(quantization), model.kv_cache_dtype)?.filled();
        Some(Alternative::Quantization { quantization, shards: plan.shards(), kv_cache_tokens: plan.kv_cache_tokens() })
    });
    cache.into_iter().chain(weights.into_iter().flatten())
}

/// The next split after `plan`'s that holds more tokens.
pub(crate) fn next_split(plan: &Plan, node: &GpuNode) -> Option<Alternative> {
    let Limits { least_batch_tokens: batch_tokens, least_batch_sequences: batch_sequences, .. } = plan.limits;
    let limits = Limits { shards: None, batch_tokens, batch_sequences, ..plan.limits };
    let holds_more = |shards: &u32| {
        let larger = Plan::on_gpus(plan.model(), limits, plan.nodes(), *shards, &node.gpu);
        larger.fits() && larger.filled().kv_cache_tokens() > plan.kv_cache_tokens()
    };
    let most_gpus = if plan.nodes() > 1 { node.count } else { node.count.max(LARGEST_NODE) };
    let count = splits(plan.model(), limits, most_gpus).filter(|shards| *shards > plan.shards()).find(holds_more)?;
    Some(if count <= node.count {
        Alternative::Shards { shards: count }
    } else {
        Alternative::Gpus { count, product: node.gpu.product.clone(), memory_fraction: None }
    })
}

fn on_other_gpus(model: &ModelConfig, limits: Limits, gpu: &Gpu, label: &str) -> Option<Alternative> {
    let node = GpuNode { gpu: gpu.clone(), count: LARGEST_NODE };
    let (plan, memory_fraction) = match choose(model, limits, &node) {
        Some(plan) => (plan, None),
        None => {
            let fraction = least_fraction(model, limits, &node)?;
            (choose(model, Limits { fraction, ..limits }, &node)?, Some(fraction))
        }
    };
    Some(Alternative::Gpus { count: plan.shards(), product: label.to_owned(), memory_fraction })
}

/// The smallest fraction that fits, in hundredths.
fn least_fraction(model: &ModelConfig, limits: Limits, node: &GpuNode) -> Option<f64> {
    let fraction = |spare_percent: u64| (100 - spare_percent) as f64 / 100.0;
    last_that(0..=99, |spare| choose(model, Limits { fraction: fraction(spare), ..limits }, node).is_some())
        .map(fraction)
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
