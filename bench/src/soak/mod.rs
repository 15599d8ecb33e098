//! Overloads a Shardwright server for a while. A request that fails or a block that leaks fails the run.

mod clients;
mod watch;

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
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
}

pub async fn run(client: &Client, workload: &Workload, prompts: &Prompts, seconds: u32) -> Result<Report> {
    let preemptions_before = metric(client, "shardwright_preemptions_total").await?;
    let (start, (stop, stopped)) = (Instant::now(), tokio::sync::oneshot::channel());
    // As a task of its own, so that the time for the clients' work is not counted as the server's.
    let watching = tokio::spawn(watch(client.clone(), stopped));
    let requests = clients::run(client, workload, prompts, start + Duration::from_secs(seconds.into())).await?;
    let (seconds, _) = (start.elapsed().as_secs_f64(), stop.send(()));
    let Samples { probes, resident_bytes } = watching.await??;
    expect_nothing_left(client).await?;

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
        resident_mebibytes: periods
            .map(|bytes| bytes.iter().copied().fold(0.0, f64::max) / f64::from(1 << 20))
            .collect(),
    })
}

async fn expect_nothing_left(client: &Client) -> Result<()> {
    let start = Instant::now();
    for name in ["shardwright_requests_waiting", "shardwright_requests_running", "shardwright_kv_cache_usage_ratio"] {
        while let left @ f64::MIN_POSITIVE.. = metric(client, name).await? {
            ensure!(start.elapsed() < SETTLE_TIMEOUT, "every client has gone, but {name} stays at {left}");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { clients, seconds, seed, requests, preemptions, probes, slowest_probe_ms, .. } = self;
        let Counts { completed, abandoned, malformed, turned_away } = requests;
        writeln!(
            out,
            "{clients} clients for {seconds:.0} s (seed {seed}): no request failed, and no KV block leaked\n"
        )?;
        writeln!(
            out,
            "requests     {completed} completed, {abandoned} abandoned, {malformed} malformed, {turned_away} got 429"
        )?;
        writeln!(out, "preemptions  {preemptions}")?;
        if let Some(Percentiles { p50, p99 }) = self.probe_ms {
            writeln!(out, "/livez, ms   p50 {p50:.1}, p99 {p99:.1}, slowest of {probes} {slowest_probe_ms:.1}")?;
        }
        write!(out, "RSS, MiB     {:.1?}", self.resident_mebibytes)
    }
}
