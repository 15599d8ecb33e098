// Sum: the reduction of an all-reduce through host memory.
//
//   output[i] = parts[0][i] + ... + parts[rows - 1][i], in that order, in f32
//
// Shapes: parts is [rows][width] and output is [width]. Both are f32, or both 16-bit.
// Tiling: a thread takes one column, in blocks of 256.
#include "vector.cuh"

extern "C" __global__ void sum(F32OrHalf parts, u32 rows, u32 width, F32OrHalf output) {
  pdl_launch_and_wait();
  u64 column = (u64)blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= width) return;
  Vec<float, 1> total = parts.read<1>(column);
  for (u32 row = 1; row < rows; row++) total = total + parts.read<1>((u64)row * width + column);
  output.write(column, total);
}
