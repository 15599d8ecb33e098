//! Prompt lookup: drafts what followed the latest tokens when they last occurred.

/// A longer match says little more about what follows.
pub const LONGEST_MATCH: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub struct Match {
    /// How many of the latest tokens have occurred before.
    pub length: usize,
    pub continuation: Vec<u32>,
}

/// The longest match for the end of `tokens`, within them or in `encoder_input`, with up to `count` tokens that follow
/// it. Of equal matches, the latest counts.
///
/// It has no index: it reads 4 bytes for each token, where the step's attention reads tens of thousands.
pub fn longest_match(encoder_input: &[u32], tokens: &[u32], count: usize) -> Match {
    let [(in_input, input_end), (length, end)] = [encoder_input, tokens].map(|source| find(source, tokens));
    if in_input > length {
        return Match {
            length: in_input,
            continuation: encoder_input[input_end..].iter().copied().take(count).collect(),
        };
    }
    // A match that is nearer than `count` starts a repetition, which goes on.
    Match { length, continuation: tokens[end..].iter().copied().cycle().take(count).collect() }
}

/// The length of the match, and where it ends. Something follows it, unless its length is zero.
fn find(source: &[u32], tokens: &[u32]) -> (usize, usize) {
    let mut best = (0, source.len());
    for end in (1..source.len()).rev().filter(|end| tokens.last() == Some(&source[end - 1])) {
        let pairs = source[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST_MATCH).take_while(|(earlier, latest)| earlier == latest).count();
        if length > best.0 {
            best = (length, end);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(encoder_input: &[u32], tokens: &[u32]) -> (usize, Vec<u32>) {
        let Match { length, continuation } = longest_match(encoder_input, tokens, 3);
        (length, continuation)
    }

    #[test]
    fn the_longest_match_counts_and_of_equal_ones_the_latest() {
        assert_eq!(found(&[], &[1, 2, 3, 4, 5, 2, 6, 7, 1, 2]), (2, vec![3, 4, 5]));
        assert_eq!(found(&[], &[2, 3, 4, 2, 5, 6, 7, 2]), (1, vec![5, 6, 7]));
        assert_eq!(found(&[], &[1, 2, 3]), (0, vec![]));
        assert_eq!(found(&[], &[1]), (0, vec![]));
    }

    #[test]
    fn a_repetition_goes_on_and_an_encoder_s_input_does_not() {
        assert_eq!(found(&[], &[9, 1, 2, 1]), (1, vec![2, 1, 2]));
        assert_eq!(found(&[], &[7; 100]), (LONGEST_MATCH, vec![7; 3]));
        assert_eq!(found(&[4, 1, 2, 8], &[2, 1, 2]), (2, vec![8]));
    }
}
