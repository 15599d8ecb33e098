use std::num::{NonZeroU32, NonZeroUsize};

use clap::{Args, ValueEnum, value_parser};

#[derive(Args)]
pub struct Arguments {
    /// The server, such as http://localhost:8000, with or without /v1
    pub(crate) url: String,
    /// Requests in flight at once
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) concurrency: NonZeroUsize,
    /// Requests in all [default: 4 times the concurrency]
    #[arg(long, value_name = "N")]
    pub(crate) requests: Option<NonZeroUsize>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=1 << 24))]
    pub(crate) prompt_tokens: u32,
    /// How many tokens at the start of each prompt are the same in all, for a prefix cache to find
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) shared_tokens: u32,
    /// The length of each reply
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(1..=1 << 24))]
    pub(crate) output_tokens: u32,
    /// The name to ask for. With several, such as those of adapters, the requests take them in turn [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    pub(crate) model: Vec<String>,
    /// Sent as a bearer token
    #[arg(long, value_name = "KEY", env = "SHARDWRIGHT_BENCH_API_KEY", hide_env_values = true)]
    pub(crate) api_key: Option<String>,
    /// Prompts are random token ids below this
    #[arg(long, value_name = "N", default_value = "256")]
    pub(crate) vocabulary: NonZeroU32,
    /// Repeats an earlier run's prompts, which the server may have cached [default: a new seed]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// How long to wait for the next bytes of a response
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    pub(crate) timeout: NonZeroU32,
    /// Loads a Shardwright server for this long with mixed, abandoned, malformed and costly requests, and checks
    /// that none fails
    #[arg(long, value_name = "SECONDS", conflicts_with = "requests")]
    pub(crate) soak: Option<NonZeroU32>,
    #[arg(long, value_enum, default_value_t)]
    pub(crate) output: Output,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Output {
    #[default]
    Text,
    Json,
}
