//! Binary search.

use std::ops::RangeInclusive;

/// The last value for which `holds` is true, given that it is true up to some point and false after it.
pub fn last_that(range: RangeInclusive<u64>, holds: impl Fn(u64) -> bool) -> Option<u64> {
    let (mut low, mut high) = range.into_inner();
    if low > high || !holds(low) {
        return None;
    }
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    Some(low)
}

/// What `find` gives for the first value that it gives anything for, if it does for all later ones too. Large values
/// cost more to try, so they are tried last.
pub fn first_found<T>(range: RangeInclusive<u32>, find: impl Fn(u32) -> Option<T>) -> Option<T> {
    let (mut low, last) = range.into_inner();
    let mut step = 0;
    let (mut high, mut found) = loop {
        let tried = (low <= last).then(|| last.min(low + step))?;
        match find(tried) {
            Some(found) => break (tried, found),
            None => (low, step) = (tried + 1, 2 * step + 1),
        }
    };
    while low < high {
        let middle = low.midpoint(high);
        match find(middle) {
            Some(earlier) => (high, found) = (middle, earlier),
            None => low = middle + 1,
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::first_found;

    #[test]
    fn the_first_is_found_wherever_it_lies() {
        for (start, end, first) in
            (1..4).flat_map(|start| (0..20).flat_map(move |end| (0..22).map(move |first| (start, end, first))))
        {
            let find = |value| (value >= first).then_some(value);
            assert_eq!(first_found(start..=end, find), (start..=end).find_map(find));
        }
    }
}
