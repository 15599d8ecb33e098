//! A set of offsets, kept as runs, so that its cost does not depend on their length.

use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Default)]
pub struct Ranges {
    /// The end of each run, by its start. Runs never touch.
    runs: BTreeMap<usize, usize>,
}

impl Ranges {
    /// The first offset of `range` that is not in the set.
    #[inline]
    pub fn first_gap(&self, range: &Range<usize>) -> Option<usize> {
        let covered = self.runs.range(..=range.start).next_back().map_or(0, |(_, &end)| end).max(range.start);
        (covered < range.end).then_some(covered)
    }

    pub fn insert(&mut self, mut range: Range<usize>) {
        if self.first_gap(&range).is_none() {
            return;
        }
        while let Some((&start, &end)) = self.runs.range(..=range.end).next_back()
            && end >= range.start
        {
            self.runs.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.runs.insert(range.start, range.end);
    }
}
