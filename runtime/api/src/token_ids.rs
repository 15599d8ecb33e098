//! Checks and cuts token ids that a request gives as they are.

use crate::error::ApiError;

pub fn check_vocabulary(param: &str, mut tokens: impl Iterator<Item = u32>, size: usize) -> Result<(), ApiError> {
    let outside = tokens.find(|token| *token as usize >= size);
    let refuse = |token| ApiError::invalid(param, format!("token {token} is outside the model's vocabulary of {size}"));
    outside.map(refuse).map_or(Ok(()), Err)
}

/// Cuts as a tokenizer cuts a text: keeps the start, and the special tokens at the end. `special` is what the tokenizer
/// adds to a text.
pub fn truncate(tokens: &mut Vec<u32>, max_tokens: usize, special: &[u32]) {
    if tokens.len() > max_tokens {
        let closing = tokens.iter().rev().zip(special.iter().rev()).take_while(|(own, added)| own == added).count();
        let closing = closing.min(max_tokens);
        tokens.drain(max_tokens - closing..tokens.len() - closing);
        tokens.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cut_keeps_the_special_tokens_that_the_ids_end_with() {
        let cases: [(&[u32], usize, &[u32]); 4] = [
            (&[0, 5, 6, 7, 2], 3, &[0, 5, 2]),
            (&[0, 5, 6, 7, 8], 3, &[0, 5, 6]),
            (&[0, 5, 2], 3, &[0, 5, 2]),
            (&[5, 0, 2], 1, &[2]),
        ];
        for (tokens, max_tokens, expected) in cases {
            let mut tokens = tokens.to_vec();
            super::truncate(&mut tokens, max_tokens, &[0, 2]);
            assert_eq!(tokens, expected);
        }
    }
}
