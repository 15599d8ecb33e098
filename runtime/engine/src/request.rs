//! What the engine is asked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use crate::beam_search::BeamSearchParams;
use crate::penalties::Penalties;
use crate::sampling::Sampling;

/// One prompt to continue once, or to search from.
pub struct Request {
    /// Not empty.
    pub prompt: Vec<u32>,
    pub params: Arc<SamplingParams>,
    /// With the prompt, within the context and the cache. At least one for a search.
    pub max_tokens: usize,
    pub seed: u64,
    pub grammar: Option<Box<dyn Grammar>>,
    pub received: Instant,
}

/// The requests that come from one API call share these.
#[derive(Debug, Default)]
pub struct SamplingParams {
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// Takes the place of sampling, and of all penalties but the bias.
    pub beams: Option<BeamSearchParams>,
    pub no_repeat_ngram_size: usize,
    pub end_tokens: BTreeSet<u32>,
    /// End tokens are banned until there are so many.
    pub min_tokens: usize,
    /// How many of the likeliest tokens to report at each position.
    pub alternatives: usize,
    pub prompt_logprobs: bool,
    pub cache_salt: String,
}

/// Structured output: which tokens may come next.
pub trait Grammar: Send {
    /// A bit for each token of the vocabulary.
    fn token_bitmask(&mut self) -> Result<Vec<u32>>;

    /// Returns whether nothing can follow.
    fn accept_token(&mut self, token: u32) -> Result<bool>;
}
