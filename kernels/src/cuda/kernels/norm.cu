#include "common.cuh"

// A block per output row. `update` and `rows` may be null.
extern "C" __global__ void rms_norm(float* residual, const float* update, const u32* rows, const half* weight,
                                    u32 width, float epsilon, half* output) {
  u64 start = (u64)(rows ? rows[blockIdx.x] : blockIdx.x) * width;
  float squares = 0.0f;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    float value = residual[start + i];
    if (update) residual[start + i] = value += update[start + i];
    squares += value * value;
  }
  float scale = rsqrtf(block_reduce(squares, Add()) / width + epsilon);
  output += (u64)blockIdx.x * width;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x)
    output[i] = narrow(residual[start + i] * scale * widen(weight[i]));
}
