//! How each encoding stores its scales and zero points.

use shardwright_ops::{Blocks, Encoding};

use super::{FP4_ZERO, Line};
use crate::blocks::INT4_ZERO;
use crate::cpu::format;
use crate::cpu::simd::{Isa, LANES};
use crate::packed::ScaleAndZero;

/// How a line of scales is laid out. In the product, a block is a group like any other.
pub(super) trait Scales: Sync {
    const BLOCKS: Option<Blocks>;
    /// Multiplies every result.
    const FACTOR: f32 = 1.0;

    /// Each row's scale and integer zero point, for one of the groups that `line` covers.
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2];
}

pub(super) struct OfGroups;
pub(super) struct Bf16Scales;
pub(super) struct E4m3Scales;
pub(super) struct E8m0Scales;

impl Scales for OfGroups {
    const BLOCKS: Option<Blocks> = None;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, _: usize) -> [I::Vector; 2] {
        let (words, zero_bits) = (isa.vector(line), ScaleAndZero::ZERO_BITS);
        [isa.and(words, isa.splat(!zero_bits)), isa.and(words, isa.splat(zero_bits))]
    }
}

impl Scales for Bf16Scales {
    const BLOCKS: Option<Blocks> = Encoding::SymmetricInt4.blocks();

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let scales = &bytemuck::cast_ref::<_, [[u16; LANES]; 2]>(line)[index];
        [widened::<half::bf16, I>(isa, scales), isa.splat(INT4_ZERO.into())]
    }
}

impl Scales for E4m3Scales {
    const BLOCKS: Option<Blocks> = Encoding::Nvfp4.blocks();
    const FACTOR: f32 = 0.5;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let scales = &bytemuck::cast_ref::<_, [[u8; LANES]; 4]>(line)[index];
        [widened::<format::Fp8, I>(isa, scales), isa.splat(FP4_ZERO.into())]
    }
}

impl Scales for E8m0Scales {
    const BLOCKS: Option<Blocks> = Encoding::Mxfp4.blocks();
    const FACTOR: f32 = 0.5;

    #[inline(always)]
    fn read<I: Isa>(isa: I, line: &Line, index: usize) -> [I::Vector; 2] {
        let exponents = &bytemuck::cast_ref::<_, [[u8; LANES]; 4]>(line)[index];
        [isa.shift_left(isa.widen_bytes(exponents), 23), isa.splat(FP4_ZERO.into())]
    }
}

#[inline(always)]
fn widened<F: format::Format, I: Isa>(isa: I, bits: &[F::Bits; LANES]) -> I::Vector {
    isa.vector(&bytemuck::cast(isa.store::<F>(isa.load::<F>(bits))))
}
