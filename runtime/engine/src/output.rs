//! What the engine answers.

use crate::memory::MemoryError;

/// One item of a sequence's output stream.
#[derive(Clone)]
pub enum Event {
    Started {
        cached_tokens: usize,
    },
    /// Each token of the prompt but the first, with `prompt_logprobs`.
    PromptLogprob(Token),
    /// There is no token only if none was asked for.
    Generated(Option<Token>, Option<FinishReason>),
    Failed(RequestError),
}

/// Why a request has ended early.
#[derive(Clone, Debug)]
pub enum RequestError {
    /// Its own constraints cannot be met.
    Invalid(Box<str>),
    Memory(MemoryError),
    Internal(&'static str),
}

#[derive(Clone, Debug)]
pub struct Token {
    pub id: u32,
    pub log_probability: f32,
    /// One more than the number of likelier tokens at its position. Only a prompt's tokens have it.
    pub rank: Option<u32>,
    /// The likeliest ids at its position, best first, with their log-probabilities.
    pub alternatives: Box<[(u32, f32)]>,
}

impl Token {
    /// The memory that one takes from the engine to the reply. The engine reserves it, and the reader returns it.
    pub const fn memory(alternatives: usize) -> usize {
        2 * size_of::<Event>() + alternatives * size_of::<(u32, f32)>() + 32
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    EndToken,
    GrammarComplete,
    /// Set by the API, since the engine sees no text.
    StopString,
    Length,
}

/// A token by which a beam could go on.
pub struct Continuation {
    /// Its log-probability with the edits.
    pub score: f32,
    pub token: Token,
}
