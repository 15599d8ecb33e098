//! Limits on requests. `docs/limits.md` lists them.

use std::time::Duration;

pub const BODY_BYTES: usize = shardwright_protocol::MAX_BODY_BYTES;
pub const NESTING: usize = 64;
/// The largest `n` or `best_of`.
pub const CHOICES: usize = 128;
/// The sequences of one request, summed over its prompts.
pub const SEQUENCES: usize = 1024;
/// The texts to embed, or the documents to rerank, in one request. It is OpenAI's limit.
pub const POOLING_INPUTS: usize = 2048;
pub const BEAMS: usize = 64;
pub const NGRAM_TOKENS: usize = 256;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const STOP_TOKENS: usize = 256;
pub const TOP_LOGPROBS: usize = 20;
pub const TOP_K: usize = 1024;
pub const BIASES: usize = 4096;
pub const BAD_WORDS: usize = 1024;
pub const BAD_WORD_BYTES: usize = 256;
pub const TOOLS: usize = 512;
pub const TOOL_NAME_BYTES: usize = 256;
/// The size of a schema, a regex, a grammar, a list of choices, or all the function schemas that a grammar enforces.
pub const GRAMMAR_BYTES: usize = 256 << 10;
/// What compiling a grammar may take.
pub const GRAMMAR_CPU_TIME: Duration = Duration::from_secs(3);
pub const GRAMMAR_HEAP_BYTES: usize = 64 << 20;
/// The grammars that may be waiting for their second trial, over all requests.
pub const SLOW_GRAMMARS: usize = 16;
pub const REQUEST_ID_BYTES: usize = 128;
pub const CACHE_SALT_BYTES: usize = 4 << 10;
/// A request's line and headers together. It is also the size of hyper's buffers.
pub const HEADER_BYTES: usize = 64 << 10;
/// How long a connection may be idle between requests. Of the common proxies, Envoy keeps one longest: for an hour.
pub const KEEP_ALIVE: Duration = Duration::from_secs(65 * 60);
