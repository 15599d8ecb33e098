//! The edits that some of transformers' tokenizers make to decoded text, applied to text that arrives in parts.

/// What `clean_up_tokenization_spaces` replaces, in its order.
const SPACES: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

/// Each edit has the text that it holds back, until it knows what follows.
#[derive(Clone, Default)]
pub struct Cleanup(Vec<(Edit, String)>);

#[derive(Clone)]
enum Edit {
    Replace(&'static str, &'static str),
    Trim { has_begun: bool },
}

impl Cleanup {
    /// `joins_subwords` is for subword-nmt's notation, in which `@@` ends a token that its word goes on after.
    pub fn new(joins_subwords: bool, trims: bool, cleans_up_spaces: bool) -> Self {
        let edits = (joins_subwords.then_some(Edit::Replace("@@ ", "")).into_iter())
            .chain(trims.then_some(Edit::Trim { has_begun: false }))
            .chain(SPACES.iter().filter(|_| cleans_up_spaces).map(|(from, to)| Edit::Replace(from, to)));
        Self(edits.map(|edit| (edit, String::new())).collect())
    }

    /// Returns the text that nothing later can change.
    pub fn push(&mut self, text: String) -> String {
        self.0.iter_mut().fold(text, |text, (edit, held)| edit.apply(held, &text))
    }

    /// What is left if the text ends with `text`.
    pub fn finish(&self, text: String) -> String {
        self.0.iter().cloned().fold(text, |text, (mut edit, mut held)| {
            let text = edit.apply(&mut held, &text);
            if matches!(edit, Edit::Trim { .. }) { text } else { text + &held }
        })
    }
}

impl Edit {
    fn apply(&mut self, held: &mut String, text: &str) -> String {
        match self {
            Self::Replace(from, to) => {
                held.push_str(text);
                let rest = &held[held.match_indices(*from).last().map_or(0, |(at, _)| at + from.len())..];
                let begun = (1..from.len()).rev().find(|length| rest.ends_with(&from[..*length])).unwrap_or(0);
                held.drain(..held.len() - begun).as_str().replace(*from, to)
            }
            Self::Trim { has_begun } => {
                let text = if *has_begun { text } else { text.trim_start() };
                let (words, spaces) = text.split_at(text.trim_end().len());
                let ready = if words.is_empty() { String::new() } else { std::mem::take(held) + words };
                *has_begun |= !words.is_empty();
                held.push_str(spaces);
                ready
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Cleanup, SPACES};

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn text_in_parts_is_edited_as_the_whole(parts in prop::collection::vec("( | |'|@|@@|n|t|s|\\.|é){0,3}", 0..14)) {
            let trimmed = parts.concat().replace("@@ ", "").trim().to_owned();
            let expected = SPACES.iter().fold(trimmed, |text, (from, to)| text.replace(from, to));
            let mut cleanup = Cleanup::new(true, true, true);
            prop_assert_eq!(&cleanup.finish(parts.concat()), &expected);
            let streamed = String::from_iter(parts.into_iter().map(|part| cleanup.push(part)));
            prop_assert_eq!(streamed + &cleanup.finish(String::new()), expected);
        }
    }
}
