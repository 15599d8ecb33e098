//! The shape of one step of the engine.

use std::fmt::{self, Display, Formatter};
use std::num::NonZeroU32;

/// The sequences of a batch. Decoding groups come first.
#[derive(Clone)]
pub struct Step(pub Vec<Group>);

/// `sequences` equal sequences, each with `tokens` new tokens and a length of `context` after the step.
#[derive(Clone, Copy)]
pub struct Group {
    pub sequences: u64,
    pub tokens: u64,
    pub context: u64,
}

impl Step {
    pub fn even(sequences: u64, tokens: u64, context: u64) -> Self {
        Self(vec![Group { sequences, tokens, context }])
    }

    /// Two decode batches with equally many keys: one long sequence among short ones, and all of equal length.
    pub fn mixed_and_even(sequences: u64, long: u64, short: u64) -> [Self; 2] {
        let mixed = Self([Self::even(1, 1, long).0, Self::even(sequences - 1, 1, short).0].concat());
        let even = Self::even(sequences, 1, mixed.keys() / sequences);
        [mixed, even]
    }

    /// The new tokens and the context of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().flat_map(|group| (0..group.sequences).map(|_| (group.tokens, group.context)))
    }

    pub fn tokens(&self) -> u64 {
        self.sequences().map(|(tokens, _)| tokens).sum()
    }

    pub fn keys(&self) -> u64 {
        self.sequences().map(|(_, context)| context).sum()
    }

    /// The keys that some query sees, and the pairs of a query and a key that the causal mask allows.
    pub fn keys_and_pairs(&self, window: Option<NonZeroU32>) -> (u64, u64) {
        let window = u64::from(window.map_or(u32::MAX, u32::from));
        let keys = self.sequences().map(|(tokens, context)| context.min(window + tokens - 1));
        let ends = self.sequences().flat_map(|(tokens, context)| context - tokens + 1..=context);
        (keys.sum(), ends.map(|end| end.min(window)).sum())
    }
}

impl Display for Step {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let groups = self.0.iter().map(|group| format!("{}×{}@{}", group.sequences, group.tokens, group.context));
        out.write_str(&Vec::from_iter(groups).join("+"))
    }
}
