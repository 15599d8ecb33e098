//! Follows a reasoning model's thought, so that a grammar applies only after it and a budget can end it.
//!
//! The markers are followed by their bytes, since a model may spell them with any tokens.

mod markers;
#[cfg(test)]
mod tests;

use std::slice;
use std::sync::Arc;

pub use self::markers::ThoughtMarkers;
use self::markers::{follow, is_continuation};
use crate::bitmask;

/// Where one sequence is in its thought.
#[derive(Clone)]
pub struct Reasoning {
    markers: Arc<ThoughtMarkers>,
    token_bytes: Arc<dyn Fn(u32) -> Vec<u8> + Send + Sync>,
    /// How many more tokens the thought may have.
    budget: usize,
    /// The bytes that the thought's last character lacks.
    missing_bytes: usize,
    takes_line_break: bool,
    stage: Stage,
}

/// `matched` counts the bytes of the marker that ends the stage.
#[derive(Clone, Copy)]
enum Stage {
    Opening {
        matched: usize,
    },
    /// After a line break that the grammar does not allow. It would spoil an answer, so a thought must follow.
    AfterBreak,
    Thinking {
        matched: usize,
    },
    Answering,
}

/// What the next token may be.
#[derive(Debug, PartialEq)]
pub(crate) enum Next<'a> {
    /// Whatever the grammar allows, if there is one.
    Answer,
    /// The grammar's first token, or one of these.
    AnswerOrOpener(&'a [u32]),
    /// Any but these and the end tokens, since a grammar has yet to be satisfied.
    Thought { banned: &'a [u32] },
    /// One of these, whatever else the request asks.
    Forced(&'a [u32]),
}

impl Reasoning {
    /// `is_open` says that the prompt has opened the thought. Otherwise only the start of the output can.
    pub fn new(
        markers: Arc<ThoughtMarkers>,
        token_bytes: impl Fn(u32) -> Vec<u8> + Send + Sync + 'static,
        is_open: bool,
        budget: Option<usize>,
    ) -> Self {
        let stage = if is_open { Stage::Thinking { matched: 0 } } else { Stage::Opening { matched: 0 } };
        Self {
            markers,
            token_bytes: Arc::new(token_bytes),
            budget: budget.unwrap_or(usize::MAX),
            missing_bytes: 0,
            takes_line_break: false,
            stage,
        }
    }

    /// Lets a line break come before the thought under a grammar. It is only for a model that writes one, since a
    /// thought is forced after it.
    pub fn with_line_break(self, takes_line_break: bool) -> Self {
        Self { takes_line_break, ..self }
    }

    pub(crate) fn next(&self, has_grammar: bool) -> Next<'_> {
        let ThoughtMarkers { start, end, openers, first_tokens, overruns, continuations, .. } = &*self.markers;
        match self.stage {
            Stage::Thinking { matched } if self.budget == 0 => match self.missing_bytes.checked_sub(1) {
                Some(more) if matched == 0 && !continuations[more].is_empty() => Next::Forced(&continuations[more]),
                _ => Next::Forced(slice::from_ref(&end.next_tokens[matched])),
            },
            _ if !has_grammar => Next::Answer,
            Stage::Opening { matched: 0 } if self.takes_line_break => Next::AnswerOrOpener(first_tokens),
            Stage::Opening { matched: 0 } => Next::AnswerOrOpener(openers),
            Stage::AfterBreak => Next::Forced(openers),
            Stage::Opening { matched } => Next::Forced(slice::from_ref(&start.next_tokens[matched])),
            Stage::Thinking { matched } => Next::Thought { banned: &overruns[matched] },
            Stage::Answering => Next::Answer,
        }
    }

    /// Takes a token, and returns whether it belongs to the answer. `first_bitmask` is the grammar's, if there is one.
    pub(crate) fn push(&mut self, token: u32, first_bitmask: Option<&[u32]>) -> bool {
        let is_grammar_s = |first| bitmask::contains(first, token) && !self.markers.added_openers.contains(&token);
        self.stage = match self.stage {
            Stage::Answering => return true,
            Stage::Opening { matched: 0 } if first_bitmask.is_some_and(is_grammar_s) => {
                self.stage = Stage::Answering;
                return true;
            }
            Stage::Opening { matched: 0 }
                if first_bitmask.is_some() && (self.token_bytes)(token).trim_ascii().is_empty() =>
            {
                Stage::AfterBreak
            }
            Stage::AfterBreak => self.open(0, &(self.token_bytes)(token)),
            Stage::Opening { matched } => self.open(matched, &(self.token_bytes)(token)),
            Stage::Thinking { matched } => {
                self.budget = self.budget.saturating_sub(1);
                self.think(matched, &(self.token_bytes)(token))
            }
        };
        false
    }

    fn open(&mut self, matched: usize, bytes: &[u8]) -> Stage {
        let bytes = if matched == 0 { bytes.trim_ascii_start() } else { bytes };
        let expected = &self.markers.start.bytes[matched..];
        match bytes.strip_prefix(expected) {
            Some(thought) => self.think(0, thought),
            None if expected.starts_with(bytes) => Stage::Opening { matched: matched + bytes.len() },
            None => Stage::Answering,
        }
    }

    fn think(&mut self, matched: usize, bytes: &[u8]) -> Stage {
        self.missing_bytes = bytes.iter().fold(self.missing_bytes, |missing, byte| match byte.leading_ones() {
            _ if is_continuation(*byte) => missing.saturating_sub(1),
            length @ 2..=4 => length as usize - 1,
            _ => 0,
        });
        let end = &self.markers.end.bytes;
        let (matched, _) = follow(end, matched, bytes);
        if matched == end.len() { Stage::Answering } else { Stage::Thinking { matched } }
    }
}
