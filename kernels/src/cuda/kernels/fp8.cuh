// Conversions to and from FP8 (E4M3). They use shifts, because sm_80 and sm_86 have no FP8 instructions.
// `ops/src/fp8.rs` does the same on the host.
#pragma once
#include "common.cuh"

struct fp8 {
  unsigned char bits;
};

// Shifting an FP8's bits into a wider float keeps FP8's exponent bias. Multiplying by this factor corrects it.
constexpr float F32_REBIAS = 0x1p120f, HALF_REBIAS = BF16 ? 0x1p120f : 0x1p8f;

__device__ inline float widen(fp8 code) {
  return __uint_as_float((code.bits & 0x80u) << 24 | (code.bits & 0x7fu) << 20) * F32_REBIAS;
}

// Rounds to nearest, ties to even, and saturates at 448.
__device__ inline fp8 narrow_to_fp8(float value) {
  u32 bits = __float_as_uint(fminf(fabsf(value), 448.0f) * (1.0f / F32_REBIAS));
  return {(unsigned char)(__float_as_uint(value) >> 24 & 0x80 | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20)};
}

// Bytes 1 and 3 of `word`, times `factor`, as a pair of 16-bit floats.
__device__ inline u32 widen_odd_bytes(u32 word, float factor) {
  u32 pair = word & 0x80008000 | (word & 0x7f007f00) >> (BF16 ? 4 : 1);
  return multiply_add_pairs(pair, narrow_pair(factor * HALF_REBIAS, factor * HALF_REBIAS), 0);
}
