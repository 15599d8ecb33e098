//! Cuts a stream of text at the first stop string.

use std::sync::Arc;

/// Holds back the end of the text for as long as it could be the start of a stop string.
#[derive(Clone)]
pub struct StopFilter {
    stops: Arc<[String]>,
    /// The output includes the stop string, so text is sent at once and `held` serves only for matching.
    includes_stop: bool,
    /// The end of the text so far that could be the start of a stop string.
    held: String,
    /// The index of the stop string that has ended the text.
    found: Option<usize>,
}

impl StopFilter {
    pub fn new(mut stops: Vec<String>, includes_stop: bool) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops: stops.into(), includes_stop, held: String::new(), found: None }
    }

    /// The bytes that its clones share.
    pub fn memory(&self) -> usize {
        self.stops.iter().map(|stop| size_of::<String>() + stop.len()).sum()
    }

    /// Returns the text that can be sent.
    pub(crate) fn push(&mut self, text: &str) -> String {
        let sent = if self.includes_stop { self.held.len() } else { 0 };
        self.held.push_str(text);
        // Choose the stop that ends first, so that the result does not depend on token boundaries.
        let find =
            |(index, stop): (usize, &String)| self.held.find(stop).map(|start| (start + stop.len(), start, index));
        if let Some((end, start, index)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.found = Some(index);
            let held = std::mem::take(&mut self.held);
            return held[sent..if self.includes_stop { end } else { start }].to_owned();
        }
        let could_start_a_stop = |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(could_start_a_stop).unwrap_or(self.held.len());
        let released: String = self.held.drain(..safe).collect();
        if self.includes_stop { text.to_owned() } else { released }
    }

    /// The stop string that has ended the text.
    pub(crate) fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops[index].as_str())
    }

    /// Returns the held text, which can then no longer start a stop string.
    pub(crate) fn flush(&mut self) -> String {
        let held = std::mem::take(&mut self.held);
        if self.includes_stop { String::new() } else { held }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::StopFilter;

    #[test]
    fn only_the_possible_start_of_a_stop_is_held() {
        let mut filter = StopFilter::new(vec!["END".into()], false);
        let mut push = |text| (filter.push(text), filter.found().is_some());
        assert_eq!(push("the EN"), ("the ".into(), false));
        assert_eq!(push("VY E"), ("ENVY ".into(), false));
        assert_eq!(push("ND and on"), (String::new(), true));
    }

    proptest! {
        #![proptest_config(shardwright_tests::fuzz::seeded())]

        #[test]
        fn pieces_give_what_the_whole_text_would(
            pieces in prop::collection::vec("[abé]{0,3}", 0..12), stops in prop::collection::vec("[abé]{1,4}", 0..3),
            includes_stop: bool,
        ) {
            let whole = pieces.concat();
            let mut prefixes = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let expected = prefixes.find_map(|prefix| {
                let without = stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min()?;
                Some(if includes_stop { prefix } else { without })
            });

            let mut filter = StopFilter::new(stops.clone(), includes_stop);
            let (mut sent, mut stopped) = (String::new(), false);
            for piece in &pieces {
                if !stopped {
                    sent += &filter.push(piece);
                    stopped = filter.found().is_some();
                }
            }
            prop_assert_eq!(stopped, expected.is_some());
            prop_assert_eq!(sent + &filter.flush(), expected.unwrap_or(&whole));
        }
    }
}
