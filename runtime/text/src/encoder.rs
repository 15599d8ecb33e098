//! Turns text into tokens, a window at a time.
//!
//! The tokenizer takes hundreds of bytes of memory for each byte that it is given. So a long text is cut into windows
//! that overlap. Tokens near a window's edge may be wrong, and two windows are joined only where they agree.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use shardwright_engine::{Reservation, Scratch};
use tokenizers::{ModelWrapper, NormalizerWrapper, Tokenizer};

use crate::segmenter::Segmenter;

const WINDOW_BYTES: usize = 16 << 10;
/// In characters. Windows overlap by three of these, and must agree on the middle one.
const MARGIN: u32 = 256;
/// What the tokenizer takes for a byte of text, at worst: when each is a word and a token of its own.
const MEMORY_PER_BYTE: usize = 512;
/// WordPiece takes more, and SentencePiece's normalizer makes 18 characters of U+FDFA.
const MEMORY_PER_NORMALIZED_BYTE: usize = 1024;
/// More than the bytes of an average token.
const BYTES_PER_TOKEN: usize = 8;
const WORD_SEARCH_BYTES: usize = 256 << 10;

/// A token, and the characters of the text that it covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub token: u32,
    pub characters: Range<u32>,
}

/// Which tokens the caller has a use for. It may get more.
#[derive(Clone, Copy)]
pub enum Wanted {
    First(usize),
    /// If the start of the text is skipped, the spans count their characters from the end of that.
    Last(usize),
}

pub struct Encoding {
    pub spans: Vec<Span>,
    /// Whether the spans reach the end of the text.
    pub(crate) is_whole: bool,
    _memory: Scratch,
}

pub struct Encoder {
    /// The special tokens that the tokenizer puts before and after a text.
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    /// If there is one, it cuts the text in the tokenizer's place.
    segmenter: Option<Arc<Segmenter>>,
    has_language_prefixes: bool,
}

impl Encoder {
    pub fn new(tokenizer: &Tokenizer, segmenter: Option<Arc<Segmenter>>, has_language_prefixes: bool) -> Result<Self> {
        let sample = tokenizer.encode("a", true).map_err(cannot_tokenize)?;
        let (tokens, added) = (sample.get_ids(), sample.get_special_tokens_mask());
        let start = added.iter().position(|is_added| *is_added == 0).unwrap_or(added.len());
        let end = added.iter().rposition(|is_added| *is_added == 0).map_or(start, |last| last + 1);
        Ok(Self { before: tokens[..start].into(), after: tokens[end..].into(), segmenter, has_language_prefixes })
    }

    /// The token and the text of the target language that a text for Marian may start with, such as `>>fra<<`.
    pub fn language_prefix<'a>(&self, text: &'a str) -> Option<(u32, &'a str)> {
        let segmenter = self.segmenter.as_ref().filter(|_| self.has_language_prefixes && text.starts_with(">>"))?;
        let prefix = &text[..text.find("<<")? + 2];
        Some((segmenter.id(prefix), prefix))
    }

    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        add_special_tokens: bool,
        wanted: Wanted,
        memory: &Reservation,
    ) -> Result<Encoding> {
        let (segmenter, language) = (self.segmenter.as_deref(), self.language_prefix(text));
        let text = &text[language.map_or(0, |(_, prefix)| prefix.len())..];
        let windows = Windows { tokenizer, segmenter, memory, bytes: WINDOW_BYTES, margin: MARGIN };
        let mut encoding = match wanted {
            Wanted::First(count) => windows.first(text, count)?,
            Wanted::Last(count) => windows.last(text, count)?,
        };
        if let Some((token, prefix)) = language {
            let length = prefix.chars().count() as u32;
            for Span { characters, .. } in &mut encoding.spans {
                *characters = characters.start + length..characters.end + length;
            }
            encoding.spans.insert(0, Span { token, characters: 0..length });
        }
        if add_special_tokens {
            let span = |token: &u32| Span { token: *token, characters: 0..0 };
            encoding.spans.splice(..0, self.before.iter().map(span));
            encoding.spans.extend(self.after.iter().map(span));
        }
        Ok(encoding)
    }
}

struct Windows<'a> {
    tokenizer: &'a Tokenizer,
    segmenter: Option<&'a Segmenter>,
    memory: &'a Reservation,
    bytes: usize,
    margin: u32,
}

#[derive(Clone, Copy, Default)]
struct Position {
    byte: usize,
    character: u32,
}

impl Windows<'_> {
    /// Tokenizes ever more of the end of the text, until that has `count` tokens well clear of the cut.
    fn last(&self, text: &str, count: usize) -> Result<Encoding> {
        let mut bytes = count.saturating_mul(BYTES_PER_TOKEN).saturating_add(self.bytes);
        loop {
            let start = word_start(text, text.len().saturating_sub(bytes));
            let encoding = self.first(&text[start..], usize::MAX)?;
            if start == 0 || encoding.spans.len() > count + self.margin as usize {
                return Ok(encoding);
            }
            bytes *= 2;
        }
    }

    fn first(&self, text: &str, count: usize) -> Result<Encoding> {
        let (mut spans, mut memory) = (Vec::new(), self.memory.scratch(0)?);
        // The window that `spans` ends with: where it starts, where its own spans take over, and its length.
        let (mut start, mut seam, mut bytes) = (Position::default(), 0, self.bytes);
        let mut window = self.encode(text, start, bytes)?;
        loop {
            spans.truncate(index_at(&spans, seam));
            memory.grow(window.len() * size_of::<Span>())?;
            spans.extend_from_slice(&window[index_at(&window, seam)..]);
            let own_text = &text[start.byte..text.floor_char_boundary(start.byte + bytes)];
            let end = start.character + own_text.chars().count() as u32;
            let is_whole = start.byte + own_text.len() == text.len();
            if is_whole || index_at(&spans, end.saturating_sub(self.margin)) > count {
                return Ok(Encoding { spans, is_whole, _memory: memory });
            }

            // Starting where a token starts keeps the next window in step, even within a long run of one character.
            let target = end.saturating_sub(3 * self.margin);
            let character = spans[..index_at(&spans, target)].last().map_or(0, |span| span.characters.start);
            let skipped = own_text.char_indices().nth(character.saturating_sub(start.character) as usize);
            let next_start = Position { byte: start.byte + skipped.map_or(0, |(at, _)| at), character };
            let middle = target + self.margin..target + 2 * self.margin;
            let next = (character > start.character).then(|| self.encode(text, next_start, self.bytes)).transpose()?;
            let agrees = |next: &Vec<Span>| {
                let own = within(&spans, &middle);
                !own.is_empty() && own == within(next, &middle)
            };
            if let Some(next) = next.filter(agrees) {
                (start, seam, bytes, window) = (next_start, middle.start, self.bytes, next);
            } else {
                bytes *= 2;
                window = self.encode(text, start, bytes)?;
            }
        }
    }

    fn encode(&self, text: &str, start: Position, bytes: usize) -> Result<Vec<Span>> {
        let text = &text[start.byte..text.floor_char_boundary(start.byte + bytes)];
        let _memory = self.memory.scratch(text.len() * memory_per_byte(self.tokenizer))?;
        let tokenizer = self.segmenter.map_or(self.tokenizer, |segmenter| &segmenter.tokenizer);
        let encoding = tokenizer.encode_char_offsets(text, false).map_err(cannot_tokenize)?;
        let ids = self.segmenter.map(|segmenter| segmenter.ids(&encoding));
        let span = |(token, (from, to)): (&u32, &(usize, usize))| Span {
            token: *token,
            characters: start.character + *from as u32..start.character + *to as u32,
        };
        Ok(ids.as_deref().unwrap_or(encoding.get_ids()).iter().zip(encoding.get_offsets()).map(span).collect())
    }
}

pub fn memory_per_byte(tokenizer: &Tokenizer) -> usize {
    let is_plain = matches!(tokenizer.get_model(), ModelWrapper::BPE(_))
        && tokenizer.get_normalizer().and_then(charsmap).is_none();
    if is_plain { MEMORY_PER_BYTE } else { MEMORY_PER_NORMALIZED_BYTE }
}

/// The step of a normalizer that is SentencePiece's.
pub fn charsmap(step: &NormalizerWrapper) -> Option<&NormalizerWrapper> {
    match step {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().find_map(charsmap),
        step => matches!(step, NormalizerWrapper::Precompiled(_)).then_some(step),
    }
}

/// Moves a cut back to the start of a word, if one is near. A cut within a long run of digits or of one character
/// could change every token in the rest of the run.
fn word_start(text: &str, cut: usize) -> usize {
    let earliest = cut.saturating_sub(WORD_SEARCH_BYTES);
    let found =
        text.as_bytes()[earliest..cut].windows(2).rposition(|pair| pair[0] == b' ' && pair[1].is_ascii_alphabetic());
    found.map_or(if earliest == 0 { 0 } else { text.floor_char_boundary(cut) }, |at| earliest + at)
}

/// The first span that starts at `character` or later.
fn index_at(spans: &[Span], character: u32) -> usize {
    spans.partition_point(|span| span.characters.start < character)
}

fn within<'a>(spans: &'a [Span], characters: &Range<u32>) -> &'a [Span] {
    spans.get(index_at(spans, characters.start)..index_at(spans, characters.end)).unwrap_or_default()
}

fn cannot_tokenize(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("cannot tokenize the prompt: {error}")
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use shardwright_engine::allocator;
    use tokenizers::Tokenizer;

    use super::{MEMORY_PER_BYTE, Position, WINDOW_BYTES, Windows};
    use crate::fuzz::{memory, tokenizers};

    static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(tokenizers);

    fn texts() -> impl Strategy<Value = String> {
        let run = ("[ab 1\n.é語😀]|<s>", prop_oneof![9 => 1..4usize, 1 => 1..200usize]);
        prop::collection::vec(run, 0..150)
            .prop_map(|runs| runs.iter().map(|(unit, count)| unit.repeat(*count)).collect())
    }

    #[test]
    fn a_window_takes_no_more_memory_than_it_reserves() {
        let memory = memory();
        for (tokenizer, unit) in TOKENIZERS.iter().flat_map(|each| ["1.", "a ", "\n", "é", "<s>."].map(|at| (each, at)))
        {
            let (text, windows) = (
                unit.repeat(WINDOW_BYTES),
                Windows { tokenizer, segmenter: None, memory: &memory, bytes: 0, margin: 0 },
            );
            for bytes in [WINDOW_BYTES, WINDOW_BYTES / 2 + 9] {
                let peak = allocator::measure(|| windows.encode(&text, Position::default(), bytes)).1.peak;
                assert!(peak <= bytes * MEMORY_PER_BYTE, "{unit:?}: {} for each byte", peak / bytes);
            }
        }
    }

    #[test]
    fn the_end_of_a_long_run_has_the_tokens_that_it_has_in_the_whole_text() {
        let memory = memory();
        for (tokenizer, extra) in TOKENIZERS.iter().flat_map(|each| (0..4).map(move |extra| (each, extra))) {
            let (text, windows) = (
                "b b".to_owned() + &"a".repeat(3000 + extra),
                Windows { tokenizer, segmenter: None, memory: &memory, bytes: 256, margin: 16 },
            );
            let whole = windows.encode(&text, Position::default(), text.len()).unwrap();
            let last = |spans: &[super::Span]| Vec::from_iter(spans.iter().rev().take(4).map(|span| span.token));
            assert_eq!(last(&windows.last(&text, 4).unwrap().spans), last(&whole));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 60, ..shardwright_tests::fuzz::seeded() })]

        #[test]
        fn windows_give_the_tokens_and_the_offsets_of_the_whole_text(text in texts(), count in 0..300usize) {
            let memory = memory();
            for tokenizer in &*TOKENIZERS {
                let windows = Windows { tokenizer, segmenter: None, memory: &memory, bytes: 256, margin: 16 };
                let whole = windows.encode(&text, Position::default(), text.len()).unwrap();
                prop_assert_eq!(&windows.first(&text, usize::MAX).unwrap().spans, &whole);

                let count = count.min(whole.len());
                let (first, last) = (windows.first(&text, count).unwrap(), windows.last(&text, count).unwrap());
                prop_assert_eq!(&first.spans[..count], &whole[..count]);
                let ends = [&last.spans, &whole].map(|all| all.iter().rev().take(count).map(|span| span.token));
                let [own, expected] = ends.map(Vec::from_iter);
                prop_assert_eq!(own, expected);
            }
        }
    }
}
