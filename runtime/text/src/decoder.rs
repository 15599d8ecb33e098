//! Tokens to text, a token at a time, without splitting a character.

use std::sync::Arc;

use anyhow::Result;

use super::Text;

/// Enough for one character that is spelt in bytes, and a special token or two.
const MAX_LEAD_TOKENS: usize = 8;

/// Which special tokens are part of the text.
#[derive(Clone, Copy)]
pub enum Specials {
    All,
    Only(&'static [&'static str]),
}

/// A token's text can depend on the one before it, as a leading space does. So new tokens are
/// decoded behind those last emitted, and the difference is their text.
pub struct Decoder {
    text: Arc<Text>,
    specials: Specials,
    window: Vec<u32>,
    /// The tokens at the start of the window whose text is already out.
    emitted: usize,
}

impl Decoder {
    /// `preceding` is what the output continues, if anything.
    pub fn new(text: Arc<Text>, preceding: &[u32], specials: Specials) -> Self {
        // What follows a special token starts afresh.
        let preceding = preceding.rsplit(|token| text.vocabulary.special(*token).is_some()).next().unwrap_or_default();
        let is_whole =
            |tail: &&[u32]| text.decode(tail).is_ok_and(|lead| !lead.is_empty() && !lead.contains('\u{fffd}'));
        let mut tails = (1..=MAX_LEAD_TOKENS.min(preceding.len())).map(|count| &preceding[preceding.len() - count..]);
        let window = tails.find(is_whole).unwrap_or_default().to_vec();
        Self { text, specials, emitted: window.len(), window }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if let (Specials::Only(shown), Some(special)) = (self.specials, self.text.vocabulary.special(token))
            && !shown.contains(&special)
        {
            return Ok(String::new());
        }
        self.window.push(token);
        let fresh = self.pending()?;
        if fresh.is_empty() || fresh.ends_with('\u{fffd}') {
            return Ok(String::new());
        }
        self.window.drain(..self.emitted);
        self.emitted = self.window.len();
        Ok(fresh)
    }

    /// What has not been emitted, even if it ends in half a character.
    pub fn pending(&self) -> Result<String> {
        let (before, after) = (self.text.decode(&self.window[..self.emitted])?, self.text.decode(&self.window)?);
        match after.strip_prefix(&before) {
            Some(fresh) => Ok(fresh.to_owned()),
            // A stray byte makes some tokenizers garble the whole run of bytes before it.
            None => self.text.decode(&self.window[self.emitted..]),
        }
    }
}
