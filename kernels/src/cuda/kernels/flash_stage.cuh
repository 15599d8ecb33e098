// Some keys and values of the paged KV cache in shared memory: how they get there, and how `mma` reads them.
#pragma once
#include "attention.cuh"
#include "tensor_core.cuh"

// The elements of the cache in 16 bytes.
constexpr u32 CHUNK = 16 / sizeof(cached);

// The B operands of two `mma`s, from the 16 keys x 16 dimensions at `corner`. For K, each has 8 of the keys. For V,
// each has 8 of the dimensions.
__device__ inline uint4 key_operands(const half* corner, u32 pitch, u32 lane) {
  return ldmatrix_x4(corner + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2 * 8);
}

__device__ inline uint4 value_operands(const half* corner, u32 pitch, u32 lane) {
  return ldmatrix_x4_trans(corner + lane % 16 * pitch + lane / 16 * 8);
}

__device__ inline uint4 widen_matrices(uint2 m) {
  return {widen_odd_bytes(m.x << 8, 1), widen_odd_bytes(m.y << 8, 1), widen_odd_bytes(m.x, 1), widen_odd_bytes(m.y, 1)};
}

__device__ inline uint4 key_operands(const fp8* corner, u32 pitch, u32 lane) {
  uint4 m = widen_matrices(ldmatrix_x2(corner + lane % 16 * pitch, false));
  return {m.x, m.z, m.y, m.w};
}

__device__ inline uint4 value_operands(const fp8* corner, u32 pitch, u32 lane) {
  return widen_matrices(ldmatrix_x2(corner + lane % 16 * pitch, true));
}

template <u32 DIM, bool IS_LATENT, u32 KEYS>
struct FlashStage {
  // Rows are padded by 16 bytes, so that the eight rows of an `ldmatrix` are in different banks.
  static constexpr u32 PITCH = DIM + CHUNK;
  // The keys, and then the values. Latent keys are their own values.
  static constexpr u32 PARTS = IS_LATENT ? 1 : 2;
  cached parts[PARTS][KEYS][PITCH];

  __device__ uint4 keys_at(u32 key, u32 dim) const {
    return key_operands(&parts[0][key][dim], PITCH, threadIdx.x % WARP);
  }

  __device__ uint4 values_at(u32 key, u32 dim) const {
    return value_operands(&parts[PARTS - 1][key][dim], PITCH, threadIdx.x % WARP);
  }

  // Starts copying the first KEYS of `keys`. Cache slots past the end may hold NaN, so they become zeros.
  template <u32 THREADS, u32 UNROLL>
  __device__ __forceinline__ void fetch(const KvCache& cache, const u32* table, u32 kv_head, Keys keys) {
    constexpr u32 ROW_CHUNKS = DIM / CHUNK, ITEMS = BLOCK_TOKENS * ROW_CHUNKS;
    if (keys.begin < keys.end) {
#pragma unroll
      for (u32 first = 0; first < KEYS; first += BLOCK_TOKENS) {
        u32 position = min(keys.begin + first, keys.end - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
        cached* block = cache.key(table, position, kv_head);
#pragma unroll UNROLL
        for (u32 done = 0; done < ITEMS; done += THREADS) {
          u32 item = done + threadIdx.x % THREADS, row = first + item / ROW_CHUNKS, dim = item % ROW_CHUNKS * CHUNK;
          if (item >= ITEMS) break;
#pragma unroll
          for (u32 part = 0; part < PARTS; part++)
            cp_async(&parts[part][row][dim], block + (part * ITEMS + item) * CHUNK, keys.begin + row < keys.end);
        }
      }
    }
    cp_async_commit();
  }
};
