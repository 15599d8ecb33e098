//! Chooses where a model runs, or says why it cannot. Every size comes from the planner.

mod pools;
#[cfg(test)]
mod tests;
mod unplanned;

use shardwright_crds::{Device, HuggingFace, InferenceModelSpec, Plan, PodSettings, RankMemory};
use shardwright_planner::{self as planner, Bytes, Hardware, ModelConfig, Refusal, Request};

use crate::digest::digest;
use crate::nodes::{Node, Nodes};
use pools::{Pool, Survey};
pub use unplanned::{Reason, Unplanned};

/// A model's shape at one commit.
#[derive(Clone, Debug)]
pub struct Source {
    pub commit: String,
    pub config: ModelConfig,
}

/// Whether neither the spec nor the nodes force a new plan.
///
/// `occupied` names the nodes that already run its pods: a cordon, a taint or a restart of the device plugin
/// there keeps new pods out, but is no reason to move those that serve.
pub fn still_holds(plan: &Plan, spec: &InferenceModelSpec, nodes: &Nodes, occupied: &[&str]) -> bool {
    let has_room = |node: &Node| node.objection(spec).is_none() && pools::usable_gpus(node) >= plan.shards;
    let is_home =
        |node: &Node| node.meets(&plan.node_requirements) && (occupied.contains(&node.name.as_str()) || has_room(node));
    plan.spec_digest == spec_digest(spec) && (spec.device == Device::Cpu || nodes.values().any(is_home))
}

/// What to ask the hub for: the commit in force, for as long as the spec names the same repository and revision.
pub fn pinned_source(spec: &InferenceModelSpec, in_force: Option<&Plan>) -> HuggingFace {
    let named = spec.model.hugging_face.clone();
    match in_force.filter(|plan| plan.repo == named.repo && plan.revision == named.revision) {
        Some(plan) => HuggingFace { revision: plan.commit.clone(), ..named },
        None => named,
    }
}

/// Of the pools that fit, takes the one in force, or else the one where the model ties up the least GPU memory.
pub fn plan(
    spec: &InferenceModelSpec,
    source: &Source,
    nodes: &Nodes,
    in_force: Option<&Plan>,
) -> Result<Plan, Unplanned> {
    let request = request(spec);
    // The CPU refuses only what is wrong on any hardware, so that is reported whatever the nodes are.
    let on_cpu = planner::plan(&source.config, &request, &Hardware::Cpu);
    let on_cpu = on_cpu.map_err(|refusal| Reason::InvalidSpec.because(refusal))?;
    if spec.device == Device::Cpu {
        return Ok(record(spec, source, &on_cpu, None));
    }

    let survey = Survey::new(spec, nodes)?;
    let (mut fits, mut refusals) = (Vec::new(), Vec::new());
    for pool in &survey.pools {
        match planner::plan(&source.config, &request, &pool.hardware()) {
            Ok(layout) => fits.push((pool, layout)),
            Err(refusal) => refusals.push((pool, refusal)),
        }
    }
    let best = fits.into_iter().min_by_key(|(pool, layout)| {
        let moves = in_force.is_none_or(|plan| plan.node_requirements != pool.requirements);
        (moves, pool.is_shared, pool.node.gpu.memory * layout.shards().into())
    });
    let (pool, layout) = best.ok_or_else(|| reject(&survey, &refusals))?;
    Ok(record(spec, source, &layout, Some(pool)))
}

/// Gives the arithmetic for the pool with the most memory in a node, and names the nodes that were not tried.
fn reject(survey: &Survey, refusals: &[(&Pool, Refusal)]) -> Unplanned {
    let is_too_small = |refusal: &Refusal| matches!(refusal, Refusal::DoesNotFit(_));
    let nearest = refusals
        .iter()
        .max_by_key(|(pool, refusal)| (is_too_small(refusal), pool.node.gpu.memory * pool.node.count.into()));
    let (reason, mut message) = match nearest {
        Some((_, refusal)) if is_too_small(refusal) => (Reason::InsufficientGpuMemory, refusal.to_string()),
        Some((_, refusal)) => (Reason::NoEligibleNodes, refusal.to_string()),
        None => (Reason::NoEligibleNodes, "No node has GPUs that this model may use.".to_owned()),
    };
    if nearest.is_some_and(|(pool, _)| pool.is_shared) {
        message += " These GPUs are shared or sliced, so a replica can use only one.";
    }
    if !survey.left_out.is_empty() {
        let objections: Vec<&str> = survey.left_out.iter().map(String::as_str).collect();
        message += &format!(" Left out: GPU nodes that {}.", objections.join(", or that "));
    } else if nearest.is_none() {
        message += " Add a GPU node, describe one to come with gpu.type and gpu.perNode, or set device: cpu.";
    }
    reason.because(message)
}

fn request(spec: &InferenceModelSpec) -> Request {
    let batch = spec.batch.unwrap_or_default();
    Request {
        shards: spec.shards,
        memory_fraction: spec.memory_fraction,
        max_context_tokens: spec.max_context_tokens.map(u64::from),
        min_concurrent_sequences: spec.min_concurrent_sequences.map(u64::from),
        max_batch_tokens: batch.max_tokens.map(u64::from),
        max_batch_sequences: batch.max_sequences.map(u64::from),
    }
}

/// Leaves out what cannot change a plan. Placement can, but [`still_holds`] checks that against the nodes.
fn spec_digest(spec: &InferenceModelSpec) -> String {
    let pod = PodSettings::default();
    digest(&InferenceModelSpec { replicas: 0, served_model_names: Vec::new(), pod, ..spec.clone() })
}

fn record(spec: &InferenceModelSpec, source: &Source, layout: &planner::Plan, pool: Option<&Pool>) -> Plan {
    // Integers in Kubernetes are signed.
    let bytes = |amount: Bytes| amount.0.min(i64::MAX as u64);
    let ranks = layout.memory().map(|rank| RankMemory {
        weight_bytes: bytes(rank.weights),
        kv_cache_bytes: bytes(rank.kv_cache),
        workspace_bytes: bytes(rank.workspace),
        reserve_bytes: bytes(rank.reserve),
        budget_bytes: bytes(rank.budget),
    });
    Plan {
        summary: layout.describe(&pool.map_or(Hardware::Cpu, Pool::hardware)),
        repo: spec.model.hugging_face.repo.clone(),
        revision: spec.model.hugging_face.revision.clone(),
        commit: source.commit.clone(),
        spec_digest: spec_digest(spec),
        shards: layout.shards(),
        gpu_product: pool.map(|pool| pool.node.gpu.product.clone()),
        node_requirements: pool.map(|pool| pool.requirements.clone()).unwrap_or_default(),
        memory_fraction: pool.map(|_| layout.memory_fraction()),
        max_context_tokens: layout.max_context_tokens(),
        min_concurrent_sequences: layout.min_concurrent_sequences(),
        max_batch_tokens: layout.max_batch_tokens(),
        max_batch_sequences: layout.max_batch_sequences(),
        kv_cache_tokens: layout.kv_cache_tokens(),
        ranks: ranks.collect(),
        host_memory_bytes: bytes(layout.host_memory()),
        download_bytes: bytes(source.config.checkpoint_bytes()),
    }
}
