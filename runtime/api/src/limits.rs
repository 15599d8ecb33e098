//! Limits on requests. `docs/api.md` lists them.

use std::sync::Arc;

use tokio::sync::Semaphore;

/// Room for a prompt of a million tokens.
pub const BODY_BYTES: usize = 8 << 20;
/// The total size of all long bodies that are being received or are waiting to be tokenized.
pub const WAITING_BYTES: usize = 128 << 20;
pub const NESTING: usize = 64;
/// The largest `n` or `best_of`.
pub const CHOICES: usize = 128;
/// The sequences of one request, summed over its prompts.
pub const SEQUENCES: usize = 1024;
pub const BEAMS: usize = 64;
pub const NGRAM_TOKENS: usize = 256;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const STOP_TOKENS: usize = 256;
pub const TOP_LOGPROBS: usize = 20;
pub const TOP_K: usize = 1024;
pub const BIASES: usize = 4096;
pub const TOOLS: usize = 512;
/// The size of a schema, a regex, a list of choices, or all the function schemas of a forced tool call.
pub const GRAMMAR_BYTES: usize = 256 << 10;

/// Limits the cores and memory that parsing and tokenizing use. Short and long bodies have separate semaphores, so that
/// a short prompt never waits behind a long one.
pub struct PreprocessLimits {
    pub short: Arc<Semaphore>,
    pub long: Arc<Semaphore>,
    /// One permit for each buffered byte beyond the size of a short body.
    pub buffer_bytes: Arc<Semaphore>,
}

impl Default for PreprocessLimits {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let [short, long, buffer_bytes] = [(cores / 2).clamp(2, 8), (cores / 4).clamp(1, 4), WAITING_BYTES]
            .map(|permits| Arc::new(Semaphore::new(permits)));
        Self { short, long, buffer_bytes }
    }
}
