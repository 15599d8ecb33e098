#include "common.cuh"

// The grid's x is the row, and its y covers the columns.
extern "C" __global__ void activate(const float* gate_up, u32 width, half* output) {
  u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const float* row = gate_up + (u64)blockIdx.x * 2 * width;
  float gate = row[column], up = row[width + column];
  output[(u64)blockIdx.x * width + column] = narrow(gate / (1.0f + __expf(-gate)) * up);
}
