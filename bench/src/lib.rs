//! `shardwright bench`: loads any OpenAI-compatible server with streamed completions, and reports its speed.

mod arguments;
mod client;
mod error;
mod prompts;
mod report;
mod soak;
mod stream;
mod workload;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};

pub use crate::arguments::Arguments;
use crate::arguments::Output;
use crate::client::Client;
use crate::prompts::Prompts;
use crate::report::Report;
use crate::workload::Workload;

/// Returns the text to print. One failed request fails the run, as its figures would then be for another workload.
pub async fn run(arguments: Arguments) -> Result<String> {
    ensure!(arguments.shared_tokens <= arguments.prompt_tokens, "--shared-tokens exceeds --prompt-tokens");
    let client = Client::new(&arguments)?;
    let models = match arguments.model.is_empty() {
        false => arguments.model.clone(),
        true => {
            vec![client.first_model().await.context("cannot ask the server for its model, which --model can name")?]
        }
    };
    let workload = Workload::new(&arguments, models);
    let prompts = Prompts::new(&workload, arguments.vocabulary.get());
    match arguments.soak {
        Some(seconds) => print(&soak::run(&client, &workload, &prompts, seconds.get()).await?, arguments.output),
        None => print(&measure(&client, workload, &prompts).await?, arguments.output),
    }
}

async fn measure(client: &Client, workload: Workload, prompts: &Prompts) -> Result<Report> {
    let (mut random, asked) = (fastrand::Rng::with_seed(workload.seed), &workload);
    let requests = (1..=workload.requests).map(|number| {
        let body = client::streamed_request(asked, number - 1, prompts.next(&mut random));
        async move { client.complete(asked, &body).await.with_context(|| format!("request {number} failed")) }
    });
    let start = Instant::now();
    let timings: Vec<_> = futures::stream::iter(requests).buffer_unordered(workload.concurrency).try_collect().await?;
    Ok(Report::new(workload, &timings, start.elapsed()))
}

fn print(report: &(impl ToString + serde::Serialize), output: Output) -> Result<String> {
    Ok(match output {
        Output::Text => report.to_string(),
        Output::Json => serde_json::to_string_pretty(report)?,
    })
}
