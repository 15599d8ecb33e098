//! What the engine is asked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use shardwright_loader::LoraAdapter;

use crate::beam_search::BeamSearchParams;
use crate::bitmask::TokenBitmask;
use crate::memory::Reservation;
use crate::output::Token;
use crate::penalties::Penalties;
use crate::reasoning::Reasoning;
use crate::sampling::Sampling;
use crate::structured_output::Grammar;

/// A sequence's state and its output stream.
const SEQUENCE_BYTES: usize = 4 << 10;
/// A token's id and its part of a block's hash, in vectors that double.
const TOKEN_BYTES: usize = 12;
/// An edit to the logits, and its copies in a step.
const EDIT_BYTES: usize = 64;
/// A bad word's vector, without its tokens.
const WORD_BYTES: usize = 48;

/// One prompt to continue once, or to search from.
pub struct Request {
    /// Not empty. With an encoder, it is the decoder's start token.
    pub prompt: Vec<u32>,
    /// Within the context. It is empty if the model has no encoder.
    pub encoder_input: Vec<u32>,
    pub params: Arc<SamplingParams>,
    /// With the prompt, within the context and the cache. At least one for a search.
    pub max_tokens: usize,
    pub seed: u64,
    pub grammar: Option<Grammar>,
    /// Not for a search.
    pub reasoning: Option<Reasoning>,
    /// Holds [`SamplingParams::memory_to_start`] already. The engine adds to it for each token.
    pub memory: Reservation,
    pub received: Instant,
}

/// The requests that come from one API call share these.
#[derive(Debug, Default)]
pub struct SamplingParams {
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// Takes the place of sampling, and of all penalties but the bias.
    pub beams: Option<BeamSearchParams>,
    /// A search then scores a token by its probability among those that are allowed.
    pub renormalizes_logits: bool,
    pub no_repeat_ngram_size: usize,
    /// The same for runs of tokens that the encoder's input has.
    pub encoder_no_repeat_ngram_size: usize,
    /// These two overrule all else. They count as generated, and cost a beam nothing of its score.
    pub forced_first_token: Option<u32>,
    /// Token number `max_tokens`, if it comes to that.
    pub forced_last_token: Option<u32>,
    /// A word's last token is banned whenever the output ends with the rest of it.
    pub bad_words: Vec<Vec<u32>>,
    pub allowed_tokens: Option<TokenBitmask>,
    pub end_tokens: BTreeSet<u32>,
    /// End tokens are banned until there are so many.
    pub min_tokens: usize,
    /// How many of the likeliest tokens to report at each position of the output.
    pub alternatives: usize,
    pub prompt_logprobs: bool,
    /// The same as `alternatives`, for the prompt.
    pub prompt_alternatives: usize,
    pub cache_salt: String,
    pub lora: Option<Arc<LoraAdapter>>,
    /// Lower runs first, and is preempted last.
    pub priority: i64,
}

impl SamplingParams {
    /// The sequences that run for one request.
    pub fn width(&self) -> usize {
        self.beams.map_or(1, |beams| beams.width)
    }

    /// The memory that all the requests with these parameters take together.
    pub fn shared_memory(&self) -> usize {
        // The engine's index has a copy of each word.
        let words = self.bad_words.iter().map(|word| 2 * (WORD_BYTES + size_of_val(&word[..])));
        words.sum::<usize>() + self.allowed_tokens.as_deref().map_or(0, size_of_val)
    }

    /// The memory that the engine takes for a request before it has generated anything.
    pub fn memory_to_start(&self, prompt_tokens: usize) -> usize {
        let edits = self.penalties.bias.len() + self.end_tokens.len();
        self.width() * (SEQUENCE_BYTES + edits * EDIT_BYTES + prompt_tokens * self.memory_per_token())
    }

    /// The memory that the engine reserves for a request in each step that generates.
    pub fn memory_per_output_token(&self) -> usize {
        // A beam's token is also in the search's tree, and its sequence is copied when it forks.
        let copies = self.beams.map_or(1, |beams| 2 * beams.width);
        copies * (Token::memory(self.alternatives) + self.memory_per_token())
    }

    /// The memory that a sequence keeps for each of its tokens.
    fn memory_per_token(&self) -> usize {
        let edits_logits = self.penalties.depend_on_tokens() || self.no_repeat_ngram_size > 0;
        TOKEN_BYTES + if edits_logits { EDIT_BYTES } else { 0 }
    }
}
