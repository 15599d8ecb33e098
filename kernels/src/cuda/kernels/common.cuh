// Number formats and reductions, for every kernel. NVRTC comes without the toolkit's headers, so the 16-bit formats are
// defined here. `widen` converts a value to f32, and `narrow` rounds an f32 to 16 bits.
#pragma once
#include "overlap.cuh"

typedef unsigned int u32;
// Every offset into a tensor is computed in this type: caches and logits can pass 2^32 elements.
typedef unsigned long long u64;
// The bits of a bf16 if BF16 is 1, and of an f16 otherwise.
typedef unsigned short half;

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ inline float widen(half bits) {
  if (BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline half narrow(float value) {
  half bits;
  if (BF16) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Rounds two values to 16 bits, and packs them into one register with `low` in the lower half.
__device__ inline u32 narrow_pair(float low, float high) {
  u32 pair;
  if (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// `a * b + c` on registers that each hold two 16-bit values.
__device__ inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  if (BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

__device__ inline u32 divide_up(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }

// Near zero this is Taylor's series, because the subtraction from the sigmoid would leave few digits.
__device__ inline float accurate_tanh(float x) {
  float s = x * x, series = 1.0f + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  return fabsf(x) < 0.25f ? x * series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

struct Add {
  __device__ float neutral() const { return 0.0f; }
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float neutral() const { return minus_infinity(); }
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces `value` over a warp. Every lane gets the result.
template <typename Combine>
__device__ inline float warp_reduce(float value, Combine combine) {
  for (u32 distance = WARP / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Reduces `value` over a block of whole warps. Every thread must call this, and gets the result.
template <typename Combine>
__device__ inline float block_reduce(float value, Combine combine) {
  __shared__ float of_warp[WARP];
  value = warp_reduce(value, combine);
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  u32 lane = threadIdx.x % WARP;
  return warp_reduce(lane < blockDim.x / WARP ? of_warp[lane] : combine.neutral(), combine);
}

// The lowest `index` among the threads for which `wins` is true. It is reduced as a float, which is exact below 2^24.
__device__ inline u32 warp_first(bool wins, u32 index) {
  return -warp_reduce(wins ? -(float)index : minus_infinity(), Max());
}

__device__ inline u32 block_first(bool wins, u32 index) {
  return -block_reduce(wins ? -(float)index : minus_infinity(), Max());
}
