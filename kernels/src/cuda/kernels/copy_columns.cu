// CopyColumns: gathers rows into some columns of a wider tensor.
//
//   output[t][first_column + i] = input[rows[t]][i], or input[t][i] if `rows` is null
//
// Shapes: input is [any][width], and output [tokens][output_width]. Each is f32 or 16-bit. rows is u32 [tokens].
// Tiling: the grid is (tokens, width / 256), and a thread takes one value.
#include "vector.cuh"

extern "C" __global__ void copy_columns(F32OrHalf input, u32 width, const u32* rows, F32OrHalf output, u32 output_width,
                                        u32 first_column) {
  pdl_launch_and_wait();
  u32 token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  u64 row = rows ? rows[token] : token;
  output.write((u64)token * output_width + first_column + column, input.read<1>(row * width + column));
}
