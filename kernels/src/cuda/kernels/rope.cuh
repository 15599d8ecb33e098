// RoPE's rotation of one pair of dimensions.
#pragma once
#include "common.cuh"

// `__sinf` is accurate only near zero, so the angle is first reduced to [-pi, pi]. 2 pi is in two parts, for precision.
__device__ inline float reduce_angle(float angle) {
  float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

__device__ inline void rotate_pair(float& first, float& second, u32 position, float frequency, float magnitude) {
  float angle = reduce_angle(__fmul_rn(position, frequency));
  float sine = __sinf(angle) * magnitude, cosine = __cosf(angle) * magnitude, a = first, b = second;
  first = a * cosine - b * sine;
  second = b * cosine + a * sine;
}
