//! The most that one request may ask. `docs/api.md` states these.

/// Room for a prompt of a million tokens.
pub const BODY_BYTES: usize = 8 << 20;
/// Over all the long bodies that are arriving, or waiting to be tokenized.
pub const WAITING_BYTES: usize = 128 << 20;
pub const NESTING: usize = 64;
/// `n`, and `best_of`.
pub const CHOICES: usize = 128;
/// Over all prompts.
pub const SEQUENCES: usize = 1024;
pub const BEAMS: usize = 64;
pub const NGRAM_TOKENS: usize = 256;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const STOP_TOKENS: usize = 256;
pub const ALTERNATIVES: usize = 20;
pub const TOP_K: usize = 1024;
pub const BIASES: usize = 4096;
pub const TOOLS: usize = 512;
/// A schema, a regex, a list of choices, or the schemas of all functions that a call is forced among.
pub const GRAMMAR_BYTES: usize = 256 << 10;
