//! The number formats of tensors.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::dtype::Dtype;
use crate::fp8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    U32,
    F32,
    Half(Dtype),
    Fp8,
}

impl Element {
    pub fn bytes(self) -> usize {
        match self {
            Self::U32 | Self::F32 => 4,
            Self::Half(_) => 2,
            Self::Fp8 => 1,
        }
    }

    /// Little-endian bytes, rounded to nearest.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let (all, values) = (values, values.iter().copied());
        match self {
            Self::U32 => values.flat_map(|value| (value as u32).to_le_bytes()).collect(),
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::Half(Dtype::Bf16) => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::Half(Dtype::F16) => {
                // A whole slice is converted with vector instructions.
                let mut halves = vec![f16::ZERO; all.len()];
                halves.convert_from_f32_slice(all);
                halves.into_iter().flat_map(f16::to_le_bytes).collect()
            }
            Self::Fp8 => values.map(fp8::narrow).collect(),
        }
    }

    /// Whether no value in `bytes` is NaN or infinite.
    pub fn all_finite(self, bytes: &[u8]) -> bool {
        let exponent = match self {
            Self::Fp8 => return !bytes.iter().copied().any(fp8::is_nan),
            Self::U32 | Self::F32 => return self.decode(bytes).into_iter().all(f32::is_finite),
            Self::Half(Dtype::Bf16) => bf16::INFINITY.to_bits(),
            Self::Half(Dtype::F16) => f16::INFINITY.to_bits(),
        };
        // Without an early exit this is vectorised, and keeps up with the disk.
        bytes
            .as_chunks()
            .0
            .iter()
            .fold(true, |finite, half| finite & (u16::from_le_bytes(*half) & exponent != exponent))
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let (words, halves) = (bytes.as_chunks().0.iter().copied(), bytes.as_chunks().0.iter().copied());
        match self {
            Self::U32 => words.map(|word| u32::from_le_bytes(word) as f32).collect(),
            Self::F32 => words.map(f32::from_le_bytes).collect(),
            Self::Half(Dtype::Bf16) => halves.map(|half| bf16::from_le_bytes(half).to_f32()).collect(),
            Self::Half(Dtype::F16) => halves.map(|half| f16::from_le_bytes(half).to_f32()).collect(),
            Self::Fp8 => bytes.iter().copied().map(fp8::widen).collect(),
        }
    }
}
