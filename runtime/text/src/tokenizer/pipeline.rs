//! The steps around a tokenizer's model that transformers takes from the tokenizer's class, and not from its files.

use anyhow::{Context, Error, Result, bail};
use tokenizers::normalizers::{BertNormalizer, Strip};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer, normalizers, pre_tokenizers};

use super::language_codes;
use super::sentencepiece::replace;
use super::settings::{Class, Settings};
use crate::encoder::charsmap;

/// Sets the normalizer, pre-tokenizer and decoder. A tokenizer of another kind than its class's is left as it is.
pub fn set_text_steps(tokenizer: &mut Tokenizer, settings: &Settings) -> Result<()> {
    match (settings.class, tokenizer.get_pre_tokenizer()) {
        (Class::Bert | Class::MpNet, Some(PreTokenizerWrapper::BertPreTokenizer(_)))
            if settings.flag("do_lower_case").is_some() =>
        {
            tokenizer.with_normalizer(Some(bert_normalizer(settings))).map_err(Error::from_boxed)?;
        }
        (Class::Blenderbot | Class::Roberta, Some(PreTokenizerWrapper::ByteLevel(own))) => {
            let step = own.add_prefix_space(settings.flag("add_prefix_space").unwrap_or(own.add_prefix_space));
            tokenizer.with_pre_tokenizer(Some(step));
        }
        (Class::MBart | Class::MBart50 | Class::Nllb | Class::T5 | Class::XlmRoberta, Some(own))
            if has_metaspace(own) =>
        {
            set_sentencepiece_steps(tokenizer, settings)?;
        }
        _ => {}
    }
    Ok(())
}

pub fn bert_normalizer(settings: &Settings) -> BertNormalizer {
    let is_on = |name| settings.flag(name).unwrap_or(true);
    BertNormalizer::new(true, is_on("tokenize_chinese_chars"), settings.flag("strip_accents"), is_on("do_lower_case"))
}

fn has_metaspace(step: &PreTokenizerWrapper) -> bool {
    match step {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(has_metaspace),
        step => matches!(step, PreTokenizerWrapper::Metaspace(_)),
    }
}

/// The classes differ only in what they make of runs of spaces, and of spaces at the end.
fn set_sentencepiece_steps(tokenizer: &mut Tokenizer, settings: &Settings) -> Result<()> {
    let mut steps = Vec::from_iter(tokenizer.get_normalizer().and_then(charsmap).cloned());
    match settings.class {
        Class::MBart => steps.extend([Strip::new(false, true).into(), replace(" {2,}", "▁")?]),
        Class::MBart50 => steps.extend([Strip::new(false, true).into(), replace(" {2,}", " ")?]),
        Class::Nllb if !steps.is_empty() => steps.push(replace(" {2,}", " ")?),
        _ => {}
    }
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps))).map_err(Error::from_boxed)?;

    let adds_space = settings.class != Class::XlmRoberta || settings.flag("add_prefix_space") != Some(false);
    let spaces = Metaspace::new('▁', if adds_space { PrependScheme::Always } else { PrependScheme::Never }, true);
    let words = (!matches!(settings.class, Class::MBart50 | Class::Nllb)).then(|| WhitespaceSplit.into());
    let steps = words.into_iter().chain([spaces.clone().into()]).collect();
    tokenizer.with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps))).with_decoder(Some(spaces));
    Ok(())
}

/// Makes each a special token. One that is already added keeps how it is found in a text.
pub fn add_special(tokenizer: &mut Tokenizer, tokens: impl Iterator<Item = AddedToken>) -> Result<()> {
    let added = tokenizer.get_added_tokens_decoder();
    let as_added = |token: AddedToken| match tokenizer.token_to_id(&token.content).and_then(|id| added.get(&id)) {
        Some(own) => own.clone().special(true),
        None => token,
    };
    let tokens = Vec::from_iter(tokens.map(as_added));
    tokenizer.add_tokens(tokens).map(drop).map_err(Error::from_boxed)
}

/// The tokens of the class's own languages, in the order of their ids.
pub fn language_tokens(settings: &Settings) -> Result<Vec<String>> {
    let codes = |all: &'static str| all.split(' ');
    Ok(match settings.class {
        Class::MBart => codes(language_codes::MBART).take(25).map(String::from).collect(),
        Class::MBart50 => codes(language_codes::MBART).map(String::from).collect(),
        Class::Nllb => codes(language_codes::NLLB).map(String::from).collect(),
        Class::M2m100 => {
            let all = match settings.config["language_codes"].as_str() {
                None | Some("m2m100") => language_codes::M2M100,
                Some("wmt21") => language_codes::WMT21,
                Some(other) => bail!("`language_codes` in tokenizer_config.json is {other:?}, not m2m100 or wmt21"),
            };
            codes(all).map(|code| format!("__{code}__")).collect()
        }
        _ => Vec::new(),
    })
}

/// Sets the special tokens around one text and around a pair. `language` is the source language's token.
///
/// `id` gives the id that a token has in the input.
pub fn set_template(
    tokenizer: &mut Tokenizer,
    settings: &Settings,
    language: Option<u32>,
    id: impl Fn(&Tokenizer, &str) -> Option<u32>,
) -> Result<()> {
    let is_on = |name, default| settings.flag(name).unwrap_or(default);
    let (single, pair) = match settings.class {
        Class::Bert => ("cls $A sep", "cls $A sep $B:1 sep:1"),
        Class::MpNet | Class::Roberta => ("cls $A sep", "cls $A sep sep $B sep"),
        Class::XlmRoberta => ("bos $A eos", "bos $A eos eos $B eos"),
        Class::T5 => ("$A eos", "$A eos $B eos"),
        Class::Blenderbot | Class::Marian => ("$A eos", "$A $B eos"),
        Class::MBart => ("$A eos language", "$A $B eos language"),
        Class::Nllb if is_on("legacy_behaviour", false) => ("$A eos language", "$A $B eos language"),
        Class::M2m100 | Class::MBart50 | Class::Nllb => ("language $A eos", "language $A $B eos"),
        Class::Llama | Class::Tekken => match (is_on("add_bos_token", true), is_on("add_eos_token", false)) {
            (true, true) => ("bos $A eos", "bos $A eos bos $B eos"),
            (true, false) => ("bos $A", "bos $A bos $B"),
            (false, true) => ("$A eos", "$A eos $B eos"),
            (false, false) => ("$A", "$A $B"),
        },
        Class::BlenderbotSmall | Class::Kimi | Class::Other => ("$A", "$A $B"),
    };
    let mut tokens = Vec::new();
    for name in single.split(' ').filter(|name| *name != "$A") {
        let token = if name == "language" {
            language.context("the vocabulary has no language codes")?
        } else {
            let text = settings.require_token(&format!("{name}_token"))?;
            id(tokenizer, text).with_context(|| format!("the vocabulary lacks the token {text}"))?
        };
        tokens.push(SpecialToken::from((name, token)));
    }
    let mut template = TemplateProcessing::builder();
    template.try_single(single).map_err(Error::msg)?.try_pair(pair).map_err(Error::msg)?.special_tokens(tokens);
    tokenizer.with_post_processor(Some(template.build()?));
    Ok(())
}
