//! Serves random weights, and times whole requests.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright_kernels::cuda::GpuInfo;
use tempfile::TempDir;

use super::harness::Harness;
use super::memory;
use super::server::{RANDOM, Server};
use crate::figures::{self, Key, SHARDWRIGHT, Work};
use crate::findings::NOT_RUN;
use crate::model::Shape;
use crate::workload::{GREEDY, Load, NUCLEUS, TOP_P, Workload};

const OUTPUT_RATE: &str = "outputTokensPerSecond";
const PROMPT_RATE: &str = "promptTokensPerSecond";

pub fn serve_and_load(harness: Harness) -> Result<()> {
    let (workload, folder) = (harness.workload(), TempDir::new()?);
    workload.shape.write(folder.path())?;
    println!("{}, in bf16", workload.shape.name);

    let (start, idle) = (Instant::now(), memory::in_use(harness));
    let server = Server::start(folder.path(), None, &format!("{RANDOM} --shards 1 {}", workload.sizing))?;
    println!("\nready: {:.1} s", start.elapsed().as_secs_f64());
    let info = server.get("/info")?;
    time_the_loads(&server, &workload)?;
    time_top_p(&server, &workload, &info["model"])?;

    println!("\n/info, with the warmup's choice of kernels:");
    info.as_object().into_iter().flatten().for_each(|(key, value)| print_entries(key, value));
    send_odd_lengths(&server, &workload)?;
    memory::compare_with_the_plan("Memory", harness, 1, &info, idle)
}

/// The only check that uses cuBLAS, NCCL and CUDA graphs together, as a pod does.
pub fn serve_on_two(gpus: &[GpuInfo], harness: Harness) -> Result<()> {
    if gpus.len() < 2 {
        println!("{NOT_RUN}it takes two GPUs");
        return Ok(());
    }
    let (workload, folder, idle) = (harness.workload(), TempDir::new()?, memory::in_use(harness));
    workload.shape.write(folder.path())?;
    let server = Server::start(folder.path(), None, &format!("{RANDOM} --shards 2 {}", workload.sizing))?;
    let info = server.get("/info")?;
    let mode = format!("by {}", info["collectiveMode"].as_str().context("no collectiveMode in /info")?);
    figures::note("Two shards", &mode)?;

    send_odd_lengths(&server, &workload)?;
    let decode = speed(&server.bench(workload.decode)?, OUTPUT_RATE)?;
    let prefill = speed(&server.bench(workload.prefill)?, PROMPT_RATE)?;
    figures::note("Two shards", &format!("{mode}: decode {decode:.1} and prefill {prefill:.0} tokens/s"))?;
    memory::compare_with_the_plan("Memory of the first shard", harness, 2, &info, idle)
}

/// Sends prompt lengths that the warmup did not run, for which the libraries may load more code.
fn send_odd_lengths(server: &Server, Workload { prefill, .. }: &Workload) -> Result<()> {
    let lengths = std::iter::successors(Some(3), |length| Some((length * 4 / 3 + 1) | 1));
    lengths
        .take_while(|length| *length < prefill.prompt_tokens)
        .try_for_each(|prompt_tokens| server.bench(Load { requests: 1, prompt_tokens, ..*prefill }).map(drop))
}

fn speed(results: &Value, rate: &str) -> Result<f64> {
    results[rate].as_f64().with_context(|| format!("the benchmark gave no {rate}"))
}

fn time_the_loads(server: &Server, Workload { shape, decode, prefill, batch, .. }: &Workload) -> Result<()> {
    // An untimed request, to let the GPU's clocks rise.
    server.bench(Load { requests: 1, ..*prefill })?;

    let tokens = prefill.prompt_tokens;
    let prompt = Work { bytes: shape.step_bytes(tokens) as f64, flops: shape.prefill_flops(tokens) as f64 };
    for (name, rate, load, work) in [
        ("decode", OUTPUT_RATE, decode, decoding(shape, decode)),
        ("prefill", PROMPT_RATE, prefill, prompt.per(tokens)),
        ("batch", OUTPUT_RATE, batch, decoding(shape, batch)),
    ] {
        let (results, Load { concurrency, prompt_tokens, output_tokens, .. }) = (server.bench(*load)?, load);
        let speed = speed(&results, rate)?;
        println!("{name}: {speed:.2} tokens/s ({concurrency} at a time, {prompt_tokens} in, {output_tokens} out)");
        let (first, between) = (&results["timeToFirstTokenMs"], &results["timeBetweenTokensMs"]);
        println!("  ms to the first token {first}, and between tokens {between}");
        figures::record(&Key::served(name), SHARDWRIGHT, speed.recip(), work)?;
    }
    Ok(())
}

/// `shardwright bench` is always greedy, so this times both greedy and top-p requests itself.
fn time_top_p(server: &Server, Workload { shape, decode, .. }: &Workload, model: &Value) -> Result<()> {
    let (prompt, tokens) = (Vec::from_iter(1..=decode.prompt_tokens), decode.output_tokens);
    for (name, temperature, top_p) in [(GREEDY, 0.0, 1.0), (NUCLEUS, 1.0, TOP_P)] {
        let body = json!({
            "model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": true,
            "temperature": temperature, "top_p": top_p,
        });
        let start = Instant::now();
        let reply = server.complete(&body).with_context(|| format!("the {name} request failed"))?;
        let seconds = start.elapsed().as_secs_f64() / tokens as f64;
        ensure!(reply["usage"]["completion_tokens"] == tokens, "the {name} reply is not {tokens} tokens: {reply}");
        figures::record(&Key::served(name), SHARDWRIGHT, seconds, decoding(shape, decode))?;
    }
    Ok(())
}

/// The work for one token of a decode step, at the replies' average context length.
fn decoding(shape: &Shape, load: &Load) -> Work {
    let keys = load.concurrency * (load.prompt_tokens + load.output_tokens / 2);
    Work { bytes: shape.step_bytes(keys) as f64, flops: 0.0 }.per(load.concurrency)
}

/// Prints `value`, with a line for each entry if it is a list.
fn print_entries(key: &str, value: &Value) {
    match value.as_array() {
        Some(entries) => entries.iter().for_each(|entry| print_entries(key, entry)),
        None => println!("  {key}: {value}"),
    }
}
