//! Loads a model's tokenizer as transformers does: from tokenizer.json, or from the files of the tokenizer's class.

mod charsmap;
mod convert;
mod files;
mod language_codes;
mod pipeline;
mod sentencepiece;
mod settings;
#[cfg(test)]
mod tests;
mod tiktoken;
mod uncached;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Error, Result, anyhow};
use tokenizers::{AddedToken, ModelWrapper, Tokenizer};

use self::convert::Converted;
pub use self::files::TokenizerFiles;
use self::settings::Class;
pub use self::settings::Settings;
use crate::cleanup::Cleanup;
use crate::encoder::Encoder;
use crate::languages::{Languages, TargetLanguage};
use crate::segmenter::Segmenter;
use crate::vocabulary::Vocabulary;

pub struct LoadedTokenizer {
    pub vocabulary: Vocabulary,
    pub encoder: Encoder,
    pub languages: Option<Languages>,
}

/// `size` is the model's vocabulary size.
pub fn load(files: &TokenizerFiles, settings: &Settings, size: usize) -> Result<LoadedTokenizer> {
    // The crate panics on some damage, such as a bad `precompiled_charsmap`.
    let loaded = catch_unwind(AssertUnwindSafe(|| build(files, settings, size)));
    loaded.unwrap_or_else(|_| Err(anyhow!("it is damaged"))).with_context(|| format!("cannot use {}", files.names()))
}

fn build(files: &TokenizerFiles, settings: &Settings, size: usize) -> Result<LoadedTokenizer> {
    let Converted { mut tokenizer, segmenters } = match files {
        TokenizerFiles::Json(json) => Converted { tokenizer: from_json(json, settings)?, segmenters: None },
        TokenizerFiles::Own(own) => convert::convert(own, settings)?,
    };
    let [source, target] = segmenters.map_or([None, None], |both| both.map(Some));

    let languages = languages(&tokenizer, source.as_deref(), settings, size)?;
    let language = languages.as_ref().and_then(|languages| languages.default_source);
    if language.is_some() || matches!(files, TokenizerFiles::Own(_)) {
        let id = |tokenizer: &Tokenizer, token: &str| match &source {
            Some(source) => source.ids.get(token).copied(),
            None => tokenizer.token_to_id(token),
        };
        pipeline::set_template(&mut tokenizer, settings, language, id)?;
    }

    let cleanup = cleanup(&tokenizer, source.is_some(), settings);
    let encoder = Encoder::new(&tokenizer, source, settings.class == Class::Marian)?;
    let mut vocabulary = Vocabulary::new(tokenizer, size);
    (vocabulary.cleanup, vocabulary.segmenter) = (cleanup, target);
    Ok(LoadedTokenizer { vocabulary, encoder, languages })
}

fn from_json(json: &str, settings: &Settings) -> Result<Tokenizer> {
    let mut tokenizer = uncached::parse(json)?;
    // tokenizer.json may keep settings from training that would silently truncate or pad prompts.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    tokenizer.get_normalizer().map_or(Ok(()), charsmap::check)?;
    if !matches!(settings.class, Class::Kimi | Class::Llama | Class::Other) {
        pipeline::set_text_steps(&mut tokenizer, settings)?;
        let languages = pipeline::language_tokens(settings)?.into_iter().map(|token| AddedToken::from(token, true));
        let special = settings.named_tokens().chain(settings.extra_tokens()).chain(languages);
        let known = Vec::from_iter(special.filter(|token| tokenizer.token_to_id(&token.content).is_some()));
        pipeline::add_special(&mut tokenizer, known.into_iter())?;
    }
    Ok(tokenizer)
}

/// The codes are told by their form, so that a language that was added in fine-tuning is found too.
fn languages(
    tokenizer: &Tokenizer,
    source: Option<&Segmenter>,
    settings: &Settings,
    size: usize,
) -> Result<Option<Languages>> {
    let (marks, default_source, target): (_, _, fn(u32) -> TargetLanguage) = match settings.class {
        Class::Marian => ([">>", "<<"], None, |_| TargetLanguage::InInput),
        Class::M2m100 => (["__", "__"], Some("en"), TargetLanguage::FirstToken),
        Class::MBart => (["", ""], Some("en_XX"), TargetLanguage::DecoderStart),
        Class::MBart50 => (["", ""], Some("en_XX"), TargetLanguage::FirstToken),
        Class::Nllb => (["", ""], Some("eng_Latn"), TargetLanguage::FirstToken),
        _ => return Ok(None),
    };
    let code = |(token, id): (&String, &u32)| {
        let code = token.strip_prefix(marks[0])?.strip_suffix(marks[1])?;
        let is_code = code.starts_with(char::is_alphabetic) && code.chars().all(|at| at.is_alphanumeric() || at == '_');
        is_code.then(|| (code.to_owned(), *id))
    };
    let tokens: BTreeMap<String, u32> = match source {
        Some(source) if settings.class == Class::Marian => source.ids.iter().filter_map(code).collect(),
        _ => {
            let added = tokenizer.get_added_tokens_decoder();
            let special = added.iter().filter(|(id, token)| token.special && (**id as usize) < size);
            special.filter_map(|(id, token)| code((&token.content, id))).collect()
        }
    };
    if tokens.is_empty() {
        return Ok(None);
    }

    let mut languages = Languages { tokens, target, default_source: None, default_target: None };
    if let Some(usual) = default_source {
        let setting = |name: &str| settings.config[name].as_str();
        let source = languages.token(setting("src_lang").unwrap_or(usual));
        languages.default_source = Some(source.context("`src_lang` in tokenizer_config.json")?);
        if let Some(code) = setting("tgt_lang") {
            languages.check(code).context("`tgt_lang` in tokenizer_config.json")?;
            languages.default_target = Some(code.into());
        }
    }
    Ok(Some(languages))
}

fn cleanup(tokenizer: &Tokenizer, has_segmenter: bool, settings: &Settings) -> Cleanup {
    if matches!(settings.class, Class::Llama | Class::Other) && settings.model["is_encoder_decoder"] != true {
        return Cleanup::default();
    }
    // transformers ignores this setting for BPE, whose tokens spell their own spaces.
    let cleans_up_spaces = settings.flag("clean_up_tokenization_spaces") == Some(true)
        && !matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
    Cleanup::new(has_segmenter && settings.class == Class::BlenderbotSmall, has_segmenter, cleans_up_spaces)
}
