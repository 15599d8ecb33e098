//! The requests to send: how many, how long, and how many at once.

use std::num::NonZeroUsize;

use serde::Serialize;

use crate::arguments::Arguments;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    /// All of `models`, for the report.
    pub model: String,
    #[serde(skip)]
    pub models: Vec<String>,
    pub concurrency: usize,
    pub requests: usize,
    pub prompt_tokens: u32,
    pub shared_tokens: u32,
    pub output_tokens: u32,
    pub seed: u64,
}

impl Workload {
    pub fn new(arguments: &Arguments, models: Vec<String>) -> Self {
        let concurrency = arguments.concurrency.get();
        let requests = arguments.requests.map_or(concurrency.saturating_mul(4), NonZeroUsize::get);
        Self {
            model: models.join(", "),
            models,
            concurrency: concurrency.min(requests),
            requests,
            prompt_tokens: arguments.prompt_tokens,
            shared_tokens: arguments.shared_tokens,
            output_tokens: arguments.output_tokens,
            // Short enough to retype, and to survive JSON's doubles.
            seed: arguments.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        }
    }
}
