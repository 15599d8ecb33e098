//! The formats narrower than 16 bits, for weights and for the KV cache.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use shardwright_ops::Precision;

use crate::{Code, KvCacheDtype, ModelConfig, Packing, Refusal, Scheme};

/// What a 16-bit checkpoint is narrowed to while it loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
            Self::Int8 => Packing { code: Code::Int8, group: 128 },
            // Without calibration, larger groups lose more than llama.cpp's Q4_0 does.
            Self::Int4 => Packing { code: Code::Int4, group: 32 },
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

impl ModelConfig {
    /// The same model, to be held in these formats.
    pub(crate) fn held_as(
        &self,
        quantization: Option<Quantization>,
        kv_cache_dtype: KvCacheDtype,
    ) -> Result<Self, Refusal> {
        let problem = match (quantization, self.packing_problem()) {
            (Some(asked), _) if self.scheme.is_some() => {
                format!(
                    "quantization {asked} is for 16-bit checkpoints, and this one is already quantised; leave it unset"
                )
            }
            (Some(asked), Some(problem)) => format!("quantization {asked} is only for {problem}"),
            _ if kv_cache_dtype == KvCacheDtype::Fp8 && !self.head_dim.is_multiple_of(16) => {
                format!("kvCacheDtype fp8 needs a head size that is a multiple of 16, not {}", self.head_dim)
            }
            _ => return Ok(Self { quantization, kv_cache_dtype, ..self.clone() }),
        };
        Err(Refusal::InvalidRequest(problem))
    }

    pub(crate) fn packing_problem(&self) -> Option<String> {
        let widths = [("hidden size", self.hidden), ("head size", self.head_dim), ("MLP width", self.intermediate)];
        let (name, width) = widths.into_iter().find(|(_, width)| !width.is_multiple_of(Packing::LEAST_GROUP))?;
        Some(format!("models whose {name} is a multiple of {}, not {width}", Packing::LEAST_GROUP))
    }

    /// The name of the format in which the layers' weights are held.
    pub fn weight_format(&self) -> &'static str {
        match self.layer_packing(self.hidden).map(|packing| packing.code) {
            None => self.dtype.name(),
            Some(Code::Int4) => "int4",
            Some(Code::Int8) => "int8",
            Some(Code::Fp8) => "fp8",
        }
    }

    /// The formats that its devices must handle.
    pub fn precision(&self) -> Precision {
        Precision { dtype: self.dtype, packed_weights: self.has_packed_weights(), kv_cache: self.kv_cache_dtype }
    }

    pub fn has_packed_weights(&self) -> bool {
        self.scheme.is_some() || self.quantization.is_some()
    }

    /// For a layer's matrix whose columns come in runs of `unit`. It does not depend on the split, so neither do the
    /// quantised values.
    pub(crate) fn layer_packing(&self, unit: u64) -> Option<Packing> {
        let Packing { code, group } =
            self.scheme.map(Scheme::packing).or(self.quantization.map(Quantization::packing))?;
        Packing::dividing(code, &[group, unit])
    }

    /// For the embedding and the head, which suffer more from 4 bits than the layers do.
    pub(crate) fn vocabulary_packing(&self) -> Option<Packing> {
        self.quantization.and(Packing::dividing(Code::Int8, &[self.hidden]))
    }
}
