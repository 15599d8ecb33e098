//! Follows the sequences of one request through a compiled grammar, and gives each its bitmask of allowed tokens.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, INVALID_TOKEN, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use shardwright_engine::{GrammarOutcome, TokenBitmask, allocator};

use super::framing::{relax_arguments, replace_special_tokens};
use super::source::GrammarSource;
use crate::vocabulary::Vocabulary;

const UNSATISFIABLE: &str = "no output can satisfy it";

/// Holds an index of the vocabulary. If that cannot be made, only requests with a grammar fail.
pub struct GrammarCompiler(Result<ParserFactory>);

impl GrammarCompiler {
    pub fn new(vocabulary: &Vocabulary, end_tokens: &BTreeSet<u32>) -> Self {
        Self(factory(&index(vocabulary, end_tokens)))
    }

    /// Holds no index, and refuses every grammar with `cause`.
    pub fn refusing(cause: &'static str) -> Self {
        Self(Err(anyhow!(cause)))
    }

    pub fn compile(&self, source: &GrammarSource) -> Result<Matcher> {
        Matcher::new(self.0.as_ref().map_err(|error| anyhow!("{error}"))?, source, |_| ())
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
    /// `factory` has the single-byte vocabulary.
    pub(super) fn for_trial(factory: &ParserFactory, source: &GrammarSource) -> Result<Self> {
        Self::new(factory, source, replace_special_tokens)
    }

    fn new(factory: &ParserFactory, source: &GrammarSource, edit: fn(&mut TopLevelGrammar)) -> Result<Self> {
        let (compiled, usage) = allocator::measure(|| {
            let read = || {
                let mut grammar = serde_json::from_str(source.as_str())?;
                edit(&mut grammar);
                anyhow::Ok(grammar)
            };
            let parser = factory.create_parser(read()?).or_else(|error| {
                let mut grammar = read()?;
                let is_relaxed = relax_arguments(&mut grammar, |own| factory.create_parser(own).is_ok());
                if is_relaxed { factory.create_parser(grammar) } else { Err(error) }
            });
            let mut start = llguidance::Matcher::new(parser);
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

    pub fn accept_tokens(&mut self, sequence: usize, tokens: &[u32], needs_bitmask: bool) -> Result<GrammarOutcome> {
        let (outcome, usage) = allocator::measure(|| {
            let mut own = self.sequences.remove(&sequence).unwrap_or_else(|| self.start.clone());
            own.consume_tokens(tokens).map_err(shorten_error)?;
            if own.is_stopped() {
                return Ok(GrammarOutcome::Complete);
            }
            let next = needs_bitmask.then(|| bitmask(&mut own)).transpose()?;
            self.sequences.extend(needs_bitmask.then_some((sequence, own)));
            Ok(GrammarOutcome::Incomplete(next.iter().map(|next| next.as_slice().into()).collect()))
        });
        self.keep(usage.kept, if let Ok(GrammarOutcome::Incomplete(next)) = &outcome { next } else { &[] });
        outcome
    }

    /// The bitmask after each of `drafts`, up to the first that is refused or that completes the output. The sequence
    /// stays where it is.
    pub fn look_ahead(&mut self, sequence: usize, drafts: &[u32]) -> Vec<TokenBitmask> {
        let (bitmasks, usage) = allocator::measure(|| {
            let mut ahead = self.sequences.get(&sequence).unwrap_or(&self.start).clone();
            let after = |token: &u32| {
                (ahead.try_consume_tokens(&[*token]).ok()? == 1 && !ahead.is_stopped()).then_some(())?;
                Some(bitmask(&mut ahead).ok()?.as_slice().into())
            };
            Box::<[_]>::from_iter(drafts.iter().map_while(after)).into_vec()
        });
        self.keep(usage.kept, &bitmasks);
        bitmasks
    }

    /// Counts what some work has left allocated, but for the bitmasks, which are the caller's.
    fn keep(&mut self, bytes: isize, bitmasks: &[TokenBitmask]) {
        // Each has two reference counts, and a place in a vector.
        let of_one = |bitmask: &TokenBitmask| size_of_val(&**bitmask) + 2 * size_of::<usize>() + size_of_val(bitmask);
        self.memory += bytes - bitmasks.iter().map(of_one).sum::<usize>() as isize;
    }
}

fn bitmask(matcher: &mut llguidance::Matcher) -> Result<SimpleVob> {
    let bitmask = matcher.compute_mask_or_eos().map_err(shorten_error)?;
    ensure!(!bitmask.is_zero(), UNSATISFIABLE);
    Ok(bitmask)
}

/// Keeps the start of llguidance's error. The rest lists the whole grammar, or a backtrace.
fn shorten_error(error: anyhow::Error) -> anyhow::Error {
    let text: String = error.to_string().chars().take(400).collect();
    if text.starts_with("NoExtensionBias") {
        return anyhow!(UNSATISFIABLE);
    }
    let cause = without_lark(text.split("<backtrace>").next().unwrap_or_default());
    anyhow!("the grammar cannot be followed: {}", cause.trim())
}

/// llguidance writes `at 3(7): cause`, and then numbered lines of Lark, which is mostly ours and not the client's.
fn without_lark(error: &str) -> String {
    let Some((_, cause)) = error.strip_prefix("at ").and_then(|rest| rest.split_once("): ")) else {
        return error.into();
    };
    let is_listing = |line: &str| line.split(" |").next().is_some_and(|number| number.trim().parse::<u32>().is_ok());
    // A position helps only in Lark that the client wrote, and we write ours around schemas and regexes.
    let is_ours = ["failed to compile JSON schema", "invalid regex"].iter().any(|start| cause.starts_with(start));
    let lines = if is_ours { cause } else { error }.lines().take_while(|line| !is_listing(line));
    Vec::from_iter(lines).join("\n")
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
