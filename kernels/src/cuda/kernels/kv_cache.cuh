// One layer's paged cache, indexed by block, KV head, key or value, token and dimension.
#pragma once
#include "common.cuh"

// `launch.rs` has the same layout.
struct KvCache {
  half* blocks;
  const u32* positions;
  const u32* table_starts;
  const u32* tables;
  u32 kv_heads;
  u32 head_dim;

  // The key at `position` of the sequence that `token` belongs to.
  __device__ half* key(u32 token, u32 position, u32 kv_head) const {
    u64 block = tables[table_starts[token] + position / BLOCK_TOKENS];
    return blocks + ((block * kv_heads + kv_head) * 2 * BLOCK_TOKENS + position % BLOCK_TOKENS) * head_dim;
  }

  __device__ half* value_of(half* key) const { return key + BLOCK_TOKENS * head_dim; }
};
