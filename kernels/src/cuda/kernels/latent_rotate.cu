// LatentRopeAndCache: writes each token's key into a latent cache, and splits its queries.
//
//   cached key = [RMSNorm(keys[:latent_dim]), RoPE(keys[latent_dim:])]
//   unrotated = queries[:nope_dim]        absorbed[latent_dim:] = RoPE(queries[nope_dim:]), for each head
//
// Shapes: queries is f32 [tokens][heads][nope_dim + rope_dim], and unrotated is [tokens][heads][nope_dim]. With
// head_dim = latent_dim + rope_dim, keys is f32 [tokens][head_dim], and absorbed is f32 [tokens][heads][head_dim].
// Tiling: the grid is (tokens, 1 + blocks that cover the heads). The first block of a token takes its key, and in the
// others a warp takes one head. A thread takes one dimension, or one pair, at a time.
#if LATENT_ATTENTION
#include "kv_cache.cuh"
#include "rms.cuh"
#include "rope.cuh"

// `latent.rs` has the same layout.
struct LatentRopeAndCache {
  KvCache cache;
  const float *queries, *keys, *frequencies;
  half* unrotated;
  float* absorbed;
  RmsNorm norm;
  float magnitude;
  u32 heads, nope_dim, latent_dim, is_interleaved;

  __device__ u32 rope_dim() const { return cache.head_dim - latent_dim; }

  // Calls `write(dimension, value)` with the rotated `source`. The work is shared by `threads` adjacent threads.
  template <typename Write>
  __device__ void rope(const float* source, u32 threads, Write write) const {
    for (u32 pairs = rope_dim() / 2, pair = threadIdx.x % threads; pair < pairs; pair += threads) {
      u32 low = is_interleaved ? 2 * pair : pair, high = low + (is_interleaved ? 1 : pairs);
      float first = source[low], second = source[high];
      rotate_pair(first, second, cache.position(blockIdx.x), frequencies[pair], magnitude);
      write(low, first), write(high, second);
    }
  }

  __device__ void cache_key(u32 token) const {
    const float* key = keys + (u64)token * cache.head_dim;
    cached* slot = cache.key(cache.table(token), cache.position(token), 0);
    float squares = 0.0f;
    for (u32 dim = threadIdx.x; dim < latent_dim; dim += blockDim.x) squares += key[dim] * key[dim];
    float scale = norm.scale(block_reduce(squares, Add()), latent_dim);
    for (u32 dim = threadIdx.x; dim < latent_dim; dim += blockDim.x)
      store_in_cache(slot, dim, norm.apply(load<1>(key + dim), scale, dim));
    rope(key + latent_dim, blockDim.x,
         [&](u32 dim, float value) { store_in_cache(slot, latent_dim + dim, Vec<float, 1>{value}); });
  }

  __device__ void split_query(u32 token, u32 head) const {
    u64 index = (u64)token * heads + head;
    const float* query = queries + index * (nope_dim + rope_dim());
    half* start = unrotated + index * nope_dim;
    float* end = absorbed + index * cache.head_dim + latent_dim;
    for (u32 dim = threadIdx.x % WARP; dim < nope_dim; dim += WARP) start[dim] = narrow(query[dim]);
    rope(query + nope_dim, WARP, [&](u32 dim, float value) { end[dim] = value; });
  }
};

extern "C" __global__ void latent_rotate(LatentRopeAndCache op) {
  pdl_launch_and_wait();
  if (blockIdx.y == 0) return op.cache_key(blockIdx.x);
  u32 head = ((blockIdx.y - 1) * blockDim.x + threadIdx.x) / WARP;
  if (head < op.heads) op.split_query(blockIdx.x, head);
}
#endif
