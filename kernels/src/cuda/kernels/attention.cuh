// The arguments that all attention kernels share.
#pragma once
#include "kv_cache.cuh"

constexpr float LOG2_E = 1.44269504f;

// The key positions from `begin` up to, but not including, `end`.
struct Keys {
  u32 begin, end;
};

// `attention.rs` has the same layout.
struct Attention {
  KvCache cache;
  const float* qkv;          // [tokens][qkv_width]. Each row starts with its queries.
  const float* gates;        // The first row's gates, within `qkv`. Null if the output has none.
  half* output;              // [tokens][heads][value_dim]
  float* partials;           // [slots][heads][value_dim + 8]: the partial results of split-KV.
  const u32* key_counts;     // [tokens]. Null if attention is causal.
  const u32* buckets;        // [2 * max_distance + 1]. Null if there is no relative position bias.
  const half* bias_weights;  // [buckets][heads]
  const half* sinks;         // [heads]. May be null.
  u32 max_distance, qkv_width, heads, value_dim;
  u32 group;       // The query heads for each KV head.
  u32 tile_heads;  // Those of them that one block of a flash kernel takes. It divides `group`.
  u32 window;      // Keys that are so far away are hidden. The largest u32 if there is no sliding window.
  float scale, output_scale;
  float soft_cap;  // Zero for none.

  __device__ const float* query(u32 token, u32 head) const {
    return qkv + (u64)token * qkv_width + head * cache.head_dim;
  }

  __device__ half* result(u32 token, u32 head) const { return output + ((u64)token * heads + head) * value_dim; }

  // Multiplies some of a head's outputs, from `dim` on, by the sigmoids of their gates.
  template <u32 N>
  __device__ Vec<float, N> gated(Vec<float, N> values, u32 token, u32 head, u32 dim) const {
    Vec<float, N> own = load<N>(gates + (u64)token * qkv_width + head * value_dim + dim);
    for (u32 i = 0; i < N; i++) values.at[i] = __fdividef(values.at[i], 1.0f + __expf(-own.at[i]));
    return values;
  }

  // The scaled score of a head's sink.
  __device__ float sink(u32 head) const { return sinks ? widen(sinks[head]) : minus_infinity(); }

  __device__ Keys visible_to(u32 token) const {
    u32 position = cache.position(token), begin = position + 1 - min(position + 1, window);
    if (!key_counts) return {begin, position + 1};
    u32 count = __ldg(key_counts + token);
    return {begin, min(count, position + min(window, count))};
  }

  // What the score of a key gains, for a query at `position`.
  __device__ float position_bias(u32 position, u32 key, u32 head) const {
    u32 place = min(max(key + max_distance, position) - position, 2 * max_distance);
    return widen(bias_weights[buckets[place] * heads + head]);
  }
};

// cap * tanh(score / cap). A softmax needs only a small absolute error, so this saves the work of `accurate_tanh`.
__device__ inline float capped_score(float score, float cap) {
  return cap - __fdividef(2.0f * cap, 1.0f + __expf(score * __fdividef(2.0f, cap)));
}
