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
  const float* qkv;  // [tokens][heads + 2 * kv_heads][head_dim]. Only the queries are read.
  half* output;      // [tokens][heads][head_dim]
  float* partials;   // [slots][heads][head_dim + 8]: the partial results of split-KV.
  u32 heads;
  u32 window;  // How many keys a query sees, its own included. The largest u32 if there is no sliding window.
  float scale, output_scale;

  // The query heads for each KV head.
  __device__ u32 group() const { return heads / cache.kv_heads; }

  __device__ const float* query(u32 token, u32 head) const {
    return qkv + ((u64)token * (heads + 2 * cache.kv_heads) + head) * cache.head_dim;
  }

  __device__ half* result(u32 token, u32 head) const { return output + ((u64)token * heads + head) * cache.head_dim; }

  __device__ Keys visible_to(u32 token) const {
    u32 end = cache.position(token) + 1;
    return {end - min(end, window), end};
  }
};
