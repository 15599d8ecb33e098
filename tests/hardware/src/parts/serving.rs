//! `shardwright serve` on random weights, loaded by `shardwright bench`.

use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardwright_kernels::cuda::GpuInfo;
use tempfile::TempDir;
use ureq::Agent;

use super::memory;
use crate::model::{Load, Workload};
use crate::{Size, bundled};

pub fn serve_and_load(gpu: &GpuInfo, size: Size) -> Result<()> {
    let (workload, folder) = (Workload::of(size), TempDir::new()?);
    workload.shape.write(folder.path())?;
    println!("{}, in bf16", workload.shape.name);

    let start = Instant::now();
    let server = Server::start(folder.path(), workload.sizing)?;
    println!("\nready: {:.1} s", start.elapsed().as_secs_f64());
    let info = server.get("/info")?;
    time_the_loads(&server, &workload)?;

    println!("\n/info, with the warmup's choice of kernels:");
    info.as_object().into_iter().flatten().for_each(|(key, value)| print_entries(key, value));
    memory::compare_with_the_plan(gpu, &workload.shape, &info)
}

fn time_the_loads(server: &Server, Workload { shape, decode, prefill, batch, .. }: &Workload) -> Result<()> {
    // Untimed, while the GPU's clocks rise.
    server.bench(Load { requests: 1, ..*prefill })?;

    let speed = server.time("decode", "outputTokensPerSecond", *decode)?;
    let bytes = shape.step_bytes(decode.prompt_tokens + decode.output_tokens / 2);
    println!("decode reads: {:.3} GB/s", speed * bytes as f64 / 1e9);

    let prompts_per_second = server.time("prefill", "promptTokensPerSecond", *prefill)? / prefill.prompt_tokens as f64;
    println!("prefill reads: {:.3} GB/s", prompts_per_second * shape.step_bytes(prefill.prompt_tokens) as f64 / 1e9);
    let flops = prompts_per_second * shape.prefill_flops(prefill.prompt_tokens) as f64;
    println!("prefill computes: {:.3} TFLOP/s", flops / 1e12);

    server.time("batch", "outputTokensPerSecond", *batch).map(drop)
}

/// A line for each entry of a list.
fn print_entries(key: &str, value: &Value) {
    match value.as_array() {
        Some(entries) => entries.iter().for_each(|entry| print_entries(key, entry)),
        None => println!("  {key}: {value}"),
    }
}

struct Server {
    process: Child,
    agent: Agent,
    url: String,
}

impl Server {
    /// Returns once it is ready. Its log goes to our stderr, and so into the report.
    fn start(folder: &Path, sizing: &str) -> Result<Self> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let process = Command::new(bundled("shardwright")?)
            .arg("serve")
            .arg(folder)
            .args(format!("--device cuda --random-weights --shards 1 --port {port} {sizing}").split(' '))
            .spawn()
            .context("cannot start `shardwright`, which should lie beside this program")?;
        let agent = Agent::config_builder().proxy(None).build().into();
        let mut server = Self { process, agent, url: format!("http://127.0.0.1:{port}") };
        while server.get("/readyz").is_err() {
            if let Some(status) = server.process.try_wait()? {
                bail!("the server ended before it was ready ({status})");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(server)
    }

    fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_reader(self.agent.get(format!("{}{path}", self.url)).call()?.into_body().into_reader())?)
    }

    /// Prints and returns the benchmark's figure `rate`.
    fn time(&self, name: &str, rate: &str, load: Load) -> Result<f64> {
        let figures = self.bench(load)?;
        let speed = figures[rate].as_f64().with_context(|| format!("the benchmark gave no {rate}"))?;
        let Load { concurrency, prompt_tokens, output_tokens, .. } = load;
        println!("{name}: {speed:.2} tokens/s ({concurrency} at a time, {prompt_tokens} in, {output_tokens} out)");
        let (first, between) = (&figures["timeToFirstTokenMs"], &figures["timeBetweenTokensMs"]);
        println!("  ms to the first token {first}, and between tokens {between}");
        Ok(speed)
    }

    fn bench(&self, Load { concurrency, requests, prompt_tokens, output_tokens }: Load) -> Result<Value> {
        let output = Command::new(bundled("shardwright")?)
            .args(["bench", &self.url, "--output", "json"])
            .args([format!("--concurrency={concurrency}"), format!("--requests={requests}")])
            .args([format!("--prompt-tokens={prompt_tokens}"), format!("--output-tokens={output_tokens}")])
            .env("NO_PROXY", "*")
            .output()?;
        ensure!(output.status.success(), "the benchmark failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
