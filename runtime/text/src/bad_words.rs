//! Tokenizes vLLM's `bad_words`.

use anyhow::{Result, anyhow, ensure};

use crate::vocabulary::Vocabulary;

/// Each word as it starts a text, and as it follows a space.
///
/// As in vLLM, the second counts only if the space joins the word's first token and leaves as many tokens.
pub fn bad_word_tokens(vocabulary: &Vocabulary, words: &[String]) -> Result<Vec<Vec<u32>>> {
    let encode = |text: &str| {
        let tokens = match &vocabulary.segmenter {
            Some(segmenter) => segmenter.tokenizer.encode(text, false).map(|encoding| segmenter.ids(&encoding)),
            None => vocabulary.tokenizer.encode_fast(text, false).map(|encoding| encoding.get_ids().to_vec()),
        };
        tokens.map_err(|error| anyhow!("cannot tokenize {text:?}: {error}"))
    };
    let mut all = Vec::new();
    for word in words {
        let (bare, spaced) = (encode(word.trim_start())?, encode(&format!(" {}", word.trim_start()))?);
        ensure!(!bare.is_empty(), "the word {word:?} has no tokens");
        let is_variant = spaced.len() == bare.len() && spaced[0] != bare[0];
        all.push(bare);
        all.extend(is_variant.then_some(spaced));
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_also_banned_after_a_space_that_joins_it() {
        let [byte_level, _] = crate::fuzz::tokenizers();
        let vocabulary = Vocabulary::new(byte_level, 300);
        let words = bad_word_tokens(&vocabulary, &[" ax".into(), "x".into()]).unwrap();
        assert_eq!(Vec::from_iter(words.iter().map(|word| vocabulary.decode(word).unwrap())), ["ax", " ax", "x"]);
        assert!(bad_word_tokens(&vocabulary, &[" ".into()]).unwrap_err().to_string().contains("no tokens"));
    }
}
