//! The markers around a thought, and the tokens that can spell them.

use anyhow::{Context, Result, ensure};

/// The most whitespace that may come before a thought under a grammar. GLM writes one newline.
const MAX_BREAK_BYTES: usize = 4;

/// Making these reads the whole vocabulary, so requests share them.
pub struct ThoughtMarkers {
    pub(super) start: Marker,
    pub(super) end: Marker,
    /// The tokens that begin `start`, and those of them that are added tokens.
    pub(super) openers: Vec<u32>,
    pub(super) added_openers: Vec<u32>,
    /// `openers`, and the tokens that are only a short line break.
    pub(super) first_tokens: Vec<u32>,
    /// For each number of bytes of `end` that are matched: the tokens that would complete it, and add more.
    pub(super) overruns: Vec<Vec<u32>>,
    /// For 1 to 3 missing bytes of a character: the tokens that have some of those, and nothing else.
    pub(super) continuations: [Vec<u32>; 3],
}

pub(super) struct Marker {
    pub bytes: Vec<u8>,
    /// For each number of bytes that are matched: the token to force next.
    pub next_tokens: Vec<u32>,
}

impl ThoughtMarkers {
    /// `token_bytes` and `is_added` describe each of the vocabulary's `size` tokens.
    pub fn new(
        start: &str,
        end: &str,
        size: usize,
        token_bytes: impl Fn(u32) -> Vec<u8>,
        is_added: impl Fn(u32) -> bool,
    ) -> Result<Self> {
        // Whitespace before the thought is skipped, whether or not it is the marker's own.
        let (start, end) = (start.trim_ascii_start().as_bytes(), end.as_bytes());
        ensure!(!start.is_empty() && !end.is_empty(), "a thought's markers cannot be empty");
        let (mut pieces, mut openers, mut first_tokens) = (Vec::new(), Vec::new(), Vec::new());
        let (mut overruns, mut continuations) = (vec![Vec::new(); end.len()], <[Vec<u32>; 3]>::default());
        for (token, bytes) in (0..size as u32).map(|token| (token, token_bytes(token))) {
            let Some((_, all_but_last)) = bytes.split_last() else { continue };
            let text = bytes.trim_ascii_start();
            if !text.is_empty() && start.starts_with(text) {
                openers.push(token);
            } else if text.is_empty() && bytes.ends_with(b"\n") && bytes.len() <= MAX_BREAK_BYTES {
                first_tokens.push(token);
            }
            if all_but_last.contains(&end[end.len() - 1]) {
                for (matched, overruns) in overruns.iter_mut().enumerate() {
                    let rest = follow(end, matched, &bytes).1;
                    overruns.extend((!rest.is_empty()).then_some(token));
                }
            }
            if bytes.iter().all(|byte| is_continuation(*byte)) {
                continuations.iter_mut().skip(bytes.len() - 1).for_each(|tokens| tokens.push(token));
            }
            if [start, end].iter().any(|marker| marker.windows(bytes.len()).any(|piece| piece == bytes)) {
                pieces.push((token, bytes));
            }
        }
        let (start, mut end) = (Marker::new(start, &pieces, &is_added)?, Marker::new(end, &pieces, &is_added)?);
        // Text such as `<` only looks like the start of an added token, which the model must then get whole.
        let first = end.next_tokens[0];
        if is_added(first) {
            end.next_tokens[..token_bytes(first).len()].fill(first);
        }
        let added_openers = openers.iter().copied().filter(|token| is_added(*token)).collect();
        first_tokens.extend(&openers);
        Ok(Self { start, end, openers, added_openers, first_tokens, overruns, continuations })
    }
}

impl Marker {
    fn new(bytes: &[u8], pieces: &[(u32, Vec<u8>)], is_added: impl Fn(u32) -> bool) -> Result<Self> {
        let next_token = |matched: usize| {
            let fitting = pieces.iter().filter(|(_, piece)| bytes[matched..].starts_with(piece));
            // Among equals the last wins, and byte fallback's tokens come before the ordinary ones.
            fitting.max_by_key(|(token, piece)| (is_added(*token), piece.len())).map(|(token, _)| *token)
        };
        let next_tokens = (0..bytes.len()).map(next_token).collect::<Option<_>>();
        let problem = || format!("the vocabulary cannot spell {:?}", String::from_utf8_lossy(bytes));
        Ok(Self { next_tokens: next_tokens.with_context(problem)?, bytes: bytes.to_vec() })
    }
}

/// Searches `bytes` for a marker, of which `matched` bytes came just before them. Returns how much of it is matched
/// then, and if that is all of it, what follows it.
pub(super) fn follow<'a>(marker: &[u8], mut matched: usize, mut bytes: &'a [u8]) -> (usize, &'a [u8]) {
    while matched < marker.len()
        && let Some((byte, rest)) = bytes.split_first()
    {
        let goes_on = |kept: &usize| marker[*kept] == *byte && marker[..matched].ends_with(&marker[..*kept]);
        (matched, bytes) = ((0..=matched).rev().find(goes_on).map_or(0, |kept| kept + 1), rest);
    }
    (matched, bytes)
}

pub(super) fn is_continuation(byte: u8) -> bool {
    byte.leading_ones() == 1
}
