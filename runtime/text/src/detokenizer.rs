//! Incremental detokenization: turns tokens into text one at a time, without splitting a character.

use std::sync::Arc;

use anyhow::Result;

use crate::TextProcessor;

/// The most prompt tokens to keep as context. It covers one character in byte tokens, with some to spare.
const MAX_PREFIX_TOKENS: usize = 8;

/// Which special tokens appear in the text.
#[derive(Clone, Copy)]
pub enum SpecialTokens {
    All,
    Only(&'static [&'static str]),
}

/// A token's text can depend on the previous token, as a leading space does. So new tokens are decoded together with
/// the last emitted ones, and the text of those is then stripped.
pub struct Detokenizer {
    text: Arc<TextProcessor>,
    special_tokens: SpecialTokens,
    window: Vec<u32>,
    /// How many tokens at the start of `window` have already been emitted.
    emitted: usize,
}

impl Detokenizer {
    /// `preceding` is the prompt that the output continues, or empty.
    pub fn new(text: Arc<TextProcessor>, preceding: &[u32], special_tokens: SpecialTokens) -> Self {
        // Text after a special token does not depend on what came before it.
        let preceding = preceding.rsplit(|token| text.vocabulary.special(*token).is_some()).next().unwrap_or_default();
        let is_whole =
            |tail: &&[u32]| text.decode(tail).is_ok_and(|lead| !lead.is_empty() && !lead.contains('\u{fffd}'));
        let mut tails = (1..=MAX_PREFIX_TOKENS.min(preceding.len())).map(|count| &preceding[preceding.len() - count..]);
        let window = tails.find(is_whole).unwrap_or_default().to_vec();
        Self { text, special_tokens, emitted: window.len(), window }
    }

    /// Returns the text that `token` adds. It is empty while a character is incomplete.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if let (SpecialTokens::Only(shown), Some(special)) = (self.special_tokens, self.text.vocabulary.special(token))
            && !shown.contains(&special)
        {
            return Ok(String::new());
        }
        self.window.push(token);
        let new_text = self.pending()?;
        if new_text.is_empty() || new_text.ends_with('\u{fffd}') {
            return Ok(String::new());
        }
        self.window.drain(..self.emitted);
        self.emitted = self.window.len();
        Ok(new_text)
    }

    /// The text that has not been emitted, even if it ends in an incomplete character.
    pub fn pending(&self) -> Result<String> {
        let (before, after) = (self.text.decode(&self.window[..self.emitted])?, self.text.decode(&self.window)?);
        match after.strip_prefix(&before) {
            Some(new_text) => Ok(new_text.to_owned()),
            // After an invalid byte, some tokenizers also replace the valid bytes before it.
            None => self.text.decode(&self.window[self.emitted..]),
        }
    }
}
