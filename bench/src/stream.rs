//! Reads one streamed completion, and notes when its tokens came.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use eventsource_stream::Eventsource;
use futures::{StreamExt, stream};
use reqwest::Response;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::error_message;
use crate::workload::Workload;

/// When each chunk of tokens came, counted from the sending of the request.
pub struct Timing(pub Vec<Duration>);

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<IgnoredAny>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
}

pub async fn time(response: Response, sent: Instant, workload: &Workload) -> Result<Timing> {
    let bytes = stream::try_unfold(response, |mut response| async move {
        reqwest::Result::Ok(response.chunk().await?.map(|bytes| (bytes, response)))
    });
    let mut events = pin!(bytes.eventsource());
    let (mut arrivals, mut usage) = (Vec::new(), None);
    while let Some(event) = events.next().await {
        let arrival = sent.elapsed();
        let data = event.map_err(|error| anyhow!("the stream broke off or stalled ({error})"))?.data;
        if data == "[DONE]" {
            break;
        }
        let chunk: Chunk = serde_json::from_str(&data)
            .with_context(|| format!("the stream holds something other than a completion: {}", error_message(&data)))?;
        ensure!(chunk.error.is_none(), "the server gave up: {}", error_message(&data));
        // A chunk counts even without text, as a special token or a part of a character has none.
        if chunk.choices.is_some_and(|choices| !choices.is_empty()) {
            arrivals.push(arrival);
        }
        usage = chunk.usage.or(usage);
    }

    ensure!(!arrivals.is_empty(), "the server streamed no tokens");
    usage.context("the stream ended without `usage`, so its tokens cannot be counted")?.ensure_as_asked(workload)?;
    // Some servers follow the last token with a chunk that only gives the finish reason.
    arrivals.truncate(workload.output_tokens as usize);
    Ok(Timing(arrivals))
}

impl Usage {
    fn ensure_as_asked(&self, workload: &Workload) -> Result<()> {
        let (read, given) = (self.prompt_tokens, workload.prompt_tokens);
        ensure!(read == given, "the server counted {read} prompt tokens, and was sent {given}");
        let (made, asked) = (self.completion_tokens, workload.output_tokens);
        ensure!(made == asked, "the server made {made} tokens, not {asked}; it may lack `ignore_eos`, or the context");
        Ok(())
    }
}
