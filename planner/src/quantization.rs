//! Quantising a 16-bit checkpoint while it loads.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use shardwright_ops::{Encoding, Packing};

/// What a 16-bit checkpoint is narrowed to while it loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    Int8,
    Int4,
}

impl Quantization {
    pub const ALL: [Self; 2] = [Self::Int8, Self::Int4];

    /// For the layers' matrices, where their widths allow so large a group.
    pub(crate) fn packing(self) -> Packing {
        match self {
            Self::Int8 => Packing { encoding: Encoding::Int8, group: 128 },
            // Without calibration, larger groups lose more than llama.cpp's Q4_0 does.
            Self::Int4 => Packing { encoding: Encoding::Int4, group: 32 },
        }
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

impl FromStr for Quantization {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = Self::ALL.into_iter().find(|each| each.to_string() == name);
        named.ok_or("it must be int8 or int4; a checkpoint that is already quantised needs no setting")
    }
}
