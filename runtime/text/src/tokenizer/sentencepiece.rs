//! Reads a SentencePiece model file, and builds the same model and normalizer from the tokenizers crate's parts.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use tokenizers::decoders::{byte_fallback::ByteFallback, fuse::Fuse};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::Sequence;
use tokenizers::normalizers::replace::{Replace, ReplacePattern};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, Tokenizer};

use super::{charsmap, uncached};

/// SentencePiece's trainer allows 512 characters. Finding a piece's merges takes the square of its length.
const MAX_PIECE_BYTES: usize = 2048;
/// Several times what a vocabulary of 256,000 pieces takes.
const MAX_MERGES_BYTES: usize = 128 << 20;

const UNIGRAM: i32 = 1;
const PAIR_ENCODING: i32 = 2;

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The fields that we need of `ModelProto`, in sentencepiece_model.proto.
#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<NormalizerSpec>,
}

#[derive(Clone, Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
    #[prost(bool, optional, tag = "22", default = "true")]
    split_by_whitespace: Option<bool>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

pub struct SentencePiece {
    pieces: Vec<Piece>,
    trainer: TrainerSpec,
    normalizer: NormalizerSpec,
}

impl SentencePiece {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "it is not a SentencePiece model, or it is truncated or damaged";
        let ModelProto { pieces, trainer, normalizer } = ModelProto::decode(bytes).context(DAMAGED)?;
        // These follow the pieces, so a file that ends between two pieces lacks them.
        let (trainer, normalizer) = trainer.zip(normalizer).context(DAMAGED)?;
        let is_sound = |piece: &Piece| (1..=MAX_PIECE_BYTES).contains(&piece.text.len()) && piece.score.is_finite();
        ensure!(pieces.iter().all(is_sound) && pieces.iter().any(|piece| piece.kind() == UNKNOWN), DAMAGED);
        let texts = HashSet::<&str>::from_iter(pieces.iter().map(|piece| piece.text.as_str()));
        ensure!(texts.len() == pieces.len(), "it lists a piece twice");
        ensure!(!trainer.treat_whitespace_as_suffix, "`treat_whitespace_as_suffix` is not supported");
        Ok(Self { pieces, trainer, normalizer })
    }

    /// fairseq's dictionary starts with four special tokens in place of SentencePiece's three, so ids are one higher.
    pub fn shift_as_fairseq(&mut self) {
        let start = [("<s>", CONTROL), ("<pad>", CONTROL), ("</s>", CONTROL), ("<unk>", UNKNOWN)];
        self.pieces.splice(..self.pieces.len().min(3), start.map(|(text, kind)| Piece::new(text.into(), kind)));
    }

    pub fn append_special(&mut self, tokens: impl IntoIterator<Item = String>) {
        self.pieces.extend(tokens.into_iter().map(|text| Piece::new(text, CONTROL)));
    }

    /// SentencePiece itself never finds a control symbol such as `<s>` in a text. This changes the ids.
    pub fn drop_control_symbols(&mut self) {
        self.pieces.retain(|piece| piece.kind() != CONTROL);
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// `prepend` says which parts of a text get SentencePiece's leading space, when special tokens divide it.
    pub fn tokenizer(&self, prepend: PrependScheme) -> Result<Tokenizer> {
        let mut normalizers = Vec::new();
        if !self.normalizer.precompiled_charsmap.is_empty() {
            normalizers.push(charsmap::parse(&self.normalizer.precompiled_charsmap)?.into());
        }
        if self.normalizer.remove_extra_whitespaces() {
            normalizers.extend([replace(" {2,}", " ")?, replace(r"\A | \z", "")?]);
        }
        let prepend = if self.normalizer.add_dummy_prefix() { prepend } else { PrependScheme::Never };
        // Without runs of spaces no piece spans two words, and short words are faster than a whole text.
        let splits = self.normalizer.remove_extra_whitespaces() && self.trainer.split_by_whitespace();

        let mut tokenizer = uncached::tokenizer(self.model()?);
        tokenizer.with_normalizer(Some(Sequence::new(normalizers))).map_err(anyhow::Error::from_boxed)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', prepend, splits))).with_decoder(Some(self.decoder()?));
        // A unigram model finds user-defined symbols by their scores.
        let is_added = |kind| kind == CONTROL || (kind == USER_DEFINED && self.trainer.model_type() == PAIR_ENCODING);
        let added = self.pieces.iter().filter(|piece| is_added(piece.kind()));
        let added = added.map(|piece| AddedToken::from(&piece.text, piece.kind() == CONTROL).normalized(false));
        tokenizer.add_tokens(added).map_err(anyhow::Error::from_boxed)?;
        Ok(tokenizer)
    }

    pub fn decoder(&self) -> Result<DecoderWrapper> {
        let spaces = Replace::new("▁", " ").map_err(anyhow::Error::from_boxed)?;
        let mut decoders = vec![DecoderWrapper::Replace(spaces)];
        decoders.extend(self.trainer.byte_fallback.then(|| ByteFallback::new().into()));
        decoders.push(Fuse::new().into());
        if self.normalizer.add_dummy_prefix() {
            decoders.push(tokenizers::decoders::strip::Strip::new(' ', 1, 0).into());
        }
        Ok(tokenizers::decoders::sequence::Sequence::new(decoders).into())
    }

    fn model(&self) -> Result<ModelWrapper> {
        let unknown =
            self.pieces.iter().position(|piece| piece.kind() == UNKNOWN).context("it has no unknown piece")?;
        let model = match self.trainer.model_type() {
            UNIGRAM => {
                let scores = self.pieces.iter().map(|piece| (piece.text.clone(), piece.score.into())).collect();
                Unigram::from(scores, Some(unknown), self.trainer.byte_fallback).map(ModelWrapper::from)
            }
            PAIR_ENCODING => {
                let ids = Vocab::from_iter(self.pieces.iter().zip(0..).map(|(piece, id)| (piece.text.clone(), id)));
                let model = BPE::builder().vocab_and_merges(ids, self.merges()?).fuse_unk(true);
                let model = model.unk_token(self.pieces[unknown].text.clone());
                model.byte_fallback(self.trainer.byte_fallback).build().map(ModelWrapper::from)
            }
            _ => bail!("only unigram and BPE models are supported"),
        };
        model.map_err(anyhow::Error::from_boxed)
    }

    /// The file lists no merges: any two pieces that spell a third may merge, the best score first.
    fn merges(&self) -> Result<Vec<(String, String)>> {
        let mut normal = Vec::from_iter(self.pieces.iter().filter(|piece| piece.kind() == NORMAL));
        normal.sort_by(|first, second| second.score.total_cmp(&first.score));
        let known: HashSet<&str> = normal.iter().map(|piece| piece.text.as_str()).collect();
        let halves = normal.iter().flat_map(|piece| piece.text.char_indices().map(|(at, _)| piece.text.split_at(at)));
        let merges = halves.filter(|(left, right)| known.contains(left) && known.contains(right));
        let mut bytes = 0;
        let owned = |(left, right): (&str, &str)| {
            bytes += size_of::<(String, String)>() + left.len() + right.len();
            ensure!(bytes <= MAX_MERGES_BYTES, "its pieces merge in more ways than fit {} MiB", MAX_MERGES_BYTES >> 20);
            Ok((left.into(), right.into()))
        };
        merges.map(owned).collect()
    }
}

impl Piece {
    fn new(text: String, kind: i32) -> Self {
        Self { text, score: 0.0, kind: Some(kind) }
    }
}

pub fn replace(regex: &str, content: &str) -> Result<NormalizerWrapper> {
    Ok(Replace::new(ReplacePattern::Regex(regex.into()), content).map_err(anyhow::Error::from_boxed)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_pieces(texts: impl Iterator<Item = String>) -> Result<Tokenizer> {
        let pieces = texts.map(|text| Piece::new(text, NORMAL)).chain([Piece::new("<unk>".into(), UNKNOWN)]).collect();
        let trainer = Some(TrainerSpec { model_type: Some(PAIR_ENCODING), ..TrainerSpec::default() });
        let file = ModelProto { pieces, trainer, normalizer: Some(NormalizerSpec::default()) }.encode_to_vec();
        SentencePiece::parse(&file)?.tokenizer(PrependScheme::Always)
    }

    #[test]
    fn pieces_that_would_make_too_many_merges_are_refused() {
        let runs = |longest| (1..=longest).rev().map(|length| "a".repeat(length));
        with_pieces(runs(9)).unwrap();
        assert!(with_pieces(runs(9).chain(runs(1))).unwrap_err().to_string().contains("twice"));
        assert!(with_pieces(runs(800)).unwrap_err().to_string().contains("128 MiB"));
    }
}
