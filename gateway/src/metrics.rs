//! What Prometheus scrapes.

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, Result, TextEncoder};

const WAIT_BUCKETS: [f64; 12] = [0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0];

pub struct Metrics {
    registry: Registry,
    /// By `NAMESPACE/NAME`, which is empty for a request that named no known model, and by status.
    pub responses: IntCounterVec,
    pub retries: IntCounter,
    pub connections: IntGauge,
    pub waiting: IntGauge,
    pub wait_time: Histogram,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("shardwright_gateway".to_owned()), None)?;
        let responses = Opts::new("responses_total", "Responses to requests for a model.");
        let wait_time = HistogramOpts::new("wait_seconds", "How long a request was held until a pod was ready.");
        Ok(Self {
            responses: add(&registry, IntCounterVec::new(responses, &["inference_model", "status"]))?,
            retries: add(&registry, IntCounter::new("retries_total", "Requests that were sent to a pod again."))?,
            connections: add(&registry, IntGauge::new("connections", "Open connections of clients."))?,
            waiting: add(&registry, IntGauge::new("requests_waiting", "Requests that are held until a pod is ready."))?,
            wait_time: add(&registry, Histogram::with_opts(wait_time.buckets(WAIT_BUCKETS.into())))?,
            registry,
        })
    }

    pub fn render(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: Result<M>) -> Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
