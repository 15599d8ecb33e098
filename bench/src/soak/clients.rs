//! The clients of a soak: a tenth of their requests are malformed, a fifth are abandoned, and one in fifty is costly.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use reqwest::{Response, StatusCode};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::costly::costly;
use crate::client::{Client, merged, streamed_request};
use crate::prompts::Prompts;
use crate::stream;
use crate::workload::Workload;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub completed: u64,
    pub abandoned: u64,
    pub malformed: u64,
    /// Completed, refused as too costly, or abandoned.
    pub costly: u64,
    /// Refused with 429.
    pub turned_away: u64,
}

#[derive(Deserialize)]
struct Reply {
    choices: Vec<IgnoredAny>,
}

/// No request starts after `end`.
pub async fn run(client: &Client, workload: &Workload, prompts: &Prompts, end: Instant) -> Result<Counts> {
    let counts = RefCell::new(Counts::default());
    let one_client = async |mut random: Rng| {
        while Instant::now() < end {
            let body = streamed_request(workload, random.usize(..workload.models.len()), prompts.next(&mut random));
            if random.u8(..50) == 0 {
                let (body, patience) = (costly(body, &mut random), Duration::from_millis(random.u64(..3000)));
                let patience = if random.u8(..4) == 0 { patience } else { Duration::MAX };
                let answered = timeout(patience, send_costly(client, body)).await.unwrap_or(Ok(true))?;
                let Counts { costly, turned_away, .. } = &mut *counts.borrow_mut();
                *if answered { costly } else { turned_away } += 1;
                continue;
            }
            let body = varied(body, &mut random);
            let (sent, roll) = (Instant::now(), random.u8(..10));
            let response = client.post(if roll == 0 { malformed(body, &mut random) } else { body.to_string() }).await?;
            if response.status() == StatusCode::TOO_MANY_REQUESTS {
                counts.borrow_mut().turned_away += 1;
                tokio::time::sleep(retry_after(&response)?).await;
            } else if roll == 0 {
                ensure!(response.status().is_client_error(), "a malformed request got {}", response.status());
                counts.borrow_mut().malformed += 1;
            } else if roll <= 2 {
                abandon(client.successful(response).await?, workload, &mut random).await?;
                counts.borrow_mut().abandoned += 1;
            } else {
                stream::time(client.successful(response).await?, sent, workload).await?;
                counts.borrow_mut().completed += 1;
            }
        }
        Ok(())
    };
    let mut random = Rng::with_seed(workload.seed);
    futures::future::try_join_all((0..workload.concurrency).map(|_| one_client(random.fork()))).await?;
    Ok(counts.into_inner())
}

/// Returns false for a 429. Otherwise it must be refused with 400, or be answered whole.
async fn send_costly(client: &Client, body: String) -> Result<bool> {
    let response = client.post(body).await?;
    let status = response.status();
    if !matches!(status, StatusCode::BAD_REQUEST | StatusCode::TOO_MANY_REQUESTS) {
        let reply = client.successful(response).await?.json::<Reply>().await.context("a costly reply is cut short")?;
        ensure!(!reply.choices.is_empty(), "a costly reply has no choices");
    }
    Ok(status != StatusCode::TOO_MANY_REQUESTS)
}

/// Leaves half of the requests greedy. The others get sampling, penalties, beam search or a grammar, in ways that
/// never end a reply early.
fn varied(body: Value, random: &mut Rng) -> Value {
    let extra = match random.u8(..8) {
        0 => json!({"temperature": 1, "top_p": 0.9, "top_k": 40}),
        1 => json!({"repetition_penalty": 1.2, "echo": true, "logprobs": 3}),
        2 => json!({"num_beams": 3, "no_repeat_ngram_size": 3}),
        3 => json!({"guided_regex": "[a-z ]{100000}"}),
        _ => json!({}),
    };
    merged(body, &extra)
}

fn malformed(mut body: Value, random: &mut Rng) -> String {
    match random.u8(..7) {
        0 => return body.to_string().split_off(1),
        1 => return format!("{{\"prompt\": {}", "[".repeat(10_000)),
        2 => body["temperature"] = json!("hot"),
        3 => body["max_tokens"] = json!(u32::MAX),
        4 => body["prompt"] = json!("far too long ".repeat(100_000)),
        5 => body["guided_regex"] = json!("(unclosed"),
        _ => body["no_such_parameter"] = json!(1),
    }
    body.to_string()
}

/// Half leave within a second, most likely from the queue, and the others partway through the reply.
async fn abandon(mut response: Response, workload: &Workload, random: &mut Rng) -> Result<()> {
    if random.bool() {
        tokio::time::sleep(Duration::from_millis(random.u64(..1000))).await;
    } else {
        for _ in 0..=random.u32(..=workload.output_tokens / 2) {
            response.chunk().await?;
        }
    }
    Ok(())
}

fn retry_after(response: &Response) -> Result<Duration> {
    let seconds = response.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
    seconds.map(Duration::from_secs).context("a 429 came without Retry-After")
}
