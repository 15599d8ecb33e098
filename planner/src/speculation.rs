//! What the user asks of speculative decoding.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// With the token before them, so many fill one tile of a matrix product.
pub const MAX_SPECULATIVE_TOKENS: u32 = 15;

/// Where the draft tokens come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SpeculativeMethod {
    /// What followed the latest tokens earlier in the prompt or the output.
    Ngram,
    /// A smaller model with the same vocabulary.
    Draft,
    /// The checkpoint's own layer for multi-token prediction.
    Mtp,
    /// An EAGLE-3 head that was trained for the model.
    Eagle3,
}

/// What a model [speculates](crate::ModelConfig::with_speculation) with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct SpeculativeConfig {
    pub method: SpeculativeMethod,
    /// The most tokens that are drafted for one sequence in one step.
    pub num_speculative_tokens: u32,
}

impl SpeculativeConfig {
    pub fn new(method: SpeculativeMethod, num_speculative_tokens: u32) -> Self {
        Self { method, num_speculative_tokens }
    }
}

impl SpeculativeMethod {
    /// Whether it needs a second checkpoint.
    pub fn has_draft_model(self) -> bool {
        matches!(self, Self::Draft | Self::Eagle3)
    }
}

impl fmt::Display for SpeculativeMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ngram => "ngram",
            Self::Draft => "draft",
            Self::Mtp => "mtp",
            Self::Eagle3 => "eagle3",
        })
    }
}

impl FromStr for SpeculativeMethod {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Ngram, Self::Draft, Self::Mtp, Self::Eagle3].into_iter();
        all.find(|each| each.to_string().eq_ignore_ascii_case(name)).ok_or("it must be ngram, draft, mtp or eagle3")
    }
}
