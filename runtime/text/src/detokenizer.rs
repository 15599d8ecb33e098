//! Incremental detokenization: turns tokens into text one at a time, without splitting a character.

use std::sync::Arc;

use anyhow::Result;

use crate::cleanup::Cleanup;
use crate::vocabulary::Vocabulary;

/// The most prompt tokens to keep as context. It covers one character in byte tokens, with some to spare.
const MAX_PREFIX_TOKENS: usize = 8;
/// The most tokens to hold back. Text that ends in U+FFFD may be an incomplete character, but a run of those is not.
const MAX_HELD_TOKENS: usize = 16;
/// The most tokens that an incomplete character is spread over.
const CHARACTER_TOKENS: usize = 3;

/// Which special tokens appear in the text.
#[derive(Clone)]
pub enum SpecialTokens {
    All,
    /// Those that are part of one of these markers.
    Within(Arc<[&'static str]>),
}

impl SpecialTokens {
    pub(crate) fn shows(&self, token: &str) -> bool {
        match self {
            Self::All => true,
            Self::Within(markers) => markers.iter().any(|marker| marker.contains(token)),
        }
    }
}

/// A token's text can depend on the previous token, as a leading space does. So new tokens are decoded together with
/// the last emitted ones, and the text of those is then stripped.
pub struct Detokenizer {
    vocabulary: Arc<Vocabulary>,
    special_tokens: SpecialTokens,
    window: Vec<u32>,
    /// How many tokens at the start of `window` have already been emitted.
    emitted: usize,
    /// Their text. It lacks the last character if that is still held.
    emitted_text: String,
    cleanup: Cleanup,
}

impl Detokenizer {
    /// `preceding` is the prompt that the output continues, or empty.
    pub fn new(vocabulary: Arc<Vocabulary>, preceding: &[u32], special_tokens: SpecialTokens) -> Self {
        // Text after a special token does not depend on what came before it.
        let usable =
            preceding.iter().rev().take(MAX_PREFIX_TOKENS).take_while(|token| vocabulary.special(**token).is_none());
        let whole = |count: usize| {
            let tail = &preceding[preceding.len() - count..];
            let text = vocabulary
                .decode_without_cleanup(tail)
                .ok()
                .filter(|text| !text.is_empty() && !text.contains('\u{fffd}'))?;
            Some((tail.to_vec(), text))
        };
        let (window, emitted_text) = (1..=usable.count()).find_map(whole).unwrap_or_default();
        Self {
            cleanup: vocabulary.cleanup.clone(),
            vocabulary,
            special_tokens,
            emitted: window.len(),
            window,
            emitted_text,
        }
    }

    /// Returns the text that `token` adds. It is empty while a character is incomplete.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let is_shown = match self.vocabulary.special(token) {
            Some(special) => self.special_tokens.shows(special),
            None => !self.vocabulary.bytes(token).is_empty(),
        };
        if !is_shown {
            return Ok(String::new());
        }
        self.window.push(token);
        let (mut new_text, held) = (self.new_text()?, self.window.len() - self.emitted);
        let looks_whole = !new_text.is_empty() && !new_text.ends_with('\u{fffd}');
        if looks_whole || (held >= MAX_HELD_TOKENS / 2 && !self.ends_within_a_character()) {
            self.keep_as_context(held)?;
        } else if held >= MAX_HELD_TOKENS {
            self.keep_as_context(CHARACTER_TOKENS)?;
            new_text.pop();
            self.emitted_text.pop();
        } else {
            new_text.clear();
        }
        Ok(self.cleanup.push(self.with_marker_restored(token, new_text)))
    }

    /// SentencePiece's decoder turns each `▁` into a space, even those in DeepSeek's markers.
    fn with_marker_restored(&self, token: u32, text: String) -> String {
        let may_be_marker = matches!(self.special_tokens, SpecialTokens::Within(_)) && self.vocabulary.is_added(token);
        let own = may_be_marker.then(|| self.vocabulary.token_str(token));
        match own.filter(|own| own.starts_with('<') && own.contains('▁') && self.special_tokens.shows(own)) {
            Some(marker) => text.replace(&marker.replace('▁', " "), &marker),
            None => text,
        }
    }

    /// The text that has not been emitted, even if it ends in an incomplete character.
    pub fn pending(&self) -> Result<String> {
        Ok(self.cleanup.finish(self.new_text()?))
    }

    fn new_text(&self) -> Result<String> {
        match self.vocabulary.decode_without_cleanup(&self.window)?.strip_prefix(&self.emitted_text) {
            Some(new_text) => Ok(new_text.to_owned()),
            // After an invalid byte, some tokenizers also replace the valid bytes before it.
            None => self.vocabulary.decode_without_cleanup(&self.window[self.emitted..]),
        }
    }

    fn keep_as_context(&mut self, tokens: usize) -> Result<()> {
        self.window.drain(..self.window.len() - tokens);
        (self.emitted, self.emitted_text) = (tokens, self.vocabulary.decode_without_cleanup(&self.window)?);
        Ok(())
    }

    fn ends_within_a_character(&self) -> bool {
        let last_tokens = &self.window[self.window.len() - CHARACTER_TOKENS..];
        let bytes: Vec<u8> = last_tokens.iter().flat_map(|token| self.vocabulary.bytes(*token)).collect();
        let invalid_end = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        str::from_utf8(invalid_end).is_err_and(|error| error.error_len().is_none())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, LazyLock};

    use proptest::prelude::*;

    use super::{Detokenizer, MAX_HELD_TOKENS, SpecialTokens};
    use crate::fuzz::tokenizers;
    use crate::vocabulary::Vocabulary;

    static VOCABULARIES: LazyLock<[Arc<Vocabulary>; 2]> =
        LazyLock::new(|| tokenizers().map(|tokenizer| Arc::new(Vocabulary::new(tokenizer, 300))));

    fn streamed(vocabulary: &Arc<Vocabulary>, tokens: &[u32]) -> String {
        let (mut detokenizer, mut text) =
            (Detokenizer::new(vocabulary.clone(), &[], SpecialTokens::All), String::new());
        for token in tokens {
            text += &detokenizer.push(*token).unwrap();
            assert!(detokenizer.window.len() <= 2 * MAX_HELD_TOKENS, "each token would cost more than the last");
        }
        text + &detokenizer.pending().unwrap()
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn runs_of_any_tokens_are_decoded_in_a_bounded_window(
            runs in prop::collection::vec((prop_oneof![0..300u32, 0x80..0x100u32, 256..275u32], 1..40usize), 0..9),
        ) {
            let tokens = Vec::from_iter(runs.iter().flat_map(|(token, count)| vec![*token; *count]));
            let [byte_level, byte_fallback] = &*VOCABULARIES;
            prop_assert_eq!(streamed(byte_level, &tokens), byte_level.decode(&tokens).unwrap());
            streamed(byte_fallback, &tokens);
        }

        #[test]
        fn valid_text_comes_back_whole_even_if_it_has_replacement_characters(text in "(a|語{1,30}|😀|\u{fffd}{1,30}){0,6}") {
            for vocabulary in &*VOCABULARIES {
                let tokens = vocabulary.tokenizer.encode(&*text, false).unwrap();
                prop_assert_eq!(&streamed(vocabulary, tokens.get_ids()), &text);
            }
        }
    }
}
