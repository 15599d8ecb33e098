//! Sixteen f32 lanes, in AVX2 or in plain Rust. The kernels are written once, over [`Isa`].

use half::{bf16, f16};

pub(super) const LANES: usize = 16;

/// A 16-bit float format.
pub(super) trait Format: Copy + Send + Sync {
    const IS_BF16: bool;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        if Self::IS_BF16 { f32::from_bits(u32::from(bits) << 16) } else { f16::from_bits(bits).to_f32_const() }
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        if Self::IS_BF16 { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() }
    }
}

impl Format for bf16 {
    const IS_BF16: bool = true;
}

impl Format for f16 {
    const IS_BF16: bool = false;
}

/// An instruction set. Holding a value proves that this processor has it.
pub(super) trait Isa: Copy + Send + Sync {
    /// The lanes may be in any order, so long as `store` undoes what `load` did.
    type Lanes: Copy;

    /// Runs `work` with the instruction set enabled. Only code that is inlined into it benefits.
    fn enable<T>(self, work: impl FnOnce() -> T) -> T;
    /// Hints that `address` will be read soon. It need not be valid.
    fn prefetch(self, _address: *const u16) {}
    fn zero(self) -> Self::Lanes;
    fn load<F: Format>(self, bits: &[u16; LANES]) -> Self::Lanes;
    /// `sum + factor × lanes`
    fn add_scaled(self, sum: Self::Lanes, factor: f32, lanes: Self::Lanes) -> Self::Lanes;
    fn store<F: Format>(self, lanes: Self::Lanes) -> [f32; LANES];
}

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Isa for Portable {
    type Lanes = [f32; LANES];

    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn zero(self) -> Self::Lanes {
        [0.0; LANES]
    }

    #[inline(always)]
    fn load<F: Format>(self, bits: &[u16; LANES]) -> Self::Lanes {
        bits.map(F::widen)
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self::Lanes, factor: f32, lanes: Self::Lanes) -> Self::Lanes {
        std::array::from_fn(|lane| sum[lane] + factor * lanes[lane])
    }

    #[inline(always)]
    fn store<F: Format>(self, lanes: Self::Lanes) -> [f32; LANES] {
        lanes
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Format, Isa, LANES};

    /// AVX2 with FMA and F16C.
    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let present =
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
            present.then_some(Self(()))
        }
    }

    impl Isa for Avx2 {
        /// For bf16, the even and the odd lanes: a shift and a mask are the cheapest way to widen.
        type Lanes = [__m256; 2];

        #[inline(always)]
        fn enable<T>(self, work: impl FnOnce() -> T) -> T {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn enabled<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `self` proves that the processor has these features.
            unsafe { enabled(work) }
        }

        #[inline(always)]
        fn prefetch(self, address: *const u16) {
            // SAFETY: a prefetch never faults, and every x86-64 processor has it.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }

        #[inline(always)]
        fn zero(self) -> Self::Lanes {
            cast([0f32; LANES])
        }

        #[inline(always)]
        fn load<F: Format>(self, bits: &[u16; LANES]) -> Self::Lanes {
            // SAFETY: `self` proves that the processor has these instructions; the loads cover exactly `bits`.
            unsafe {
                if F::IS_BF16 {
                    let pairs = _mm256_loadu_si256(bits.as_ptr().cast());
                    let (even, odd) =
                        (_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
                    [_mm256_castsi256_ps(even), _mm256_castsi256_ps(odd)]
                } else {
                    let halves = bits.as_ptr().cast::<__m128i>();
                    [_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves.add(1)))]
                }
            }
        }

        #[inline(always)]
        fn add_scaled(self, sum: Self::Lanes, factor: f32, lanes: Self::Lanes) -> Self::Lanes {
            // SAFETY: `self` proves that the processor has these instructions.
            unsafe {
                let factor = _mm256_set1_ps(factor);
                [_mm256_fmadd_ps(factor, lanes[0], sum[0]), _mm256_fmadd_ps(factor, lanes[1], sum[1])]
            }
        }

        #[inline(always)]
        fn store<F: Format>(self, lanes: Self::Lanes) -> [f32; LANES] {
            if !F::IS_BF16 {
                return cast(lanes);
            }
            // SAFETY: `self` proves that the processor has these instructions.
            unsafe {
                let (low, high) = (_mm256_unpacklo_ps(lanes[0], lanes[1]), _mm256_unpackhi_ps(lanes[0], lanes[1]));
                cast([_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)])
            }
        }
    }
}
