//! Follows the sequences of one request through a compiled grammar, and gives each its bitmask of allowed tokens.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use shardwright_engine::{GrammarOutcome, TokenBitmask, allocator};

use super::source::GrammarSource;
use crate::vocabulary::Vocabulary;

/// Holds an index of the vocabulary. If that cannot be made, only requests with a grammar fail.
pub struct GrammarCompiler(Result<ParserFactory>);

impl GrammarCompiler {
    pub fn new(vocabulary: &Vocabulary, end_tokens: &BTreeSet<u32>) -> Self {
        Self(factory(&index(vocabulary, end_tokens)))
    }

    pub fn compile(&self, source: &GrammarSource) -> Result<Matcher> {
        Matcher::new(self.0.as_ref().map_err(|error| anyhow!("{error}"))?, source)
    }
}

pub struct Matcher {
    start: llguidance::Matcher,
    pub first_bitmask: TokenBitmask,
    /// Each is cloned from `start` at its first token. The clones share the lexer, which is most of the memory.
    sequences: HashMap<usize, llguidance::Matcher>,
    /// The bytes that all this holds.
    memory: isize,
}

impl Matcher {
    pub(super) fn new(factory: &ParserFactory, source: &GrammarSource) -> Result<Self> {
        let (compiled, usage) = allocator::measure(|| {
            let mut start = llguidance::Matcher::new(factory.create_parser(serde_json::from_str(source.as_str())?));
            // Some errors in a grammar only show in its first bitmask.
            anyhow::Ok((bitmask(&mut start)?.as_slice().into(), start))
        });
        let (first_bitmask, start) = compiled?;
        Ok(Self { start, first_bitmask, sequences: HashMap::new(), memory: usage.kept })
    }

    /// It grows with the output, as the lexer builds its states when it first needs them.
    pub fn memory(&self) -> usize {
        self.memory.max(0) as usize
    }

    pub fn accept_token(&mut self, sequence: usize, token: u32, needs_bitmask: bool) -> Result<GrammarOutcome> {
        let (outcome, usage) = allocator::measure(|| {
            let mut own = self.sequences.remove(&sequence).unwrap_or_else(|| self.start.clone());
            own.consume_token(token).map_err(shorten_error)?;
            if own.is_stopped() {
                return Ok(GrammarOutcome::Complete);
            }
            let next = needs_bitmask.then(|| bitmask(&mut own)).transpose()?;
            self.sequences.extend(needs_bitmask.then_some((sequence, own)));
            Ok(GrammarOutcome::Incomplete(next.map(|next| next.as_slice().into())))
        });
        // The bitmask is the caller's.
        let handed_over =
            if let Ok(GrammarOutcome::Incomplete(Some(next))) = &outcome { size_of_val(&**next) } else { 0 };
        self.memory += usage.kept - handed_over as isize;
        outcome
    }
}

fn bitmask(matcher: &mut llguidance::Matcher) -> Result<SimpleVob> {
    let bitmask = matcher.compute_mask_or_eos().map_err(shorten_error)?;
    ensure!(!bitmask.is_zero(), "no output can satisfy it");
    Ok(bitmask)
}

/// Keeps the start of llguidance's error. The rest lists the whole grammar, or a backtrace.
fn shorten_error(error: anyhow::Error) -> anyhow::Error {
    let text: String = error.to_string().chars().take(400).collect();
    anyhow!("the grammar cannot be followed: {}", text.split("<backtrace>").next().unwrap_or_default().trim())
}

fn index(vocabulary: &Vocabulary, end_tokens: &BTreeSet<u32>) -> TokEnv {
    let bytes = |token: u32| {
        let is_markup = vocabulary.special(token).is_some() || end_tokens.contains(&token);
        is_markup.then_some(TokTrie::SPECIAL_TOKEN_MARKER).into_iter().chain(vocabulary.bytes(token)).collect()
    };
    let tokens: Vec<Vec<u8>> = (0..vocabulary.size as u32).map(bytes).collect();
    let mut trie = TokTrie::from(&TokRxInfo::new(vocabulary.size as u32, INVALID_TOKEN), &tokens);
    if !end_tokens.is_empty() {
        trie = trie.with_eos_tokens(&Vec::from_iter(end_tokens.iter().copied()));
    }
    Arc::new(ApproximateTokEnv::new(trie))
}

pub(super) fn factory(tokens: &TokEnv) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(tokens)?;
    // Verbose errors would quote the generated text.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}
