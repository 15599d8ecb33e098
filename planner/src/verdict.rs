//! The planner's answer: a plan, or a refusal with its arithmetic.

use std::fmt;
use std::ops::RangeInclusive;

use crate::advice::{self, Alternative, counted};
use crate::config::ModelConfig;
use crate::describe::breakdown;
use crate::gpu::{GpuNode, Hardware, OLDEST_COMPUTE};
use crate::plan::Plan;
use crate::request::{Limits, Request};
use crate::shortfall::Shortfall;
use crate::splits::{choose, fits_one_node_without_speculation, splits};

/// Why there is no plan.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The request is wrong for this model on any hardware.
    #[error("{0}")]
    InvalidRequest(String),
    #[error("{product} is sm_{compute}; the runtime needs sm_{OLDEST_COMPUTE} (Ampere) or newer.")]
    GpuTooOld { product: String, compute: u32 },
    #[error(transparent)]
    DoesNotFit(Box<Rejection>),
}

/// The arithmetic of a model that does not fit, and what would.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rejection {
    pub node: GpuNode,
    /// The split that came nearest, with the smallest cache that the request allows.
    pub nearest: Plan,
    pub alternatives: Vec<Alternative>,
    shortfall: Shortfall,
}

/// The source is the GPU's size, which a runtime passes on to the operator in its exit report.
impl std::error::Error for Rejection {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.shortfall)
    }
}

/// Lays `model` out on `hardware`, which is one node.
///
/// Unless the request fixes the shard count, this takes the smallest split that fits and is even in
/// heads, and an uneven one only if no even one fits.
pub fn plan(model: &ModelConfig, request: &Request, hardware: &Hardware) -> Result<Plan, Refusal> {
    plan_over_nodes(model, request, hardware, 1..=1)
}

/// Lays `model` out on the fewest of so many `nodes` that hold it, each of which is `hardware`. On the CPU, whose
/// memory is not known, that is the start of the range.
///
/// Each node gets a pipeline stage, and [`plan`]'s rules choose the shards within it.
pub fn plan_over_nodes(
    model: &ModelConfig,
    request: &Request,
    hardware: &Hardware,
    nodes: RangeInclusive<u32>,
) -> Result<Plan, Refusal> {
    let model = model.with_edits();
    let model = &model.held_as(request.quantization, request.kv_cache_dtype).map_err(Refusal::InvalidRequest)?;
    let limits = Limits::new(request, nodes, model, *hardware != Hardware::Cpu).map_err(Refusal::InvalidRequest)?;
    let Hardware::Gpus(node) = hardware else {
        return Ok(Plan::on_cpu(model, limits, limits.least_nodes, limits.shards.unwrap_or(1)));
    };
    if let Some(compute) = node.gpu.compute.filter(|compute| *compute < OLDEST_COMPUTE) {
        return Err(Refusal::GpuTooOld { product: node.gpu.product.clone(), compute });
    }
    let limits = if fits_one_node_without_speculation(model, limits, node) { limits.with_nodes(1..=1) } else { limits };
    if let Some(plan) = choose(model, limits, node) {
        return Ok(plan.filled());
    }
    let attempt = |shards| Plan::on_gpus(model, limits, limits.most_nodes, shards, &node.gpu);
    let nearest = splits(model, limits, node.count)
        .map(attempt)
        .min_by_key(|plan| plan.tightest_rank().total())
        .unwrap_or_else(|| attempt(limits.shards.unwrap_or(1)));
    let alternatives = advice::for_rejection(model, limits, node);
    let shortfall = Shortfall::GpuSize { gpu_bytes: node.gpu.memory.0 };
    Err(Refusal::DoesNotFit(Box::new(Rejection { node: node.clone(), nearest, alternatives, shortfall })))
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node: GpuNode { gpu, count }, nearest, alternatives, .. } = self;
        let (shards, rank) = (nearest.shards(), nearest.tightest_rank());
        if shards > *count {
            write!(f, "Needs {}, but the node has {count} × {}.", counted(shards.into(), "GPU"), gpu.product)?;
        } else {
            let place = match (nearest.nodes(), shards) {
                (1, 1) => "1 GPU".to_owned(),
                (1, _) => format!("each of {shards} GPUs"),
                (nodes, _) => format!("each of {} GPUs on {nodes} nodes", nodes * shards),
            };
            write!(f, "Needs {} on {place} {}; ", rank.total(), breakdown(&rank))?;
            write!(f, "{} allows {} at memoryFraction {}.", gpu.product, rank.budget, nearest.memory_fraction())?;
        }
        if alternatives.iter().any(|option| matches!(option, Alternative::MaxBatchSequences { .. })) {
            let (sequences, each) = (nearest.max_batch_sequences(), nearest.slot_bytes());
            write!(f, " Recurrent state is what limits it: each of the batch's {sequences} sequences keeps {each}.")?;
        }
        let (more_nodes, others): (Vec<_>, Vec<_>) = alternatives.iter().partition(|option| option.needs_more_nodes());
        let listed = |costs_precision: bool| {
            let options = others.iter().filter(|option| option.costs_precision() == costs_precision);
            options.map(|option| format!("{} {option}", option.preposition())).reduce(|all, next| all + ", or " + &next)
        };
        match listed(false) {
            Some(options) => write!(f, " It would fit {options}.")?,
            None => write!(f, " No single node of known GPUs would fit it as it is.")?,
        }
        let cost = if nearest.limits.wants_speculation { ", but would not speculate" } else { "" };
        for option in more_nodes {
            write!(f, " Over several such nodes, it would fit with {option}{cost}.")?;
        }
        listed(true).map_or(Ok(()), |options| write!(f, " At less precision, it would fit here {options}."))
    }
}
