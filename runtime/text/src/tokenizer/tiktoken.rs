//! Tokenizers of tiktoken's kind: Kimi's `tiktoken.model` and Mistral's `tekken.json`.
//!
//! Both list byte strings by rank, and no merges: any two tokens merge if together they are one, the lowest rank first.

use std::collections::HashMap;

use anyhow::{Context, Error, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use super::uncached;

/// How Kimi cuts a text into words. Its files do not say: this is in the code that comes with the model.
const KIMI_WORDS: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// So many ids follow Kimi's ranks, whether or not its settings name them.
const KIMI_RESERVED_TOKENS: u32 = 256;

/// `lines` have a token in base64 and its rank. `added` are the tokens that the settings give an id.
pub fn kimi(lines: std::str::Lines, added: Vec<(u32, AddedToken)>) -> Result<Tokenizer> {
    let token = |(rank, line): (usize, &str)| match line.split_once(' ') {
        Some((token, own)) if own.parse() == Ok(rank) => spelt(token).with_context(|| format!("rank {rank}")),
        _ => bail!("it has no line with a token and the rank {rank}"),
    };
    let ranked = lines.filter(|line| !line.is_empty()).enumerate().map(token).collect::<Result<Vec<_>>>()?;
    let (first, mut added) = (ranked.len() as u32, HashMap::<_, _>::from_iter(added));
    let reserved = (first..first + KIMI_RESERVED_TOKENS).map(|id| {
        let token = added.remove(&id).unwrap_or_else(|| AddedToken::from(format!("<|reserved_token_{id}|>"), false));
        (token.normalized(false), id)
    });
    let reserved = Vec::from_iter(reserved);
    if let Some(id) = added.keys().min() {
        bail!("tokenizer_config.json adds a token with the id {id}, which does not follow the {first} ranks");
    }
    tokenizer(&ranked, 0, reserved, KIMI_WORDS)
}

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    default_vocab_size: u32,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecialToken {
    rank: u32,
    token_str: String,
}

/// The special tokens come first. The file has more ranks than the model uses.
pub fn tekken(json: &[u8]) -> Result<Tokenizer> {
    let Tekken { config, vocab, special_tokens } = serde_json::from_slice(json)?;
    let named = special_tokens.context("it is of a version that lists no `special_tokens`; add a tokenizer.json")?;
    let mut named = HashMap::<_, _>::from_iter(named.into_iter().map(|token| (token.rank, token.token_str)));
    let first = u32::from(config.default_num_special_tokens);
    let special = (0..first)
        .map(|id| (AddedToken::from(named.remove(&id).unwrap_or_else(|| format!("<SPECIAL_{id}>")), true), id));
    let used = vocab.iter().take(config.default_vocab_size.saturating_sub(first) as usize);
    let ranked = used.map(|token| spelt(&token.token_bytes)).collect::<Result<Vec<_>>>()?;
    tokenizer(&ranked, first, special.collect(), &config.pattern)
}

/// `first` is the id of rank 0, and `words` a regular expression.
fn tokenizer(ranked: &[String], first: u32, added: Vec<(AddedToken, u32)>, words: &str) -> Result<Tokenizer> {
    let mut ids = Vocab::from_iter(ranked.iter().cloned().zip(first..));
    if let Some(byte) = (0..=u8::MAX).find(|byte| !ids.contains_key(&character(*byte).to_string())) {
        bail!("it has no token for the byte {byte}");
    }
    let halves = ranked.iter().flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
    let merges = Vec::from_iter(merges.map(|(left, right)| (left.to_owned(), right.to_owned())));
    ids.extend(added.iter().map(|(token, id)| (token.content.clone(), *id)));
    ensure!(ids.len() == ranked.len() + added.len(), "it has a token twice");

    let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(true).build().map_err(Error::from_boxed)?;
    let words = Split::new(SplitPattern::Regex(words.into()), SplitDelimiterBehavior::Isolated, false);
    let bytes = ByteLevel::new(false, false, false);
    let mut tokenizer = uncached::tokenizer(model);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.map_err(Error::from_boxed)?.into(), bytes.into()])));
    tokenizer.with_decoder(Some(bytes));
    tokenizer.add_tokens(added.into_iter().map(|(token, _)| token)).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

fn spelt(base64: &str) -> Result<String> {
    Ok(BASE64_STANDARD.decode(base64).context("a token is not in base64")?.into_iter().map(character).collect())
}

/// How byte-level BPE spells a byte: as itself if that can be seen, and else as the next character from U+0100.
fn character(byte: u8) -> char {
    let unseen = match byte {
        0..=32 => byte,
        127..=160 => byte - 127 + 33,
        173 => 67,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(unseen)).expect("it is below the surrogates")
}
