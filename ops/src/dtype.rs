//! The formats of weights and of the KV cache.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Bytes;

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

/// What one packed weight is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Int4,
    Int8,
    /// E4M3, which has no infinity.
    Fp8,
}

impl Code {
    pub const fn bits(self) -> u64 {
        match self {
            Self::Int4 => 4,
            Self::Int8 | Self::Fp8 => 8,
        }
    }
}

/// How a quantised matrix lies in the arena, on every device.
///
/// A row is 32-bit words: for each group, one with its scale and zero point, and then its codes. Rows go in panels,
/// within which they take turns word by word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub code: Code,
    /// The columns that share a scale: one of [`GROUPS`](Self::GROUPS).
    pub group: u64,
}

impl Packing {
    pub const GROUPS: [u64; 3] = [128, 64, Self::LEAST_GROUP];
    pub const LEAST_GROUP: u64 = 32;
    pub const PANEL_ROWS: u64 = 16;

    /// With the largest group that divides each of `lengths`, if there is one.
    pub fn dividing(code: Code, lengths: &[u64]) -> Option<Self> {
        let divides = |group: &u64| lengths.iter().all(|length| length.is_multiple_of(*group));
        Self::GROUPS.into_iter().find(divides).map(|group| Self { code, group })
    }

    pub const fn group_words(self) -> u64 {
        1 + self.group * self.code.bits() / 32
    }

    pub fn bytes(self, rows: u64, columns: u64) -> Bytes {
        Bytes(4 * Self::PANEL_ROWS) * rows.div_ceil(Self::PANEL_ROWS) * (columns / self.group) * self.group_words()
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

/// [`Packing::PANEL_ROWS`], for indexing.
pub const PANEL: usize = Packing::PANEL_ROWS as usize;
