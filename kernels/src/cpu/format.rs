//! The formats in which weights and the KV cache are stored, as types that kernels are generic over.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::fp8;

#[derive(PartialEq)]
pub(super) enum Kind {
    Bf16,
    F16,
    Fp8,
}

/// A float format of 16 or 8 bits. `widen` converts it to f32, and `narrow` rounds an f32 to it.
pub(super) trait Format: Copy + Send + Sync {
    type Bits: Pod + Send + Sync;
    const KIND: Kind;

    fn widen(bits: Self::Bits) -> f32;
    fn narrow(value: f32) -> Self::Bits;
}

/// A 16-bit format.
pub(super) trait Half: Format<Bits = u16> {}
impl<F: Format<Bits = u16>> Half for F {}

#[derive(Clone, Copy)]
pub(super) struct Fp8;

macro_rules! formats {
    ($($format:ty, $kind:ident, $bits:ty, $widen:expr, $narrow:expr;)+) => {$(
        impl Format for $format {
            type Bits = $bits;
            const KIND: Kind = Kind::$kind;

            #[inline(always)]
            fn widen(bits: $bits) -> f32 {
                $widen(bits)
            }

            #[inline(always)]
            fn narrow(value: f32) -> $bits {
                $narrow(value)
            }
        }
    )+};
}

formats! {
    bf16, Bf16, u16, |bits| f32::from_bits(u32::from(bits) << 16), |value| bf16::from_f32(value).to_bits();
    f16, F16, u16, |bits| f16::from_bits(bits).to_f32_const(), |value| f16::from_f32(value).to_bits();
    Fp8, Fp8, u8, fp8::widen, fp8::narrow;
}
