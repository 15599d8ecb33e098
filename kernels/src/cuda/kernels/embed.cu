#include "common.cuh"

// A block per token.
extern "C" __global__ void embed(const u32* tokens, const half* table, u32 first_token, u32 rows, u32 width,
                                 float* output) {
  // A token of an earlier rank wraps round, and so is out of range too.
  u32 row = tokens[blockIdx.x] - first_token;
  output += (u64)blockIdx.x * width;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x)
    output[i] = row < rows ? widen(table[(u64)row * width + i]) : 0.0f;
}
