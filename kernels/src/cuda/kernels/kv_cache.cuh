// One layer's paged KV cache. Its layout is [block][KV head][key or value][token in the block][dimension].
// A latent cache has only keys, whose first dimensions are the values.
#pragma once
#include "fp8.cuh"
#include "vector.cuh"

#if FP8_CACHE
typedef fp8 cached;
#else
typedef half cached;
#endif

// Where a dimension is stored within a key or value. `ldmatrix` moves 16 bits at a time, so in FP8 dimensions d and
// d + 8 are stored side by side. Each lane then gets the ones that `mma` expects.
__device__ inline u32 dim_offset(u32 dim) { return FP8_CACHE ? dim / 16 * 16 + dim % 8 * 2 + dim / 8 % 2 : dim; }

template <u32 N>
__device__ inline void store_in_cache(half* slot, u32 dim, Vec<float, N> values) {
  store(slot + dim, values);
}

template <u32 N>
__device__ inline void store_in_cache(fp8* slot, u32 dim, Vec<float, N> values) {
  for (u32 i = 0; i < N; i++) slot[dim_offset(dim + i)] = narrow_to_fp8(values.at[i]);
}

// `launch.rs` has the same layout.
struct KvCache {
  cached* blocks;           // This layer's page of the first block.
  const u32* positions;     // [tokens]
  const u32* table_starts;  // [tokens]: where the block table of each token's sequence starts in `tables`.
  const u32* tables;
  u32 kv_heads;
  u32 head_dim;
  u32 block_pitch, head_pitch;  // The elements from one block to the next, and from one KV head to the next.

  // No kernel writes the positions and block tables, so they may be read before `pdl_wait`.
  __device__ u32 position(u32 token) const { return __ldg(positions + token); }
  __device__ const u32* table(u32 token) const { return tables + __ldg(table_starts + token); }

  __device__ cached* key(const u32* table, u32 position, u32 kv_head) const {
    u64 block = __ldg(table + position / BLOCK_TOKENS);
    return blocks + block * block_pitch + (kv_head * head_pitch + position % BLOCK_TOKENS * head_dim);
  }

  __device__ cached* value_of(cached* key) const { return key + (head_pitch - BLOCK_TOKENS * head_dim); }
};
