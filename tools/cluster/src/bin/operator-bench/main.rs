//! Measures the operator on the local cluster, with nodes that have no kubelet. docs/operator.md has the method.

mod run;

use std::path::PathBuf;

use clap::Parser;

use run::Figures;

/// Plans a tenth of the models and then all of them, each time on a fresh cluster. Needs root.
#[derive(Parser)]
struct Arguments {
    /// The program shardwright-operator
    operator: PathBuf,

    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(10..))]
    models: u16,

    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..))]
    nodes: u16,
}

fn main() -> Result<(), String> {
    let Arguments { operator, models, nodes } = Arguments::parse();
    let operator = operator.canonicalize().map_err(|error| format!("{}: {error}", operator.display()))?;
    if models > nodes.saturating_mul(2) {
        return Err("--models cannot exceed twice --nodes, or pods would wait for GPUs".to_owned());
    }
    let [few, all] = [models / 10, models].map(|models| run::measure(&operator, models.into(), nodes.into()));

    println!("| on {nodes} nodes | {} models | {models} models |\n| --- | --- | --- |", models / 10);
    let row = |name: &str, figure: fn(&Figures) -> String| println!("| {name} | {} | {} |", figure(&few), figure(&all));
    row("all planned", |run| format!("{:.1} s", run.all_planned.as_secs_f64()));
    row("CPU time until at rest", |run| format!("{:.1} s", run.cpu.as_secs_f64()));
    row("API requests until at rest", |run| run.requests.to_string());
    row("peak memory", |run| format!("{} MiB", run.peak_bytes >> 20));
    row("apply to verdict: median, slowest", |run| {
        let [median, slowest] = [run.verdicts.len() / 2, run.verdicts.len() - 1].map(|rank| run.verdicts[rank]);
        format!("{} ms, {} ms", median.as_millis(), slowest.as_millis())
    });
    row("requests after a heartbeat of each node", |run| run.heartbeat_requests.to_string());
    row("writes after a new node label", |run| run.relabel_writes.to_string());
    Ok(())
}
