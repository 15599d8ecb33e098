//! Sends a plan, with all its stages, to another process, for `#[serde(with)]`. Both ends must be of the same build.
//!
//! What travels is the config and the planner's choices. The layout follows from those.

use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shardwright_ops::{Bytes, KvCacheDtype};

use crate::config::ModelConfig;
use crate::layout::{ExpertPlacement, RankLayout, Retention};
use crate::lora::LoraConfig;
use crate::plan::{GpuBudget, Plan, Split};
use crate::quantization::Quantization;
use crate::request::Limits;
use crate::task::Task;

#[derive(Serialize, Deserialize)]
struct Choices {
    config: String,
    task: Task,
    lora: Option<LoraConfig>,
    quantization: Option<Quantization>,
    kv_cache_dtype: KvCacheDtype,
    limits: Limits,
    nodes: u32,
    shards: u32,
    budgets: Vec<GpuBudget>,
    frees_blocks: bool,
    kv_blocks: u64,
    snapshots: u64,
    placement: ExpertPlacement,
    /// Shows that the other end has come to the same layout.
    arena_bytes: Bytes,
}

pub fn serialize<S: Serializer>(plan: &Arc<Plan>, serializer: S) -> Result<S::Ok, S::Error> {
    let model = plan.model();
    let choices = Choices {
        config: model.json.0.to_string(),
        task: model.task,
        lora: model.lora,
        quantization: model.quantization,
        kv_cache_dtype: model.kv_cache_dtype,
        limits: plan.limits,
        nodes: plan.nodes(),
        shards: plan.shards(),
        budgets: plan.budgets.clone(),
        frees_blocks: plan.frees_blocks(),
        kv_blocks: plan.kv_blocks(),
        snapshots: plan.state_slots().saturating_sub(plan.max_batch_sequences()),
        placement: plan.placement(),
        arena_bytes: plan.ranks()[0].arena_bytes(),
    };
    choices.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Plan>, D::Error> {
    let Choices {
        config,
        task,
        lora,
        quantization,
        kv_cache_dtype,
        limits,
        nodes,
        shards,
        budgets,
        frees_blocks,
        kv_blocks,
        snapshots,
        placement,
        arena_bytes,
    } = Choices::deserialize(deserializer)?;
    let model = ModelConfig::parse(&config).map_err(Error::custom)?;
    let model =
        Arc::new(ModelConfig { task, lora, ..model }.held_as(quantization, kv_cache_dtype).map_err(Error::custom)?);
    if !(1..=model.max_stages()).contains(&(nodes as usize)) || !(1..=model.max_shards()).contains(&shards) {
        return Err(Error::custom("the model cannot be split as the plan says"));
    }
    let (split, retention) =
        (Split::new(&model, nodes, shards), if frees_blocks { Retention::Windows } else { Retention::Everything });
    let plan = Plan::new(&model, limits, &split, budgets, retention, placement)
        .with_blocks(kv_blocks)
        .with_snapshots(snapshots);
    if plan.ranks().first().map(RankLayout::arena_bytes) != Some(arena_bytes) {
        return Err(Error::custom("the plan has another layout here than where it was made"));
    }
    Ok(Arc::new(plan))
}
