//! `shardwright plan`: the planner's verdict, for people or as JSON.

use anyhow::{Context, Result, bail};
use serde::Serialize;
use shardwright_loader::ModelFiles;
use shardwright_planner::{
    Alternative, Bytes, Gpu, GpuNode, Hardware, LoraConfig, ModelConfig, Plan, RankMemory, Refusal, SpeculativeConfig,
    Task, plan_over_nodes,
};

use super::print;
use crate::cli::{Output, PlanArgs};
use crate::{adapters, draft, overrides};

const BAR_CELLS: u64 = 48;
const LEGEND: &str = "█ weights  ▓ KV cache  ▒ workspace  ░ reserve  │ budget";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    fits: bool,
    task: Task,
    nodes: Option<u32>,
    /// On each node.
    shards: Option<u32>,
    kv_cache_tokens: Option<u64>,
    max_context_tokens: Option<u64>,
    /// On the node that needs the most.
    host_memory_bytes: Option<Bytes>,
    /// `maxLoras` and `maxLoraRank`, if there is room for adapters.
    #[serde(flatten)]
    lora: Option<LoraConfig>,
    /// Absent if it was not asked for, or if the plan has several nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    speculation: Option<SpeculativeConfig>,
    /// Node after node. For a rejection, the least that the nearest split needs.
    ranks: Vec<RankMemory>,
    reason: Option<&'static str>,
    message: String,
    alternatives: Vec<Alternative>,
    /// How many of `ranks` are on each node.
    #[serde(skip)]
    ranks_per_node: usize,
}

/// Returns whether the model fits.
pub async fn run(arguments: &PlanArgs) -> Result<bool> {
    let hardware = Hardware::Gpus(GpuNode { gpu: gpu(arguments)?, count: arguments.gpus_per_node.get() });
    // A template changes no size, but `serve` would refuse one that cannot be read.
    overrides::chat_template(&arguments.loading)?;
    let may_pool = arguments.sizing.task != Some(Task::Generate);
    let config = ModelFiles::config_only(&arguments.model, &arguments.loading.hub_options(), may_pool).await?;
    let mut model = overrides::model_config(&config, &arguments.loading)?;
    model.task = arguments.sizing.task_of(&model);
    model.lora = adapters::room(&arguments.lora, &arguments.loading, false).await?;
    let model = draft::plan_with(model, arguments.speculation.resolve(None)?, &arguments.loading).await?;
    let nodes = arguments.nodes.allowed()?;
    let mut report = match plan_over_nodes(&model, &arguments.sizing.request(), &hardware, nodes) {
        Ok(plan) => admitted(&plan, &hardware),
        Err(Refusal::DoesNotFit(rejection)) => Report {
            ranks: rejection.nearest.memory().collect(),
            ranks_per_node: rejection.nearest.shards() as usize,
            reason: Some("InsufficientGpuMemory"),
            message: rejection.to_string(),
            alternatives: rejection.alternatives,
            ..Report::default()
        },
        Err(refusal @ Refusal::GpuTooOld { .. }) => {
            Report { reason: Some("NoEligibleNodes"), message: refusal.to_string(), ..Report::default() }
        }
        Err(Refusal::InvalidRequest(problem)) => bail!(problem),
    };
    (report.task, report.lora) = (model.task, model.lora);
    print(&match arguments.output {
        Output::Json => serde_json::to_string_pretty(&report)?,
        Output::Text => for_people(&arguments.model, &model, &report),
    });
    Ok(report.fits)
}

fn gpu(arguments: &PlanArgs) -> Result<Gpu> {
    let name = &arguments.gpu_type;
    // Released command lines give such a name, so it is not refused.
    if let ([taken, others @ ..], None) = (Gpu::variants(name), arguments.gpu_memory) {
        eprintln!("warning: --gpu-type {name} is taken to be {taken}; name that, or {}", others.join(" or "));
    }
    arguments.gpu_memory.map(|mib| Gpu::labelled(name, mib.get())).or_else(|| Gpu::known(name)).with_context(|| {
        let known = Gpu::known_names().collect::<Vec<_>>().join(", ");
        format!("the memory of --gpu-type {name} is not known: add --gpu-memory MIB, or use one of {known}")
    })
}

fn admitted(plan: &Plan, hardware: &Hardware) -> Report {
    Report {
        fits: true,
        task: plan.task(),
        nodes: Some(plan.nodes()),
        shards: Some(plan.shards()),
        kv_cache_tokens: Some(plan.kv_cache_tokens()),
        max_context_tokens: Some(plan.max_context_tokens()),
        host_memory_bytes: Some(plan.host_memory()),
        lora: plan.lora(),
        speculation: plan.speculation(),
        ranks: plan.memory().collect(),
        ranks_per_node: plan.shards() as usize,
        reason: None,
        message: plan.describe(hardware),
        alternatives: plan.alternatives(hardware),
    }
}

fn for_people(name: &str, model: &ModelConfig, report: &Report) -> String {
    let verdict = if report.fits { "fits" } else { "does not fit" };
    let size = match model.parameters() as f64 / 1e6 {
        millions @ ..10.0 => format!("{millions:.1}M"),
        millions @ ..999.5 => format!("{millions:.0}M"),
        millions => format!("{:.1}B", millions / 1e3),
    };
    let task = if report.task == Task::Generate { String::new() } else { format!(", to {}", report.task) };
    let mut lines = vec![format!("{name} ({size} parameters, {}{task}) {verdict}.\n", model.weight_format())];
    if let Some(scale) = report.ranks.iter().map(|rank| rank.total().max(rank.budget)).max() {
        for (node, ranks) in report.ranks.chunks(report.ranks_per_node).enumerate() {
            lines.extend((ranks.len() < report.ranks.len()).then(|| format!("Node {node}")));
            let line = |(gpu, rank): (usize, &RankMemory)| {
                format!("GPU {gpu:<2} {} {} of {}", bar(rank, scale), rank.total(), rank.budget)
            };
            lines.extend(ranks.iter().enumerate().map(line));
        }
        lines.push(format!("       {LEGEND}\n"));
    }
    lines.push(report.message.replace(". ", ".\n"));
    if !report.alternatives.is_empty() {
        lines.push(format!("\nAlternatives{}:", if report.fits { ", for a larger KV cache" } else { "" }));
        lines.extend(report.alternatives.iter().map(|alternative| format!("  {alternative}")));
    }
    lines.join("\n")
}

fn bar(rank: &RankMemory, scale: Bytes) -> String {
    let cells = |bytes: Bytes| (bytes.0 as f64 / scale.0 as f64 * BAR_CELLS as f64).round() as usize;
    let (mut bar, mut used) = (Vec::new(), Bytes(0));
    for (bytes, shade) in [(rank.weights, '█'), (rank.kv_cache, '▓'), (rank.workspace, '▒'), (rank.reserve, '░')]
    {
        used = used + bytes;
        bar.resize(cells(used), shade);
    }
    bar.resize(BAR_CELLS as usize, ' ');
    bar.insert(cells(rank.budget), '│');
    bar.into_iter().collect()
}
