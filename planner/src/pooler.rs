//! How a sequence's hidden states become one vector.

use std::ops::Range;

use crate::fields::{Fields, Parsed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// The first token's.
    Cls,
    Last,
    Mean,
    Max,
}

impl Pooling {
    /// Those of a sequence's `tokens` that are pooled.
    pub fn rows(self, tokens: Range<u32>) -> Range<u32> {
        match self {
            Self::Cls => tokens.start..tokens.start + 1,
            Self::Last => tokens.end - 1..tokens.end,
            Self::Mean | Self::Max => tokens,
        }
    }
}

/// The `pooler_config` of a config, which stands for sentence-transformers' files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PoolerConfig {
    pub pooling: Option<Pooling>,
    pub normalizes: bool,
    pub max_seq_length: Option<u64>,
}

impl PoolerConfig {
    pub fn parse(config: &Fields) -> Parsed<Self> {
        let Some(fields) = config.nested("pooler_config")? else {
            return Ok(Self { pooling: None, normalizes: false, max_seq_length: None });
        };
        let pooling = match fields.text("pooling_type")? {
            None => None,
            Some("CLS") => Some(Pooling::Cls),
            Some("LAST") => Some(Pooling::Last),
            Some("MEAN") => Some(Pooling::Mean),
            Some("MAX") => Some(Pooling::Max),
            Some(_) => return Err(fields.unsupported("pooling_type", "CLS, LAST, MEAN or MAX, with no further module")),
        };
        let normalizes = fields.flag("normalize")? == Some(true);
        Ok(Self { pooling, normalizes, max_seq_length: fields.count("max_seq_length", u32::MAX.into())? })
    }
}
