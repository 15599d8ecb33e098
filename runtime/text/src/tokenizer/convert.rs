//! Builds the tokenizer of a model that has no tokenizer.json, from the files of its class.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Error, Result, bail, ensure};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{self, Lowercase};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{AddedToken, DecoderWrapper, SplitDelimiterBehavior, Tokenizer};

use super::files::{self, OwnFiles};
use super::sentencepiece::{SentencePiece, replace};
use super::settings::{Class, Settings};
use super::{pipeline, tiktoken, uncached};
use crate::segmenter::Segmenter;

/// Marks the last piece of a word in BlenderBot-small's merges.
const WORD_END: &str = "</w>";

pub struct Converted {
    pub tokenizer: Tokenizer,
    /// For the input and for the output. With these, `tokenizer` only looks tokens up and decodes them.
    pub segmenters: Option<[Arc<Segmenter>; 2]>,
}

pub fn convert(files: &OwnFiles, settings: &Settings) -> Result<Converted> {
    let mut tokenizer = match settings.class {
        Class::Bert | Class::MpNet => word_piece(files, settings)?,
        Class::Blenderbot | Class::Roberta => byte_level(files, settings)?,
        Class::Llama => {
            let is_legacy = settings.flag("legacy") == Some(true);
            let prepend = if is_legacy { PrependScheme::Always } else { PrependScheme::First };
            let prepend = if settings.flag("add_prefix_space") == Some(false) { PrependScheme::Never } else { prepend };
            files.sentencepiece(files::LLAMA_MODEL)?.tokenizer(prepend)?
        }
        Class::Kimi => tiktoken::kimi(files.lines(files::TIKTOKEN_MODEL)?, settings.added_tokens(&files.added_tokens))?,
        Class::Tekken => tiktoken::tekken(files.bytes(files::TEKKEN)?)?,
        Class::T5 => t5(files, settings)?,
        Class::MBart | Class::MBart50 | Class::Nllb | Class::XlmRoberta => fairseq(files, settings)?,
        Class::BlenderbotSmall => return blenderbot_small(files, settings),
        Class::M2m100 => return m2m100(files, settings),
        Class::Marian => return marian(files, settings),
        Class::Other => bail!("its class needs a {}", files::JSON),
    };
    pipeline::set_text_steps(&mut tokenizer, settings)?;
    let added = settings.added_tokens(&files.added_tokens).into_iter().map(|(_, token)| token);
    tokenizer.add_tokens(added).map_err(Error::from_boxed)?;
    pipeline::add_special(&mut tokenizer, settings.named_tokens().chain(settings.extra_tokens()))?;
    Ok(Converted { tokenizer, segmenters: None })
}

fn word_piece(files: &OwnFiles, settings: &Settings) -> Result<Tokenizer> {
    let ids = Vocab::from_iter(files.lines(files::WORD_PIECES)?.map(String::from).zip(0..));
    let unknown = settings.require_token("unk_token")?;
    ensure!(ids.contains_key(unknown), "it lacks the token {unknown}");
    let model = WordPiece::builder().vocab(ids).unk_token(unknown.into()).build().map_err(Error::from_boxed)?;
    let mut tokenizer = uncached::tokenizer(model);
    tokenizer.with_normalizer(Some(pipeline::bert_normalizer(settings))).map_err(Error::from_boxed)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
    tokenizer.with_decoder(Some(tokenizers::decoders::wordpiece::WordPiece::default()));
    Ok(tokenizer)
}

fn byte_level(files: &OwnFiles, settings: &Settings) -> Result<Tokenizer> {
    let (ids, merges) = (Vocab::from_iter(files.vocabulary(files::VOCABULARY)?), files.merges()?);
    if let Some((left, right)) = merges.iter().find(|(left, right)| !ids.contains_key(&format!("{left}{right}"))) {
        bail!("{} lacks the merge of {left:?} and {right:?}", files::VOCABULARY);
    }
    let mut tokenizer =
        uncached::tokenizer(BPE::builder().vocab_and_merges(ids, merges).build().map_err(Error::from_boxed)?);
    tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(settings.class == Class::Blenderbot)));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(tokenizer)
}

fn t5(files: &OwnFiles, settings: &Settings) -> Result<Tokenizer> {
    let (mut model, count) = (files.sentencepiece(files::T5_MODEL)?, &settings.config["extra_ids"]);
    let count = if count.is_null() { Some(100) } else { count.as_u64().filter(|count| *count <= 1 << 16) };
    let count = count.context("`extra_ids` in tokenizer_config.json must be from 0 to 65536")?;
    model.append_special((0..count).rev().map(|number| format!("<extra_id_{number}>")));
    model.tokenizer(PrependScheme::Always)
}

/// The language codes follow the pieces, and `<mask>` follows those.
fn fairseq(files: &OwnFiles, settings: &Settings) -> Result<Tokenizer> {
    let mut model = files.sentencepiece(files::FAIRSEQ_MODEL)?;
    model.shift_as_fairseq();
    let codes = pipeline::language_tokens(settings)?;
    let listed = Vec::from_iter(settings.extra_tokens().map(|token| token.content));
    // NLLB's settings may list other languages, or give their ids.
    let has_ids = settings.added_tokens(&files.added_tokens).iter().any(|(id, _)| *id as usize >= model.len());
    match settings.class {
        Class::Nllb if has_ids => {}
        Class::Nllb if !listed.is_empty() => model.append_special(unique(listed)),
        Class::Nllb => model.append_special(codes),
        _ => model.append_special(codes.into_iter().chain(settings.token("mask_token").map(String::from))),
    }
    model.tokenizer(PrependScheme::Always)
}

fn unique(tokens: Vec<String>) -> impl Iterator<Item = String> {
    let mut seen = std::collections::HashSet::new();
    tokens.into_iter().filter(move |token| seen.insert(token.clone()))
}

fn marian(files: &OwnFiles, settings: &Settings) -> Result<Converted> {
    let is_separate = settings.flag("separate_vocabs") == Some(true);
    let target_ids = files.vocabulary(if is_separate { files::TARGET_VOCABULARY } else { files::VOCABULARY })?;
    let (source, target) = (files.sentencepiece(files::SOURCE_MODEL)?, files.sentencepiece(files::TARGET_MODEL)?);
    let tokenizer = lookup(target_ids.clone(), Some(target.decoder()?), files, settings)?;
    let source = segmenter(pieces(source)?, files.vocabulary(files::VOCABULARY)?, &tokenizer, settings)?;
    let target = segmenter(pieces(target)?, target_ids, &tokenizer, settings)?;
    Ok(Converted { tokenizer, segmenters: Some([source, target]) })
}

fn m2m100(files: &OwnFiles, settings: &Settings) -> Result<Converted> {
    let (model, mut ids) = (files.sentencepiece(files::FAIRSEQ_MODEL)?, files.vocabulary(files::VOCABULARY)?);
    let (languages, first) = (pipeline::language_tokens(settings)?, ids.len() as u32);
    ids.extend(languages.iter().cloned().zip(first..));
    let mut tokenizer = lookup(ids.clone(), Some(model.decoder()?), files, settings)?;
    pipeline::add_special(&mut tokenizer, languages.into_iter().map(|token| AddedToken::from(token, true)))?;
    let segmenter = segmenter(pieces(model)?, ids, &tokenizer, settings)?;
    Ok(Converted { tokenizer, segmenters: Some([segmenter.clone(), segmenter]) })
}

/// Its merges mark the piece that ends a word, and its vocabulary marks the others, with `@@`.
fn blenderbot_small(files: &OwnFiles, settings: &Settings) -> Result<Converted> {
    let (ids, merges) = (files.vocabulary(files::VOCABULARY)?, files.merges()?);
    let as_in_merges =
        |token: &str| token.strip_suffix("@@").map_or_else(|| format!("{token}{WORD_END}"), String::from);
    let piece_ids = HashMap::from_iter(ids.iter().map(|(token, id)| (as_in_merges(token), *id)));

    let unknown = settings.require_token("unk_token")?.to_owned();
    let merged = merges.iter().flat_map(|(left, right)| [left.clone(), right.clone(), format!("{left}{right}")]);
    let all = Vec::from_iter(piece_ids.keys().cloned().chain(merged).chain([unknown.clone()]));
    let model = BPE::builder().vocab_and_merges(Vocab::from_iter(unique(all).zip(0..)), merges).unk_token(unknown);
    let mut pieces = uncached::tokenizer(model.end_of_word_suffix(WORD_END.into()).build().map_err(Error::from_boxed)?);

    let line_breaks = replace(r"(?<=[^\s'])\n", " __newln__ ")?;
    let normalizer = normalizers::Sequence::new(vec![line_breaks, Lowercase.into()]);
    pieces.with_normalizer(Some(normalizer)).map_err(Error::from_boxed)?;
    let split = |regex: &str, at| Split::new(SplitPattern::Regex(regex.into()), at, false).map_err(Error::from_boxed);
    pieces.with_pre_tokenizer(Some(Sequence::new(vec![
        WhitespaceSplit.into(),
        split("'", SplitDelimiterBehavior::Isolated)?.into(),
        split("[.,!?()]", SplitDelimiterBehavior::MergedWithNext)?.into(),
    ])));

    let tokenizer = lookup(ids, None, files, settings)?;
    let segmenter = segmenter(pieces, piece_ids, &tokenizer, settings)?;
    Ok(Converted { tokenizer, segmenters: Some([segmenter.clone(), segmenter]) })
}

fn pieces(mut model: SentencePiece) -> Result<Tokenizer> {
    model.drop_control_symbols();
    model.tokenizer(PrependScheme::Always)
}

/// A tokenizer that has the vocabulary and the added tokens, and cannot cut a text.
fn lookup(
    mut ids: HashMap<String, u32>,
    decoder: Option<DecoderWrapper>,
    files: &OwnFiles,
    settings: &Settings,
) -> Result<Tokenizer> {
    let (unknown, added) = (settings.require_token("unk_token")?, settings.added_tokens(&files.added_tokens));
    ensure!(ids.contains_key(unknown), "the vocabulary lacks the token {unknown}");
    for (id, token) in &added {
        ids.entry(token.content.clone()).or_insert(*id);
    }
    let model = WordLevel::builder().vocab(Vocab::from_iter(ids)).unk_token(unknown.into()).build();
    let mut tokenizer = uncached::tokenizer(model.map_err(Error::from_boxed)?);
    tokenizer.with_decoder(decoder).add_tokens(added.into_iter().map(|(_, token)| token)).map_err(Error::from_boxed)?;
    pipeline::add_special(&mut tokenizer, settings.named_tokens().chain(settings.extra_tokens()))?;
    Ok(tokenizer)
}

fn segmenter(
    mut tokenizer: Tokenizer,
    mut ids: HashMap<String, u32>,
    lookup: &Tokenizer,
    settings: &Settings,
) -> Result<Arc<Segmenter>> {
    let added = lookup.get_added_tokens_decoder();
    for (id, token) in &added {
        ids.entry(token.content.clone()).or_insert(*id);
    }
    // These classes find added tokens before they normalize. A token that took in spaces would not be found in `ids`.
    let added = added.into_values().map(|token| token.normalized(false).lstrip(false).rstrip(false));
    tokenizer.add_tokens(added).map_err(Error::from_boxed)?;
    let unknown = ids[settings.require_token("unk_token")?];
    Ok(Arc::new(Segmenter { tokenizer, ids, unknown }))
}
