//! Sets of tokens, as bitmasks.

use std::sync::Arc;

/// A bit for each token of the vocabulary: whether it may come next.
pub type TokenBitmask = Arc<[u32]>;

pub fn contains(bitmask: &[u32], token: u32) -> bool {
    bitmask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// Allows only `tokens`.
pub fn bitmask_of(tokens: &[u32], vocab: usize) -> Vec<u32> {
    let mut bitmask = vec![0; vocab.div_ceil(32)];
    tokens.iter().for_each(|token| set(&mut bitmask, *token, true));
    bitmask
}

fn set(bitmask: &mut [u32], token: u32, is_allowed: bool) {
    if let Some(word) = bitmask.get_mut(token as usize / 32) {
        *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
    }
}

/// The tokens that one row of logits may choose from. It makes no bitmask until one is ruled out.
pub struct AllowedTokens {
    words: usize,
    bitmask: Option<Vec<u32>>,
}

impl AllowedTokens {
    pub fn all(vocab: usize) -> Self {
        Self { words: vocab.div_ceil(32), bitmask: None }
    }

    pub fn intersect(&mut self, other: &[u32]) {
        let padded = other.iter().chain(std::iter::repeat(&0));
        self.words().iter_mut().zip(padded).for_each(|(word, other)| *word &= other);
    }

    pub fn set(&mut self, token: u32, is_allowed: bool) {
        set(self.words(), token, is_allowed);
    }

    /// None if every token is allowed.
    pub fn into_bitmask(self) -> Option<Vec<u32>> {
        self.bitmask
    }

    fn words(&mut self) -> &mut [u32] {
        self.bitmask.get_or_insert_with(|| vec![u32::MAX; self.words])
    }
}
