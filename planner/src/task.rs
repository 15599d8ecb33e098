//! What a model is served for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What a model is served for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// Text, from a decoder or from an encoder and a decoder.
    #[default]
    Generate,
    /// A vector for each text.
    Embed,
    /// A score for each pair of texts.
    Rerank,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        })
    }
}

impl FromStr for Task {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = [Self::Generate, Self::Embed, Self::Rerank].into_iter().find(|each| each.to_string() == name);
        named.ok_or("it must be generate, embed or rerank")
    }
}
