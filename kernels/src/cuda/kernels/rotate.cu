// RopeAndCache: applies RoPE to the queries in place, and writes the rotated keys and the values into the KV cache.
//
//   x = qkv + bias, if there is one; then each query and key head is RMS-normalised, if there is a `qk_norm`
//   for i < pairs, with angle = position * frequencies[i] and (a, b) = (x[i], x[i + pairs]), as in GPT-NeoX:
//     x[i]         = magnitude * (a * cos(angle) - b * sin(angle))
//     x[i + pairs] = magnitude * (b * cos(angle) + a * sin(angle))
//
// Shapes: qkv is f32 [tokens][heads + 2 * kv_heads][head_dim]. frequencies is f32 [pairs], and 2 * pairs <= head_dim.
// Tiling: the grid is (tokens, blocks of 256 threads that cover the heads). `head_lanes` adjacent lanes of a warp take
// one head. A thread takes 4 adjacent pairs at a time, or 1 if the head is not aligned.
#include "kv_cache.cuh"
#include "rms.cuh"

// `__sinf` is accurate only near zero, so the angle is first reduced to [-pi, pi]. 2 pi is in two parts, for precision.
__device__ inline float reduce_angle(float angle) {
  float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// `dispatch.rs` has the same layout.
struct RopeAndCache {
  KvCache cache;
  float* qkv;
  const half* bias;  // May be null.
  const float* frequencies;
  RmsNorm qk_norm;
  float magnitude;
  u32 heads, pairs;
  u32 head_lanes;  // The lanes that share a head: a power of two.

  template <u32 N>
  __device__ Vec<float, N> biased(const float* row, u32 column) const {
    return bias ? load<N>(row + column) + load<N>(bias + column) : load<N>(row + column);
  }

  // The RMSNorm factor of one head. The whole warp must call this, because it shuffles.
  template <u32 N>
  __device__ float head_scale(const float* row, u32 start, bool wanted) const {
    float squares = 0.0f;
    for (u32 dim = threadIdx.x % head_lanes * N; wanted && dim < cache.head_dim; dim += head_lanes * N)
      squares += sum_of_squares(biased<N>(row, start + dim));
    for (u32 distance = head_lanes / 2; distance > 0; distance /= 2)
      squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    return qk_norm.scale(squares, cache.head_dim);
  }

  template <u32 N>
  __device__ void rotate_pairs(Vec<float, N>& first, Vec<float, N>& second, u32 pair, u32 position) const {
    Vec<float, N> inv_freq = load<N>(frequencies + pair);
    for (u32 i = 0; i < N; i++) {
      float angle = reduce_angle(__fmul_rn(position, inv_freq.at[i]));
      float sine = __sinf(angle) * magnitude, cosine = __cosf(angle) * magnitude, a = first.at[i], b = second.at[i];
      first.at[i] = a * cosine - b * sine;
      second.at[i] = b * cosine + a * sine;
    }
  }

  // Dimensions that do not rotate are taken in pairs too, so that one loop covers the head.
  template <u32 N>
  __device__ void run() const {
    u32 token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / head_lanes;
    u32 position = cache.position(token), head_dim = cache.head_dim, all_heads = heads + 2 * cache.kv_heads;
    bool is_query = head < heads, is_value = head >= heads + cache.kv_heads;
    float* row = qkv + (u64)token * all_heads * head_dim;
    u32 start = head * head_dim;
    float scale = qk_norm.weight ? head_scale<N>(row, start, !is_value) : 1.0f;
    if (head >= all_heads) return;

    u32 kv_head = head - heads - (is_value ? cache.kv_heads : 0);
    cached* slot = is_query ? nullptr : cache.key(cache.table(token), position, kv_head);
    if (is_value) slot = cache.value_of(slot);
    for (u32 pair = threadIdx.x % head_lanes * N; pair < head_dim / 2; pair += head_lanes * N) {
      u32 low = pair < pairs ? pair : pair + pairs, high = pair + (pair < pairs ? pairs : head_dim / 2);
      Vec<float, N> first = biased<N>(row, start + low), second = biased<N>(row, start + high);
      if (qk_norm.weight && !is_value) {
        first = qk_norm.apply(first, scale, (is_query ? 0 : head_dim) + low);
        second = qk_norm.apply(second, scale, (is_query ? 0 : head_dim) + high);
      }
      if (pair < pairs && !is_value) rotate_pairs(first, second, pair, position);
      if (is_query) store(row + start + low, first), store(row + start + high, second);
      else store_in_cache(slot, low, first), store_in_cache(slot, high, second);
    }
  }
};

extern "C" __global__ void rotate(RopeAndCache op) {
  pdl_launch_dependents();
  // Finding the token's slot takes three reads. Doing them before the wait puts them in the cache.
  prefetch(op.cache.key(op.cache.table(blockIdx.x), op.cache.position(blockIdx.x), 0));
  pdl_wait();
  bool wide = op.pairs % 4 == 0 &&
              can_vectorize(op.cache.head_dim / 2, op.qkv, op.bias, op.frequencies, op.qk_norm.weight, op.cache.blocks);
  wide ? op.run<4>() : op.run<1>();
}
