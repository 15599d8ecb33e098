// RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * (offset + weight).
#pragma once
#include "vector.cuh"

// `norm.rs` has the same layout.
struct RmsNorm {
  const half* weight;  // Null for a norm that the model does not have.
  float offset, epsilon;

  __device__ float scale(float squares, u32 width) const { return rsqrtf(squares / width + epsilon); }

  template <u32 N>
  __device__ Vec<float, N> apply(Vec<float, N> values, float scale, u32 index) const {
    Vec<float, N> weights = load<N>(weight + index);
    for (u32 i = 0; i < N; i++) values.at[i] = values.at[i] * scale * (offset + weights.at[i]);
    return values;
  }
};

template <u32 N>
__device__ inline float sum_of_squares(Vec<float, N> values) {
  float sum = 0.0f;
  for (float value : values.at) sum += value * value;
  return sum;
}
