//! Cuts a stream of text at the first stop string.

/// Holds back only what could still turn out to start a stop string.
pub struct StopFilter {
    stops: Vec<String>,
    held: String,
}

impl StopFilter {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, held: String::new() }
    }

    /// Returns the text that can be sent, and whether a stop string has ended it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held.push_str(text);
        // The stop that is complete first wins, so the result does not depend on how the text was cut up.
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            self.held.truncate(start);
            return (self.flush(), true);
        }
        let could_start_a_stop = |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(could_start_a_stop).unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), false)
    }

    /// What was held back, for when the text has ended without a stop string.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::StopFilter;

    #[test]
    fn only_the_possible_start_of_a_stop_is_held() {
        let mut filter = StopFilter::new(vec!["END".into()]);
        assert_eq!(filter.push("the EN"), ("the ".into(), false));
        assert_eq!(filter.push("VY E"), ("ENVY ".into(), false));
        assert_eq!(filter.push("ND and on"), (String::new(), true));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_give_what_the_whole_text_would(
            pieces in prop::collection::vec("[abé]{0,3}", 0..12), stops in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let whole = pieces.concat();
            let prefixes = (0..=whole.len()).filter_map(|end| whole.get(..end));
            let expected = prefixes
                .flat_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop.as_str())).min())
                .next();

            let (mut filter, mut sent, mut stopped) = (StopFilter::new(stops.clone()), String::new(), false);
            for piece in &pieces {
                if !stopped {
                    let (text, hit) = filter.push(piece);
                    (sent, stopped) = (sent + &text, hit);
                }
            }
            prop_assert_eq!(stopped, expected.is_some());
            prop_assert_eq!(sent + &filter.flush(), expected.unwrap_or(&whole));
        }
    }
}
