// RopeAndCache: applies RoPE to the queries in place, and writes the rotated keys and the values into the KV cache.
//
//   x = qkv + bias, if there is one; then each query and key head is RMS-normalised, if there is a `qk_norm`
//   for i < pairs, with angle = position * frequencies[i] and (a, b) = (x[i], x[i + pairs]), as in GPT-NeoX:
//     x[i]         = magnitude * (a * cos(angle) - b * sin(angle))
//     x[i + pairs] = magnitude * (b * cos(angle) + a * sin(angle))
//   each query is multiplied by 1 + beta * ln(1 + floor(position / period)), if there is a period
//
// Shapes: qkv is f32 [tokens][width], and a row has query heads, key heads, value heads, and then any others. The keys
// or the values may be missing. frequencies is f32 [pairs], and 2 * pairs <= head_dim.
// Tiling: the grid is (tokens, blocks of 256 threads that cover the heads). `head_lanes` adjacent lanes of a warp take
// one head. A thread takes 4 adjacent pairs at a time, or 1 if the head is not aligned.
#include "kv_cache.cuh"
#include "rms.cuh"
#include "rope.cuh"

// `rope.rs` has the same layout.
struct RopeAndCache {
  KvCache cache;
  float* qkv;
  const half* bias;  // May be null.
  const float* frequencies;
  const float* mean_squares;  // [parts][tokens][2]. Null unless the norm is over all heads.
  RmsNorm qk_norm;
  float magnitude, beta;
  u32 period, parts, width, pairs;
  // Heads are numbered as if the values had columns of their own. These are where each kind ends.
  u32 queries_end, keys_end, values_end, all_heads;
  u32 reused_heads;  // The key heads that are value heads too: all or none.
  u32 normalizes_values;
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

  // The RMSNorm factor of all of a token's queries, for side 0, or of all its keys.
  __device__ float row_scale(u32 token, u32 side) const {
    float mean = 0.0f;
    for (u32 part = 0; part < parts; part++) mean += mean_squares[2 * ((u64)part * gridDim.x + token) + side];
    return qk_norm.scale(mean, 1);
  }

  // Dimensions that do not rotate are taken in pairs too, so that one loop covers the head.
  template <u32 N>
  __device__ void run() const {
    u32 token = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / head_lanes;
    u32 position = cache.position(token), head_dim = cache.head_dim;
    bool is_query = head < queries_end, is_rotated = head < keys_end, is_cached = !is_query && head < values_end;
    bool is_value = is_cached && !is_rotated, has_own_norm = is_rotated ? !mean_squares : is_value && normalizes_values;
    float* row = qkv + (u64)token * width;
    u32 start = (is_rotated ? head : head - reused_heads) * head_dim;
    float scale = qk_norm.weight ? head_scale<N>(row, start, has_own_norm) : 1.0f;
    if (head >= all_heads) return;
    if (mean_squares && is_rotated) scale = row_scale(token, !is_query);
    u32 first_weight = mean_squares ? start : is_query ? 0 : head_dim;
    float factor = is_value && normalizes_values ? scale : 1.0f;
    if (period && is_query) factor += beta * __logf(1 + position / period);

    u32 kv_head = head - (is_value ? keys_end : queries_end);
    cached* slot = is_cached ? cache.key(cache.table(token), position, kv_head) : nullptr;
    if (is_value) slot = cache.value_of(slot);
    for (u32 pair = threadIdx.x % head_lanes * N; pair < head_dim / 2; pair += head_lanes * N) {
      u32 low = pair < pairs ? pair : pair + pairs, high = pair + (pair < pairs ? pairs : head_dim / 2);
      Vec<float, N> first = biased<N>(row, start + low), second = biased<N>(row, start + high);
      if (qk_norm.weight && is_rotated) {
        first = qk_norm.apply(first, scale, first_weight + low);
        second = qk_norm.apply(second, scale, first_weight + high);
      }
      if (pair < pairs && is_rotated) {
        Vec<float, N> inv_freq = load<N>(frequencies + pair);
        for (u32 i = 0; i < N; i++) rotate_pair(first.at[i], second.at[i], position, inv_freq.at[i], magnitude);
      }
      first = first * factor, second = second * factor;
      if (is_cached) store_in_cache(slot, low, first), store_in_cache(slot, high, second);
      else store(row + start + low, first), store(row + start + high, second);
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

// QkSquares: output[t] = (query_scale * sum(q^2), key_scale * sum(k^2)), where row t of qkv starts with q and then k.
// The grid is (tokens, 2), and a block takes one sum.
extern "C" __global__ void qk_squares(const float* qkv, u32 width, u32 queries, u32 keys, float query_scale,
                                      float key_scale, float* output) {
  pdl_launch_and_wait();
  bool is_key = blockIdx.y;
  const float* values = qkv + (u64)blockIdx.x * width + (is_key ? queries : 0);
  float squares = 0.0f;
  for (u32 i = threadIdx.x; i < (is_key ? keys : queries); i += blockDim.x) squares += values[i] * values[i];
  squares = block_reduce(squares, Add());
  if (threadIdx.x == 0) output[2 * (u64)blockIdx.x + is_key] = squares * (is_key ? key_scale : query_scale);
}
