//! `shardwright bench`: loads any OpenAI-compatible server with streamed completions, and reports its speed.

mod arguments;
mod client;
mod report;
mod stream;

use std::time::Instant;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};

pub use crate::arguments::Arguments;
use crate::arguments::Output;
use crate::client::Client;
use crate::report::{Load, Report};

/// Returns the text to print. One failed request fails the run, as its figures would then be for another load.
pub async fn run(arguments: Arguments) -> Result<String> {
    let client = Client::new(&arguments)?;
    let model = match arguments.model.clone() {
        Some(model) => model,
        None => client.first_model().await.context("cannot ask the server for its model, which --model can name")?,
    };
    let load = Load::new(&arguments, model);

    let mut random = fastrand::Rng::with_seed(load.seed);
    let (client, asked) = (&client, &load);
    let requests = (1..=load.requests).map(move |number| {
        let prompt = (0..asked.prompt_tokens).map(|_| random.u32(..arguments.vocabulary.get())).collect();
        async move { client.complete(asked, prompt).await.with_context(|| format!("request {number} failed")) }
    });
    let start = Instant::now();
    let timings: Vec<_> = futures::stream::iter(requests).buffer_unordered(load.concurrency).try_collect().await?;

    let report = Report::new(load, &timings, start.elapsed());
    Ok(match arguments.output {
        Output::Text => report.to_string(),
        Output::Json => serde_json::to_string_pretty(&report)?,
    })
}
