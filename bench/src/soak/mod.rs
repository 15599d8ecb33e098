//! Overloads a Shardwright server for a while. The run fails if a request does, if a block or memory leaks, or if the
//! RSS passes the plan.

mod clients;
mod costly;
mod watch;

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use self::clients::Counts;
use self::watch::{Samples, metric, watch};
use crate::client::Client;
use crate::prompts::Prompts;
use crate::report::Percentiles;
use crate::workload::Workload;

/// How long the server may take to notice the last disconnects.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The run is cut into this many periods, and the report has the largest RSS in each.
const PERIODS: usize = 10;
const MEBIBYTE: f64 = (1 << 20) as f64;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    clients: usize,
    seconds: f64,
    seed: u64,
    #[serde(flatten)]
    requests: Counts,
    preemptions: f64,
    probes: usize,
    probe_ms: Option<Percentiles>,
    slowest_probe_ms: f64,
    resident_mebibytes: Vec<f64>,
    planned_mebibytes: f64,
}

pub async fn run(client: &Client, workload: &Workload, prompts: &Prompts, seconds: u32) -> Result<Report> {
    let info: serde_json::Value = client.get("../info").await?.json().await?;
    let planned = info["plan"]["hostMemoryBytes"].as_f64().context("the server's /info has no plan")?;
    let preemptions_before = metric(client, "shardwright_preemptions_total").await?;
    let (start, (stop, stopped)) = (Instant::now(), tokio::sync::oneshot::channel());
    // As a task of its own, so that the time for the clients' work is not counted as the server's.
    let watching = tokio::spawn(watch(client.clone(), stopped));
    let requests = clients::run(client, workload, prompts, start + Duration::from_secs(seconds.into())).await?;
    let (seconds, _) = (start.elapsed().as_secs_f64(), stop.send(()));
    let Samples { probes, resident_bytes } = watching.await??;
    expect_nothing_left(client).await?;
    let peak = resident_bytes.iter().copied().fold(0.0, f64::max);
    ensure!(peak <= planned, "the RSS has reached {peak} bytes, and the plan is {planned}");

    let periods = resident_bytes.chunks(resident_bytes.len().div_ceil(PERIODS).max(1));
    Ok(Report {
        clients: workload.concurrency,
        seconds,
        seed: workload.seed,
        requests,
        preemptions: metric(client, "shardwright_preemptions_total").await? - preemptions_before,
        probes: probes.len(),
        slowest_probe_ms: probes.iter().max().map_or(0.0, |slowest| slowest.as_secs_f64() * 1000.0),
        probe_ms: Percentiles::of(probes),
        resident_mebibytes: periods.map(|bytes| bytes.iter().copied().fold(0.0, f64::max) / MEBIBYTE).collect(),
        planned_mebibytes: planned / MEBIBYTE,
    })
}

async fn expect_nothing_left(client: &Client) -> Result<()> {
    let start = Instant::now();
    // The connections of the probes and of other scrapers hold a little memory.
    let gauges = [
        ("shardwright_requests_waiting", 0.0),
        ("shardwright_requests_running", 0.0),
        ("shardwright_kv_cache_usage_ratio", 0.0),
        ("shardwright_request_memory_reserved_bytes", MEBIBYTE),
    ];
    for (name, most) in gauges {
        while let left = metric(client, name).await?
            && left > most
        {
            ensure!(start.elapsed() < SETTLE_TIMEOUT, "every client has gone, but {name} stays at {left}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { clients, seconds, seed, requests, preemptions, probes, slowest_probe_ms, .. } = self;
        let Counts { completed, abandoned, malformed, costly, turned_away } = requests;
        writeln!(
            out,
            "{clients} clients for {seconds:.0} s (seed {seed}): no request failed, and no KV block leaked\n"
        )?;
        writeln!(
            out,
            "requests     {completed} completed, {abandoned} abandoned, {malformed} malformed, {costly} costly, {turned_away} got 429"
        )?;
        writeln!(out, "preemptions  {preemptions}")?;
        if let Some(Percentiles { p50, p99 }) = self.probe_ms {
            writeln!(out, "/livez, ms   p50 {p50:.1}, p99 {p99:.1}, slowest of {probes} {slowest_probe_ms:.1}")?;
        }
        write!(out, "RSS, MiB     {:.1?}, of {:.0} planned", self.resident_mebibytes, self.planned_mebibytes)
    }
}
