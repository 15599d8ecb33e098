#include "kv_cache.cuh"

// The hardware's sine is accurate only near zero, so whole turns are taken off first, with 2 pi in two parts.
__device__ inline float within_one_turn(float angle) {
  float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// A block per token. A thread takes dimension i of a head together with its partner, half a head away.
extern "C" __global__ void rotate(float* qkv, const float* frequencies, KvCache cache, u32 heads) {
  u32 token = blockIdx.x, position = cache.positions[token], pairs = cache.head_dim / 2;
  qkv += (u64)token * (heads + 2 * cache.kv_heads) * cache.head_dim;
  for (u32 item = threadIdx.x; item < (heads + cache.kv_heads) * pairs; item += blockDim.x) {
    u32 head = item / pairs, i = item % pairs;
    float* source = qkv + head * cache.head_dim;
    float angle = within_one_turn(__fmul_rn(position, frequencies[i]));
    float sine = __sinf(angle), cosine = __cosf(angle);
    float first = source[i] * cosine - source[i + pairs] * sine;
    float second = source[i + pairs] * cosine + source[i] * sine;
    if (head < heads) {
      source[i] = first;
      source[i + pairs] = second;
    } else {
      half* key = cache.key(token, position, head - heads);
      key[i] = narrow(first);
      key[i + pairs] = narrow(second);
      const float* value = source + cache.kv_heads * cache.head_dim;
      cache.value_of(key)[i] = narrow(value[i]);
      cache.value_of(key)[i + pairs] = narrow(value[i + pairs]);
    }
  }
}
