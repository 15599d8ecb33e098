//! What Prometheus scrapes.

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result,
    TextEncoder,
};

/// In seconds: from a GPU's decode step to a long wait in the queue.
const BUCKETS: [f64; 22] = [
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0,
    40.0, 80.0, 160.0, 640.0,
];

pub struct Metrics {
    registry: Registry,
    pub ready: IntGauge,
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub cache_usage: Gauge,
    pub preemptions: IntCounter,
    pub prompt_tokens: IntCounter,
    pub prefix_hit_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub drafts: IntCounter,
    pub draft_tokens: IntCounter,
    pub accepted_tokens: IntCounter,
    pub queue_time: Histogram,
    pub time_to_first_token: Histogram,
    pub time_between_tokens: Histogram,
    pub request_duration: Histogram,
    pub lora_load_time: Histogram,
    /// By route and status.
    pub responses: IntCounterVec,
    /// These two are by the GPU's UUID and its rank.
    pub gpu_memory_used: IntGaugeVec,
    pub gpu_memory_total: IntGaugeVec,
    /// By mode.
    pub collective: IntGaugeVec,
    pub memory_budget: IntGauge,
    pub memory_reserved: IntGauge,
    pub dropped_log_lines: IntCounter,
    resident_memory: IntGauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new();
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("shardwright");
        let gauge = |name, help| add(&registry, IntGauge::with_opts(named(name, help)));
        let counter = |name, help| add(&registry, IntCounter::with_opts(named(name, help)));
        let by_gpu = |name, help| add(&registry, IntGaugeVec::new(named(name, help), &["gpu", "rank"]));
        let histogram = |name, help| {
            add(&registry, Histogram::with_opts(HistogramOpts::from(named(name, help)).buckets(BUCKETS.into())))
        };
        let cache_usage = named("kv_cache_usage_ratio", "The share of the KV cache that requests hold.");
        let responses = named("http_responses_total", "Responses, but for those of the probes.");
        let collective = named("collective_info", "How the shards sum their results: 1 for the mode in use.");
        Ok(Self {
            ready: gauge("ready", "Whether the server takes requests.")?,
            running: gauge("requests_running", "Requests in the batch.")?,
            waiting: gauge("requests_waiting", "Requests in the queue.")?,
            cache_usage: add(&registry, Gauge::with_opts(cache_usage))?,
            preemptions: counter("preemptions_total", "Requests sent back to the queue by a full cache.")?,
            prompt_tokens: counter("prompt_tokens_total", "Tokens in the prompts that have been started.")?,
            prefix_hit_tokens: counter("prefix_cache_hit_tokens_total", "Prompt tokens that were found in the cache.")?,
            generated_tokens: counter("generated_tokens_total", "Tokens generated.")?,
            drafts: counter("spec_decode_num_drafts_total", "Drafts verified: one for each sequence and step.")?,
            draft_tokens: counter("spec_decode_num_draft_tokens_total", "The tokens in those drafts.")?,
            accepted_tokens: counter("spec_decode_num_accepted_tokens_total", "Draft tokens that were accepted.")?,
            queue_time: histogram("queue_time_seconds", "From joining the queue to the first step.")?,
            time_to_first_token: histogram("time_to_first_token_seconds", "From a request to its first token.")?,
            time_between_tokens: histogram("time_between_tokens_seconds", "From one token to the next.")?,
            request_duration: histogram("request_duration_seconds", "From a request to the end of its reply.")?,
            lora_load_time: histogram("lora_load_seconds", "Copying an adapter to a slot, while no step runs.")?,
            responses: add(&registry, IntCounterVec::new(responses, &["route", "status"]))?,
            gpu_memory_used: by_gpu("gpu_memory_used_bytes", "Memory in use on the GPU, by any process.")?,
            gpu_memory_total: by_gpu("gpu_memory_total_bytes", "The GPU's memory.")?,
            collective: add(&registry, IntGaugeVec::new(collective, &["mode"]))?,
            memory_budget: gauge("request_memory_budget_bytes", "The host memory that requests may reserve.")?,
            memory_reserved: gauge("request_memory_reserved_bytes", "The part of it that is reserved.")?,
            dropped_log_lines: counter("log_lines_dropped_total", "Lines lost because the log was not read.")?,
            resident_memory: add(&registry, IntGauge::new("process_resident_memory_bytes", "The process's RSS."))?,
            registry,
        })
    }

    pub fn render(&self) -> Result<String> {
        self.resident_memory.set(resident_bytes().unwrap_or(0));
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

fn resident_bytes() -> Option<i64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: i64 = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}
