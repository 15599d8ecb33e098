//! The formats of weights and of the KV cache.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;

/// The 16-bit format of the weights and the KV cache, unless they are quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bf16,
    F16,
}

impl Dtype {
    pub const BYTES: u64 = 2;

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

/// The format of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvCacheDtype {
    /// The model's own 16 bits.
    #[default]
    Auto,
    /// E4M3 without a scale, which holds values up to ±448.
    Fp8,
}

impl KvCacheDtype {
    pub fn bytes(self) -> Bytes {
        Bytes(if self == Self::Fp8 { 1 } else { 2 })
    }
}

impl fmt::Display for KvCacheDtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Fp8 => "fp8",
        })
    }
}

impl FromStr for KvCacheDtype {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        [Self::Auto, Self::Fp8].into_iter().find(|each| each.to_string() == name).ok_or("it must be auto or fp8")
    }
}
