//! Probes `/livez` and scrapes `/metrics` during a soak, as the kubelet and Prometheus would.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use crate::client::Client;

const PROBE_INTERVAL: Duration = Duration::from_millis(50);
const PROBES_PER_SCRAPE: usize = 10;

#[derive(Default)]
pub struct Samples {
    /// How long each `/livez` took, on a new connection.
    pub probes: Vec<Duration>,
    pub resident_bytes: Vec<f64>,
}

pub async fn watch(client: Client, mut stop: oneshot::Receiver<()>) -> Result<Samples> {
    let mut samples = Samples::default();
    while tokio::time::timeout(PROBE_INTERVAL, &mut stop).await.is_err() {
        if samples.probes.len() % PROBES_PER_SCRAPE == 0 {
            samples.resident_bytes.push(metric(&client, "process_resident_memory_bytes").await?);
        }
        let sent = Instant::now();
        client.get("../livez").await?;
        samples.probes.push(sent.elapsed());
    }
    Ok(samples)
}

pub async fn metric(client: &Client, name: &str) -> Result<f64> {
    let text = client.get("../metrics").await?.text().await?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    value.with_context(|| format!("the server has no metric {name}"))
}
