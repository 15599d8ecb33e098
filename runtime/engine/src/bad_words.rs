//! vLLM's `bad_words`: a word's last token is banned whenever the output ends with the rest of it.

/// An index of the words, so that a step's cost follows the longest match and not the size of the list.
pub struct BadWords {
    /// Each word's prefix backwards, and its last token. Sorted, so the prefixes that share an ending are neighbours.
    words: Vec<(Box<[u32]>, u32)>,
}

impl BadWords {
    pub fn new(words: &[Vec<u32>]) -> Self {
        let entry = |(last, prefix): (&u32, &[u32])| (prefix.iter().rev().copied().collect(), *last);
        let mut words = Vec::from_iter(words.iter().filter_map(|word| word.split_last()).map(entry));
        words.sort_unstable();
        Self { words }
    }

    /// The tokens that would complete a word after `output`.
    pub fn banned(&self, output: &[u32]) -> Vec<u32> {
        let (mut banned, mut matching, mut backwards) = (Vec::new(), &self.words[..], output.iter().rev());
        for depth in 0.. {
            let (whole, longer) = matching.split_at(matching.partition_point(|(prefix, _)| prefix.len() == depth));
            banned.extend(whole.iter().map(|(_, last)| last));
            let Some(token) = backwards.next().filter(|_| !longer.is_empty()) else { break };
            let start = longer.partition_point(|(prefix, _)| prefix[depth] < *token);
            matching = &longer[start..longer.partition_point(|(prefix, _)| prefix[depth] <= *token)];
        }
        banned
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::BadWords;

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn it_bans_what_a_search_of_every_word_would(
            words in vec(vec(0..4u32, 0..5), 0..12), output in vec(0..4u32, 0..6),
        ) {
            let split = words.iter().filter_map(|word| word.split_last());
            let matches = split.filter(|(_, prefix)| output.ends_with(prefix));
            let expected = BTreeSet::from_iter(matches.map(|(last, _)| *last));
            prop_assert_eq!(BTreeSet::from_iter(BadWords::new(&words).banned(&output)), expected);
        }
    }
}
