// The arguments that all attention kernels share.
#pragma once
#include "kv_cache.cuh"

// The key positions from `begin` up to, but not including, `end`.
struct Keys {
  u32 begin, end;
};

// `attention.rs` has the same layout.
struct Attention {
  KvCache cache;
  const float* qkv;  // [tokens][qkv_width]. Each row starts with its queries, which are all that is read.
  half* output;      // [tokens][heads][head_dim]
  float* partials;   // [slots][heads][head_dim + 8]: the partial results of split-KV.
  const u32* key_counts;     // [tokens]. Null if attention is causal.
  const u32* buckets;        // [2 * max_distance + 1]. Null if there is no relative position bias.
  const half* bias_weights;  // [buckets][heads]
  u32 max_distance, qkv_width, heads;
  u32 window;  // Keys that are so far away are hidden. The largest u32 if there is no sliding window.
  float scale, output_scale;

  // The query heads for each KV head.
  __device__ u32 group() const { return heads / cache.kv_heads; }

  __device__ const float* query(u32 token, u32 head) const {
    return qkv + (u64)token * qkv_width + head * cache.head_dim;
  }

  __device__ half* result(u32 token, u32 head) const { return output + ((u64)token * heads + head) * cache.head_dim; }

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
