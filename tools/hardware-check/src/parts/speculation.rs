//! Checks that drafts are verified and rolled back rightly, and times what speculation gains and costs.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright_tiny_models::checkpoint::TinyModel;
use shardwright_tiny_models::shrunk::shrunk;
use tempfile::TempDir;

use super::harness::Harness;
use super::server::{RANDOM, Server};
use crate::figures;
use crate::workload::{Load, Size, Workload};

/// For the mean error of a log-probability. Rounding gives about 0.02, and a wrong cache more than 1.
const TOLERANCE: f64 = 0.1;
const SMALL_STEPS: &str = "--shards 1 --max-batch-tokens 64 --max-batch-sequences 2 --memory-fraction 0.1";

pub fn verify_and_time(harness: Harness) -> Result<()> {
    let workload = harness.workload();
    verify("A tiny Llama", TinyModel::default(), workload.drafts)?;
    if harness.size == Size::Full {
        verify("A tiny Qwen3.5", shrunk("qwen3.5"), workload.drafts)?;
    }
    time(&workload)
}

/// Samples with a draft that is often right and often wrong. The same tokens, scored as a prompt, must then have the
/// same log-probabilities.
fn verify(name: &str, model: TinyModel, drafts: u64) -> Result<()> {
    let (folder, draft) = (model.in_folder(), model.blurred().in_folder());
    let flags = format!("{SMALL_STEPS} --always-speculate --num-speculative-tokens {drafts}");
    let server = Server::start(folder.path(), Some(draft.path()), &flags)?;
    let (prompt, tokens) = (Vec::from_iter(40..53), 8 * drafts as usize);
    let sampled = server.complete(&json!({
        "prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": 1, "ignore_eos": true, "logprobs": 0,
        "return_token_ids": true,
    }))?;
    let output: Vec<u32> = serde_json::from_value(sampled["choices"][0]["token_ids"].clone())?;
    let all = [&prompt[..], &output].concat();
    let scored = server.complete(&json!({"prompt": all, "max_tokens": 0, "echo": true, "logprobs": 0}))?;

    let last = |reply: &Value| {
        let all = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().into_iter().flatten();
        Vec::from_iter(all.rev().take(tokens).filter_map(Value::as_f64))
    };
    let errors = Vec::from_iter(last(&sampled).into_iter().zip(last(&scored)).map(|(a, b)| (a - b).abs()));
    let error = errors.iter().sum::<f64>() / tokens as f64;
    let (drafted, accepted) = counts(&server)?;
    println!("{name}: {accepted} of {drafted} draft tokens accepted, and a mean error of {error:.3}");
    ensure!(errors.len() == tokens && error <= TOLERANCE, "{name} has a mean error of {error:.3} when it speculates");
    ensure!(0.0 < accepted && accepted < drafted, "{name} accepted {accepted} of {drafted} draft tokens");
    Ok(())
}

/// Random weights allow only the two extremes: a lookup that is always right, and a draft model that never is.
fn time(Workload { shape, draft_shape, sizing, decode, .. }: &Workload) -> Result<()> {
    let (folder, draft) = (TempDir::new()?, TempDir::new()?);
    shape.write(folder.path())?;
    draft_shape.write(draft.path())?;
    let run = |draft: Option<&Path>, flags: &str, request: Value| -> Result<(f64, Value)> {
        let server = Server::start(folder.path(), draft, &format!("{RANDOM} --shards 1 {sizing} {flags}"))?;
        let (speed, (drafted, accepted)) = (tokens_per_second(&server, decode, request)?, counts(&server)?);
        let times = server.get("/info")?["speculation"]["stepTimes"].take();
        println!("{flags}: {speed:.1} tokens/s, {accepted} of {drafted} draft tokens accepted. Step times: {times}");
        Ok((speed, times))
    };
    let (right, _) = run(None, "--speculation ngram", json!({"logit_bias": {"1": 100}}))?;
    let (wrong, times) = run(Some(draft.path()), "--speculation draft", json!({}))?;
    let listed = |times: &Value| {
        let each =
            |time: &Value| format!("{}: {:.2}", time["rows"], 1e3 * time["seconds"].as_f64().unwrap_or(f64::NAN));
        Vec::from_iter(times.as_array().into_iter().flatten().take(5).map(each)).join(", ")
    };
    let (model, draft) = (listed(&times["model"]), listed(&times["draft"]));
    let speeds = format!("{right:.1} tokens/s if always right, and {wrong:.1} if never");
    figures::note("Speculation", &format!("{speeds}. Rows and ms of a step: {model}; of the draft's: {draft}"))
}

/// Of the second of two greedy requests, since the engine learns from the first.
fn tokens_per_second(server: &Server, load: &Load, mut request: Value) -> Result<f64> {
    (request["prompt"], request["max_tokens"]) =
        (json!(vec![1; load.prompt_tokens as usize]), load.output_tokens.into());
    (request["temperature"], request["ignore_eos"]) = (json!(0), json!(true));
    server.complete(&request)?;
    let start = Instant::now();
    server.complete(&request).map(|_| load.output_tokens as f64 / start.elapsed().as_secs_f64())
}

/// The draft tokens so far, and how many were accepted.
fn counts(server: &Server) -> Result<(f64, f64)> {
    let metrics = server.text("/metrics")?;
    let metric = |name: &str| {
        let prefix = format!("shardwright_spec_decode_num_{name}_tokens_total ");
        metrics.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).context("a metric is missing")
    };
    Ok((metric("draft")?, metric("accepted")?))
}
