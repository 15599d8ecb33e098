//! The instruction sets of x86-64.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast};

use super::format::{Format, Kind};
use super::simd::{Isa, LANES, QuantOps};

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
    /// For bf16 these are the even and the odd lanes, because a shift and a mask are the cheapest conversion to f32.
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
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn zero(self) -> Self::Lanes {
        cast([0f32; LANES])
    }

    #[inline(always)]
    fn load<F: Format>(self, bits: &[F::Bits; LANES]) -> Self::Lanes {
        // SAFETY: `self` proves that the processor has these instructions; the loads cover exactly `bits`.
        unsafe {
            if F::KIND == Kind::Bf16 {
                let pairs = _mm256_loadu_si256(bits.as_ptr().cast());
                let (even, odd) = (_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
                [_mm256_castsi256_ps(even), _mm256_castsi256_ps(odd)]
            } else if F::KIND == Kind::Fp8 {
                let [low, high] = cast(fp8_as_f16(_mm_loadu_si128(bits.as_ptr().cast())));
                let rebias = _mm256_set1_ps(F16_REBIAS);
                [_mm256_mul_ps(_mm256_cvtph_ps(low), rebias), _mm256_mul_ps(_mm256_cvtph_ps(high), rebias)]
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
        if F::KIND != Kind::Bf16 {
            return cast(lanes);
        }
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(lanes[0], lanes[1]), _mm256_unpackhi_ps(lanes[0], lanes[1]));
            cast([_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)])
        }
    }

    #[inline(always)]
    fn narrow<F: Format>(self, values: &[f32; LANES]) -> [F::Bits; LANES] {
        if F::KIND != Kind::F16 {
            // Unlike `map`, a loop is inlined, and so vectorised.
            let mut bits = [F::Bits::zeroed(); LANES];
            for (bits, value) in bits.iter_mut().zip(values) {
                *bits = F::narrow(*value);
            }
            return bits;
        }
        let [low, high]: [__m256; 2] = cast(*values);
        // SAFETY: `self` proves that the processor has these instructions.
        cast(unsafe {
            [_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high)]
        })
    }
}

/// AVX-512 with VNNI, which multiplies and adds bytes in one instruction.
#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

impl Isa for Avx512 {
    type Lanes = __m512;

    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves that the processor has these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn zero(self) -> __m512 {
        cast([0f32; LANES])
    }

    #[inline(always)]
    fn load<F: Format>(self, bits: &[F::Bits; LANES]) -> __m512 {
        // SAFETY: `self` proves that the processor has these instructions; the loads cover exactly `bits`.
        unsafe {
            match F::KIND {
                Kind::Bf16 => {
                    cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(bits.as_ptr().cast()))))
                }
                Kind::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(bits.as_ptr().cast())),
                Kind::Fp8 => {
                    let halves = fp8_as_f16(_mm_loadu_si128(bits.as_ptr().cast()));
                    _mm512_mul_ps(_mm512_cvtph_ps(halves), _mm512_set1_ps(F16_REBIAS))
                }
            }
        }
    }

    #[inline(always)]
    fn add_scaled(self, sum: __m512, factor: f32, lanes: __m512) -> __m512 {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { _mm512_fmadd_ps(_mm512_set1_ps(factor), lanes, sum) }
    }

    #[inline(always)]
    fn store<F: Format>(self, lanes: __m512) -> [f32; LANES] {
        cast(lanes)
    }

    #[inline(always)]
    fn narrow<F: Format>(self, values: &[f32; LANES]) -> [F::Bits; LANES] {
        self.0.narrow::<F>(values)
    }
}

/// What [`fp8_as_f16`] gives is too small by this factor.
const F16_REBIAS: f32 = 256.0;

#[inline]
#[target_feature(enable = "avx2")]
fn fp8_as_f16(codes: __m128i) -> __m256i {
    // Sign extension leaves a copy of the sign in the exponent's highest bit, which the mask clears.
    _mm256_and_si256(_mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes)), _mm256_set1_epi16(!0x4000))
}

/// Keeps the compiler from regrouping a chain of integer additions, which takes more registers than AVX2 has.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction, only a comment.
    unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Defines methods that apply one expression to each of the `$registers` registers of a vector.
macro_rules! by_register {
    ($registers:literal; $($name:ident($($vector:ident),* $(; $number:ident)?) => $result:expr;)+) => {
        #[inline(always)]
        fn vector(self, words: &[u32; LANES]) -> Self::Vector {
            cast(*words)
        }

        #[inline(always)]
        fn floats(self, vector: Self::Vector) -> [f32; LANES] {
            cast(vector)
        }

        $(#[inline(always)]
        fn $name(self, $($vector: Self::Vector,)* $($number: u32)?) -> Self::Vector {
            let mut results: Self::Vector = cast([0u32; LANES]);
            for index in 0..$registers {
                $(let $vector = cast($vector[index]);)*
                // SAFETY: `self` proves that the processor has these instructions.
                results[index] = cast(unsafe { $result });
            }
            results
        })+
    };
}

impl QuantOps for Avx2 {
    type Vector = [__m256i; 2];

    /// AVX2 adds pairs of byte products in 16 bits, which can overflow.
    const HAS_VNNI: bool = false;

    by_register! { 2;
        splat(; word) => _mm256_set1_epi32(word as i32);
        and(a, b) => _mm256_and_si256(a, b);
        add(a, b) => _mm256_add_epi32(a, b);
        shift_left(vector; bits) => _mm256_sll_epi32(vector, _mm_cvtsi32_si128(bits as i32));
        shift_right(vector; bits) => _mm256_srl_epi32(vector, _mm_cvtsi32_si128(bits as i32));
        low_bytes(vector) => _mm256_and_si256(vector, _mm256_set1_epi16(0xff));
        high_bytes(vector) => _mm256_srli_epi16::<8>(vector);
        look_up(table, indices) => _mm256_shuffle_epi8(table, indices);
        add_byte_products(sum, unsigned, signed) =>
            _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned, signed), _mm256_set1_epi16(1)));
        add_small_products(sum, unsigned, signed) => in_order(_mm256_add_epi16(sum, _mm256_maddubs_epi16(unsigned, signed)));
        widen_sums(sums) => _mm256_madd_epi16(sums, _mm256_set1_epi16(1));
        add_pair_products(sum, a, b) => in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(a, b)));
        to_floats(integers) => _mm256_cvtepi32_ps(integers);
        min(a, b) => _mm256_min_ps(a, b);
        multiply(a, b) => _mm256_mul_ps(a, b);
        multiply_add(sum, a, b) => _mm256_fmadd_ps(a, b, sum);
        multiply_subtract(sum, a, b) => _mm256_fnmadd_ps(a, b, sum);
    }

    #[inline(always)]
    fn widen_bytes(self, bytes: &[u8; LANES]) -> Self::Vector {
        let [low, high]: [u64; 2] = cast(*bytes);
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { [_mm256_cvtepu8_epi32(cast([low, 0])), _mm256_cvtepu8_epi32(cast([high, 0]))] }
    }
}

impl QuantOps for Avx512 {
    type Vector = [__m512i; 1];

    const HAS_MANY_REGISTERS: bool = true;

    by_register! { 1;
        splat(; word) => _mm512_set1_epi32(word as i32);
        and(a, b) => _mm512_and_si512(a, b);
        add(a, b) => _mm512_add_epi32(a, b);
        shift_left(vector; bits) => _mm512_sll_epi32(vector, _mm_cvtsi32_si128(bits as i32));
        shift_right(vector; bits) => _mm512_srl_epi32(vector, _mm_cvtsi32_si128(bits as i32));
        low_bytes(vector) => _mm512_and_si512(vector, _mm512_set1_epi16(0xff));
        high_bytes(vector) => _mm512_srli_epi16::<8>(vector);
        look_up(table, indices) => _mm512_shuffle_epi8(table, indices);
        add_byte_products(sum, unsigned, signed) => _mm512_dpbusd_epi32(sum, unsigned, signed);
        add_pair_products(sum, a, b) => _mm512_dpwssd_epi32(sum, a, b);
        to_floats(integers) => _mm512_cvtepi32_ps(integers);
        min(a, b) => _mm512_min_ps(a, b);
        multiply(a, b) => _mm512_mul_ps(a, b);
        multiply_add(sum, a, b) => _mm512_fmadd_ps(a, b, sum);
        multiply_subtract(sum, a, b) => _mm512_fnmadd_ps(a, b, sum);
    }

    #[inline(always)]
    fn widen_bytes(self, bytes: &[u8; LANES]) -> Self::Vector {
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { [_mm512_cvtepu8_epi32(cast(*bytes))] }
    }
}
