//! Small tokenizers for ASCII, with the special tokens of T5, of fairseq's models or of BERT.

use serde_json::{Map, Value, json};

use crate::tokenizer::added;

/// The size of every embedding. As in T5, it may have rows that no token uses.
pub const VOCAB: usize = 157;
const PAIRS: &str = "he in er an re on at en nd ti es or te ed is it al ar st to nt ng se ha as ou io le ve";

pub struct Vocabulary {
    /// The first ids.
    pub special: &'static [&'static str],
    pub unknown: &'static str,
    pub pad: &'static str,
    /// The last ids.
    pub languages: &'static [&'static str],
    /// Templates, in the notation of the tokenizers library.
    pub single: &'static str,
    pub pair: &'static str,
}

pub const T5: Vocabulary =
    Vocabulary { special: &["<pad>", "</s>", "<unk>"], single: "$A </s>", pair: "$A </s> $B </s>", ..FAIRSEQ };

pub const FAIRSEQ: Vocabulary = Vocabulary {
    special: &["<s>", "<pad>", "</s>", "<unk>"],
    unknown: "<unk>",
    pad: "<pad>",
    languages: &[],
    single: "<s> $A </s>",
    pair: "<s> $A </s> </s> $B </s>",
};

pub const BERT: Vocabulary = Vocabulary {
    special: &["[PAD]", "[UNK]", "[CLS]", "[SEP]"],
    unknown: "[UNK]",
    pad: "[PAD]",
    languages: &[],
    single: "[CLS] $A [SEP]",
    pair: "[CLS] $A [SEP] $B:1 [SEP]:1",
};

impl Vocabulary {
    /// What `tokenizer.json` holds.
    pub fn tokenizer(&self) -> Value {
        let words = ('a'..='z').map(|letter| ["▁".to_owned(), letter.to_string()]);
        let merges = Vec::from_iter(words.chain(PAIRS.split(' ').map(|pair| [pair[..1].into(), pair[1..].into()])));
        let characters = ('!'..='~').chain(['▁']).map(String::from);
        let mut tokens = Vec::from_iter(self.special.iter().map(|token| token.to_string()));
        tokens.extend(characters.chain(merges.iter().map(|merge| merge.concat())));
        tokens.extend(self.languages.iter().map(|token| token.to_string()));
        assert!(tokens.len() <= VOCAB);
        let vocab: Map<String, Value> = tokens.into_iter().zip(0..).map(|(token, id)| (token, json!(id))).collect();

        let special = || self.special.iter().chain(self.languages).copied();
        let in_templates =
            special().map(|token| (token.to_owned(), json!({"id": token, "ids": [vocab[token]], "tokens": [token]})));
        let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
        json!({
            "version": "1.0",
            "added_tokens": Value::from_iter(special().map(|token| added(&vocab[token], token, true))),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
            "post_processor": {
                "type": "TemplateProcessing", "single": template(self.single), "pair": template(self.pair),
                "special_tokens": Map::from_iter(in_templates),
            },
            "decoder": metaspace,
            "model": {"type": "BPE", "unk_token": self.unknown, "vocab": vocab, "merges": merges},
        })
    }
}

fn template(pieces: &str) -> Value {
    let piece = |piece: &str| {
        let (id, type_id) = piece.strip_suffix(":1").map_or((piece, 0), |id| (id, 1));
        match id.strip_prefix('$') {
            Some(id) => json!({"Sequence": {"id": id, "type_id": type_id}}),
            None => json!({"SpecialToken": {"id": id, "type_id": type_id}}),
        }
    };
    pieces.split(' ').map(piece).collect()
}
