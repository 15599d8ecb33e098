//! The floating-point formats in which the libraries read and write their results.

use std::fmt::{self, Display};

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits)).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).to_f32()).collect(),
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).to_f32()).collect(),
        }
    }

    /// Rounds to nearest, ties to even. A value beyond the format's range becomes infinite.
    pub fn encode(self, values: impl IntoIterator<Item = f32>, out: &mut [u8]) {
        let values = values.into_iter();
        match self {
            Self::F32 => fill(out, values.map(f32::to_le_bytes)),
            Self::F16 => fill(out, values.map(|value| f16::from_f32(value).to_le_bytes())),
            Self::Bf16 => fill(out, values.map(|value| bf16::from_f32(value).to_le_bytes())),
        }
    }
}

impl Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

fn fill<const SIZE: usize>(out: &mut [u8], elements: impl Iterator<Item = [u8; SIZE]>) {
    out.as_chunks_mut().0.iter_mut().zip(elements).for_each(|(out, element)| *out = element);
}
