//! Which of transformers' tokenizer classes a model has, and its settings and special tokens.

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use shardwright_loader::ModelFiles;
use tokenizers::AddedToken;

/// transformers writes 1e30 for a tokenizer without a limit.
const MAX_SANE_LENGTH: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Bert,
    Blenderbot,
    BlenderbotSmall,
    Kimi,
    Llama,
    M2m100,
    Marian,
    MBart,
    MBart50,
    MpNet,
    Nllb,
    Roberta,
    T5,
    /// Mistral's, for a model that has no file of another class.
    Tekken,
    XlmRoberta,
    /// Its tokenizer.json says all that there is to know.
    Other,
}

impl Class {
    fn of(model_type: &str, name: Option<&str>) -> Self {
        let name = name.map(|name| name.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        let usual = match model_type {
            "bert" => Self::Bert,
            "blenderbot" => Self::Blenderbot,
            "blenderbot-small" => Self::BlenderbotSmall,
            "m2m_100" => Self::M2m100,
            "marian" => Self::Marian,
            "mbart" => Self::MBart,
            "mpnet" => Self::MpNet,
            "bart" | "roberta" => Self::Roberta,
            "t5" => Self::T5,
            "xlm-roberta" => Self::XlmRoberta,
            _ if name == Some("TikToken") => return Self::Kimi,
            _ if matches!(name, None | Some("Llama")) => return Self::Llama,
            _ => return Self::Other,
        };
        name.map_or(usual, |name| match name {
            "Bert" => Self::Bert,
            "Blenderbot" => Self::Blenderbot,
            "BlenderbotSmall" => Self::BlenderbotSmall,
            "M2M100" => Self::M2m100,
            "Marian" => Self::Marian,
            "MBart" => Self::MBart,
            "MBart50" => Self::MBart50,
            "MPNet" => Self::MpNet,
            "Nllb" => Self::Nllb,
            "Bart" | "Roberta" => Self::Roberta,
            "T5" => Self::T5,
            "XLMRoberta" => Self::XlmRoberta,
            _ => Self::Other,
        })
    }

    /// Its special tokens where the files name none, in the order of `NAMES`. An empty one does not exist.
    fn default_tokens(self) -> [&'static str; 7] {
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::MpNet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Blenderbot | Self::MBart | Self::MBart50 | Self::Nllb | Self::Roberta | Self::XlmRoberta => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
            Self::BlenderbotSmall => ["__start__", "__end__", "__unk__", "", "__null__", "", ""],
            Self::M2m100 => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "", ""],
            Self::Marian | Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Kimi => ["[BOS]", "[EOS]", "", "", "", "", ""],
            Self::Llama | Self::Tekken | Self::Other => [""; 7],
        }
    }
}

/// In the order in which transformers gives ids to those that the vocabulary lacks.
const NAMES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Settings {
    pub class: Class,
    /// tokenizer_config.json, or null.
    pub config: Value,
    /// config.json, or null.
    pub model: Value,
    /// The text of each named special token, such as `bos_token` or `image_token`.
    pub special_tokens: Map<String, Value>,
    /// special_tokens_map.json, or null.
    map: Value,
}

impl Settings {
    pub async fn load(files: &ModelFiles) -> Result<Self> {
        let (config, map) = (files.json("tokenizer_config.json").await?, files.json("special_tokens_map.json").await?);
        let model = files.json("config.json").await?;
        let name = config["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
        let class = Class::of(model["model_type"].as_str().unwrap_or_default(), name);
        let mut settings = Self { class, config, model, special_tokens: Map::new(), map };

        let defaults = NAMES.into_iter().zip(class.default_tokens()).filter(|(_, token)| !token.is_empty());
        let mut tokens = Map::from_iter(defaults.map(|(name, token)| (name.into(), token.into())));
        for file in settings.files() {
            let named = file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
            for (name, token) in named.chain(file["extra_special_tokens"].as_object().into_iter().flatten()) {
                match content(token) {
                    Some(text) => tokens.insert(name.clone(), text.into()),
                    None => tokens.remove(name),
                };
            }
        }
        settings.special_tokens = tokens;
        Ok(settings)
    }

    /// Llama's class has defaults too. Its tokenizer.json is used as it is, so they count only without one.
    pub(super) fn add_llama_defaults(&mut self) {
        for (name, token) in NAMES.into_iter().zip(["<s>", "</s>", "<unk>"]) {
            self.special_tokens.entry(name).or_insert(token.into());
        }
    }

    /// The later file wins. transformers prefers the map only for a config from before `added_tokens_decoder`.
    fn files(&self) -> [&Value; 2] {
        if self.lists_added_tokens() { [&self.map, &self.config] } else { [&self.config, &self.map] }
    }

    pub fn lists_added_tokens(&self) -> bool {
        self.config.get("added_tokens_decoder").is_some()
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.config[name].as_bool()
    }

    pub fn token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    pub fn require_token(&self, name: &str) -> Result<&str> {
        self.token(name).with_context(|| format!("the tokenizer's settings have no `{name}`"))
    }

    pub fn max_length(&self) -> Option<usize> {
        let length = self.config["model_max_length"].as_u64().or(self.config["max_len"].as_u64());
        length.filter(|length| (1..=MAX_SANE_LENGTH).contains(length)).map(|length| length as usize)
    }

    pub fn has_token_types(&self) -> bool {
        !matches!(self.class, Class::Roberta | Class::XlmRoberta | Class::MpNet) && self.model["type_vocab_size"] != 1
    }

    /// Why a grammar cannot be followed with this model, if it cannot.
    pub fn obstacle_to_grammars(&self) -> Option<&'static str> {
        let encoders = ["bert", "modernbert", "mpnet", "roberta", "xlm-roberta"];
        if encoders.iter().any(|name| self.model["model_type"] == *name) {
            return Some("this model generates no text");
        }
        matches!(self.class, Class::Bert | Class::MpNet | Class::BlenderbotSmall)
            .then_some("this model cannot follow a grammar, because its tokens do not spell their own spaces")
    }

    /// The tokens that were added with an id, in the order of those. `old_file` is added_tokens.json, or null.
    pub(super) fn added_tokens(&self, old_file: &Value) -> Vec<(u32, AddedToken)> {
        let listed = self.config["added_tokens_decoder"].as_object().into_iter().flatten();
        let listed = listed.filter_map(|(id, token)| Some((id.parse().ok()?, added(token, token["special"] == true)?)));
        let old = old_file.as_object().into_iter().flatten();
        let old = old.filter_map(|(text, id)| Some((id.as_u64()?.try_into().ok()?, AddedToken::from(text, false))));
        let mut tokens = Vec::from_iter(listed.chain(old));
        tokens.sort_by_key(|(id, _)| *id);
        tokens
    }

    /// The special tokens that have a name.
    pub(super) fn named_tokens(&self) -> impl Iterator<Item = AddedToken> {
        NAMES.into_iter().filter_map(|name| {
            let written = self.files().into_iter().rev().map(|file| &file[name]).find(|token| !token.is_null());
            let plain = AddedToken::from(self.token(name)?, true).lstrip(name == "mask_token");
            Some(written.filter(|token| token.is_object()).and_then(|token| added(token, true)).unwrap_or(plain))
        })
    }

    /// The special tokens that have none.
    pub(super) fn extra_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let keys = ["additional_special_tokens", "extra_special_tokens"];
        let lists = self.files().into_iter().flat_map(move |file| keys.map(|key| file[key].as_array()));
        lists.flatten().flatten().filter_map(|token| added(token, true))
    }
}

/// A token is written as a string, or as an object with its `content`.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn added(token: &Value, is_special: bool) -> Option<AddedToken> {
    let added = AddedToken::from(content(token)?, is_special)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .single_word(token["single_word"] == true);
    Some(added.normalized(token["normalized"].as_bool().unwrap_or(!is_special)))
}
