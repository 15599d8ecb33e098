//! Tokenizes the input of an encoder, embedder or reranker, and cuts it to a length as transformers does.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, ensure};
use shardwright_engine::Reservation;
use tokenizers::{Token, Tokenizer};

use crate::encoder::{Encoder, Encoding, Wanted};
use crate::languages::{Languages, TargetLanguage};
use crate::tokenizer::Settings;

/// How many tokens past the limit are counted, so that a refusal can give the input's length.
const COUNTED_EXCESS: usize = 1 << 16;
/// Stand for the two texts, when the tokenizer is asked for its template of a pair.
const PLACEHOLDERS: [u32; 2] = [u32::MAX - 1, u32::MAX];

#[derive(Clone, Copy)]
pub struct InputOptions<'a> {
    /// Unset, the tokenizer's default.
    pub src_lang: Option<&'a str>,
    /// It is checked, and changes the tokens only where the target language is [`TargetLanguage::InInput`].
    pub tgt_lang: Option<&'a str>,
    pub add_special_tokens: bool,
    pub max_tokens: usize,
    /// Whether to go on tokenizing past `max_tokens`, for the input's length.
    pub counts_excess: bool,
}

#[derive(Debug)]
pub struct EncodedInput {
    /// At most `max_tokens`. A cut takes tokens from the text, and keeps the special tokens around it.
    pub tokens: Vec<u32>,
    /// Where token type 1 starts, or the number of tokens if it does not.
    pub second_segment: usize,
    /// The number of tokens before the cut.
    pub length: usize,
    /// If not, counting stopped early, and the input has at least `length` tokens.
    pub is_counted: bool,
}

/// The special tokens that the tokenizer's template puts around one text, and around a pair.
pub struct InputTemplate {
    before: Vec<u32>,
    after: Vec<u32>,
    /// Each token with its type. `None` if the tokenizer's template of a pair is damaged.
    pair: Option<Vec<(u32, u32)>>,
    /// `truncation_side` is `left`.
    cuts_start: bool,
}

impl InputTemplate {
    pub fn new(tokenizer: &Tokenizer, encoder: &Encoder, settings: &Settings) -> Self {
        let (mut after, mut pair) = (encoder.after.clone(), pair_template(tokenizer));
        // An embedder such as e5-mistral pools this token, and its tokenizer.json may not add it.
        let end = settings.token("eos_token").and_then(|token| tokenizer.token_to_id(token));
        if let Some(end) = end.filter(|_| after.is_empty() && settings.flag("add_eos_token") == Some(true)) {
            after.push(end);
            let ended = |(token, kind)| [(token, kind)].into_iter().chain(is_text(token).then_some((end, kind)));
            pair = pair.map(|pair| pair.into_iter().flat_map(ended).collect());
        }
        if !settings.has_token_types() {
            pair.iter_mut().flatten().for_each(|(_, kind)| *kind = 0);
        }
        Self { before: encoder.before.clone(), after, pair, cuts_start: settings.config["truncation_side"] == "left" }
    }
}

fn pair_template(tokenizer: &Tokenizer) -> Option<Vec<(u32, u32)>> {
    let [first, second] = [0, 1].map(|kind| {
        tokenizers::Encoding::from_tokens(vec![Token::new(PLACEHOLDERS[kind], "a".into(), (0, 1))], kind as u32)
    });
    // The crate panics on a template that names a token that it does not define.
    let pair = catch_unwind(AssertUnwindSafe(|| tokenizer.post_process(first, Some(second), true))).ok()?.ok()?;
    let texts = pair.get_ids().iter().filter(|token| is_text(**token));
    texts.eq(&PLACEHOLDERS).then(|| pair.get_ids().iter().copied().zip(pair.get_type_ids().iter().copied()).collect())
}

fn is_text(token: u32) -> bool {
    PLACEHOLDERS.contains(&token)
}

pub struct InputEncoder<'a> {
    pub template: &'a InputTemplate,
    pub encoder: &'a Encoder,
    pub tokenizer: &'a Tokenizer,
    pub languages: Option<&'a Languages>,
    pub memory: &'a Reservation,
}

/// One text's tokens, without special tokens.
struct Counted<'a> {
    text: &'a str,
    encoding: Encoding,
    length: usize,
}

impl InputEncoder<'_> {
    pub fn single(&self, text: &str, options: InputOptions) -> Result<EncodedInput> {
        let [mut tokens, after] = self.special_tokens(text, options)?;
        let special = tokens.len() + after.len();
        let room = room(options.max_tokens, special)?;
        let text = self.count(text, room, options.counts_excess)?;
        tokens.reserve_exact(text.length.min(room) + after.len());
        self.append(&text, text.length.min(room), self.template.cuts_start, &mut tokens)?;
        tokens.extend(after);
        let (length, is_counted) = (text.length + special, text.encoding.is_whole);
        Ok(EncodedInput { second_segment: tokens.len(), tokens, length, is_counted })
    }

    /// A rendered chat keeps its end. It gets the special tokens once, whether or not its template wrote them.
    pub fn chat(&self, text: &str, options: InputOptions) -> Result<EncodedInput> {
        let [mut before, after] = self.special_tokens(text, InputOptions { add_special_tokens: true, ..options })?;
        before.extend(self.encoder.language_prefix(text).map(|(token, _)| token));
        let special = before.len() + after.len();
        let room = room(options.max_tokens, special)?;
        let (text, mut end) = (self.count(text, options.max_tokens, options.counts_excess)?, Vec::new());
        self.append(&text, options.max_tokens, true, &mut end)?;

        let opens = |token: &u32| before.contains(token) || self.template.before.contains(token);
        let closes = |token: &&u32| after.contains(token) || self.template.after.contains(token);
        let opening = text.encoding.spans.iter().map(|span| span.token).take(before.len()).take_while(opens).count();
        let closing = end.iter().rev().take(after.len()).take_while(closes).count();
        let (own, length) = (&end[..end.len() - closing], text.length.saturating_sub(opening + closing));
        let tokens = [&before, &own[own.len().saturating_sub(length.min(room))..], &after].concat();
        let is_counted = text.encoding.is_whole;
        Ok(EncodedInput { second_segment: tokens.len(), tokens, length: length + special, is_counted })
    }

    /// Those before the text, and those after it.
    fn special_tokens(&self, text: &str, options: InputOptions) -> Result<[Vec<u32>; 2]> {
        let (mut before, mut after) = (self.template.before.clone(), self.template.after.clone());
        if let Some(code) = options.src_lang {
            let default = self.languages()?.default_source.context("this model is not told the source language")?;
            let source = self.languages()?.token(code)?;
            before.iter_mut().chain(&mut after).filter(|token| **token == default).for_each(|token| *token = source);
        }
        if !options.add_special_tokens {
            (before, after) = Default::default();
        }
        if let Some(code) = options.tgt_lang
            && self.languages()?.target(code)? == TargetLanguage::InInput
        {
            let target = self.languages()?.token(code)?;
            match self.encoder.language_prefix(text) {
                Some((own, _)) => ensure!(own == target, "the text starts with a target language other than {code}"),
                None => before.push(target),
            }
        }
        Ok([before, after])
    }

    pub fn pair(&self, first: &str, second: &str, max_tokens: usize) -> Result<EncodedInput> {
        let template =
            self.template.pair.as_ref().context("the tokenizer has no valid template for a pair of texts")?;
        let special = template.len() - PLACEHOLDERS.len();
        let room = room(max_tokens, special)?;
        let mut texts = [self.count(first, room, false)?, self.count(second, room, false)?];
        // Of two long texts, the longer gets the odd token.
        if room % 2 == 1 && texts.iter().all(|text| text.length > room) {
            texts = [self.count(first, room, true)?, self.count(second, room, true)?];
        }
        let kept = longest_first([texts[0].length, texts[1].length], room);

        let (mut tokens, mut second_segment) = (Vec::with_capacity(kept[0] + kept[1] + special), None);
        for (token, kind) in template {
            second_segment = second_segment.or((*kind == 1).then_some(tokens.len()));
            match PLACEHOLDERS.iter().position(|own| own == token) {
                Some(index) => self.append(&texts[index], kept[index], self.template.cuts_start, &mut tokens)?,
                None => tokens.push(*token),
            }
        }
        Ok(EncodedInput {
            second_segment: second_segment.unwrap_or(tokens.len()),
            tokens,
            length: texts[0].length + texts[1].length + special,
            is_counted: texts.iter().all(|text| text.encoding.is_whole),
        })
    }

    fn languages(&self) -> Result<&Languages> {
        self.languages.context("this model is not multilingual, so it takes no language")
    }

    fn count<'a>(&self, text: &'a str, room: usize, counts_excess: bool) -> Result<Counted<'a>> {
        let most = room.saturating_add(if counts_excess { COUNTED_EXCESS } else { 1 });
        let encoding = self.encoder.encode(self.tokenizer, text, false, Wanted::First(most), self.memory)?;
        Ok(Counted { text, length: if encoding.is_whole { encoding.spans.len() } else { most }, encoding })
    }

    fn append(&self, counted: &Counted, count: usize, cuts_start: bool, tokens: &mut Vec<u32>) -> Result<()> {
        let Counted { text, encoding, .. } = counted;
        let needs_end = cuts_start && !encoding.is_whole;
        let end = needs_end.then(|| self.encoder.encode(self.tokenizer, text, false, Wanted::Last(count), self.memory));
        let end = end.transpose()?;
        let spans = &end.as_ref().unwrap_or(encoding).spans;
        let skipped = if cuts_start { spans.len().saturating_sub(count) } else { 0 };
        tokens.extend(spans.iter().skip(skipped).take(count).map(|span| span.token));
        Ok(())
    }
}

fn room(max_tokens: usize, special: usize) -> Result<usize> {
    max_tokens.checked_sub(special).with_context(|| {
        format!("a limit of {max_tokens} tokens has no room for the {special} special tokens that the tokenizer adds")
    })
}

/// How many tokens each text keeps. The shorter may keep up to half of the room, and the other has the rest.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    if first + second <= room {
        return [first, second];
    }
    let shorter = first.min(second).min(room / 2);
    if first <= second { [shorter, room - shorter] } else { [room - shorter, shorter] }
}
