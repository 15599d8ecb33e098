// Pool: one vector for each sequence, from the hidden states of its tokens.
//
//   output[s][i] = the mean, or the largest, of hidden[t][i] for t in ranges[s]
//
// Shapes: hidden is 16-bit [tokens][width]. ranges is u32 [sequences][2]. output is f32 or 16-bit [sequences][width].
// Tiling: the grid is (sequences, width / 256). A thread walks down one column, so a warp reads adjacent values.
#include "vector.cuh"

extern "C" __global__ void pool(const half* hidden, u32 width, const u32* ranges, u32 takes_max, F32OrHalf output) {
  pdl_launch_and_wait();
  u32 column = blockIdx.y * blockDim.x + threadIdx.x, start = ranges[2 * blockIdx.x], end = ranges[2 * blockIdx.x + 1];
  if (column >= width) return;
  float sum = 0.0f, max = minus_infinity();
  for (u32 token = start; token < end; token++) {
    float value = widen(hidden[(u64)token * width + column]);
    sum += value, max = fmaxf(max, value);
  }
  output.write((u64)blockIdx.x * width + column, Vec<float, 1>{takes_max ? max : sum / (end - start)});
}
