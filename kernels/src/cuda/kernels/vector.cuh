// Vectorised loads and stores. A `Vec<float, 4>` moves in one 16-byte access.
#pragma once
#include "common.cuh"

template <typename T, u32 N>
struct alignas(N * sizeof(T)) Vec {
  T at[N];
};

template <u32 N>
__device__ inline Vec<float, N> load(const float* source) {
  return *(const Vec<float, N>*)source;
}

template <u32 N>
__device__ inline Vec<float, N> load(const half* source) {
  Vec<half, N> bits = *(const Vec<half, N>*)source;
  Vec<float, N> values;
  for (u32 i = 0; i < N; i++) values.at[i] = widen(bits.at[i]);
  return values;
}

template <u32 N>
__device__ inline void store(float* target, Vec<float, N> values) {
  *(Vec<float, N>*)target = values;
}

__device__ inline void store(half* target, Vec<float, 1> values) { *target = narrow(values.at[0]); }

__device__ inline void store(half* target, Vec<float, 4> values) {
  // This is one u64 because the compiler sometimes splits a store of two u32s.
  *(u64*)target = narrow_pair(values.at[0], values.at[1]) | (u64)narrow_pair(values.at[2], values.at[3]) << 32;
}

template <u32 N>
__device__ inline Vec<float, N> operator+(Vec<float, N> a, Vec<float, N> b) {
  for (u32 i = 0; i < N; i++) a.at[i] += b.at[i];
  return a;
}

template <u32 N>
__device__ inline Vec<float, N> operator*(Vec<float, N> values, float factor) {
  for (u32 i = 0; i < N; i++) values.at[i] *= factor;
  return values;
}

// Whether rows of `width` that start at these addresses can be moved four values at a time.
template <typename... T>
__device__ inline bool can_vectorize(u32 width, const T*... starts) {
  return width % 4 == 0 && (((u64)starts % (4 * sizeof(T)) == 0) && ...);
}

// A buffer whose format is chosen at run time. Large steps use 16 bits, to halve the traffic of their all-reduces.
// `launch.rs` has the same layout.
struct F32OrHalf {
  void* start;
  u32 is_half;

  template <u32 N>
  __device__ Vec<float, N> read(u64 index) const {
    return is_half ? load<N>((const half*)start + index) : load<N>((const float*)start + index);
  }

  template <u32 N>
  __device__ void write(u64 index, Vec<float, N> values) const {
    is_half ? store((half*)start + index, values) : store((float*)start + index, values);
  }

  // For `can_vectorize`.
  __device__ const float* address() const { return (const float*)start; }
};
