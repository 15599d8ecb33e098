// Embedding: looks tokens up in this rank's slice of a vocabulary-parallel embedding.
//
//   output[t] = scale * table[tokens[t] - first_token], or zeros if another rank holds that token
//
// With `accumulates` it is added to the output, for the embeddings of positions and token types.
//
// If `sampled` is given, a token may be FUTURE_TOKEN + row. It stands for the token that the previous step sampled in
// that row, which the host has not seen yet.
//
// Shapes: tokens is u32 [tokens]. table is [rows][width], 16-bit or int8. output is f32 or 16-bit [tokens][width].
// Tiling: a block of 256 threads takes one token. A thread takes 4 adjacent columns at a time: 1 if the rows are not
// aligned, and 8 from an int8 table.
#include "draws.cuh"
#include "packed.cuh"
#include "vector.cuh"

struct EmbeddingOutput {
  F32OrHalf buffer;
  u32 accumulates;

  template <u32 N>
  __device__ void write(u64 index, Vec<float, N> values) const {
    buffer.write(index, accumulates ? buffer.read<N>(index) + values : values);
  }
};

template <u32 N>
__device__ inline void widen_row(const half* row, u32 width, float scale, EmbeddingOutput output) {
  for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N)
    output.write((u64)blockIdx.x * width + i, row ? load<N>(row + i) * scale : Vec<float, N>{});
}

__device__ inline void unpack_row(PackedWeights<Int8> table, u32 row, float scale, EmbeddingOutput output) {
  for (u32 column = threadIdx.x * 8; column < table.depth; column += blockDim.x * 8) {
    uint4 pairs = table.decode(table.fetch(row / 4 * 4, column), row % 4);
    u32 words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      Vec<float, 1> value = {widen((half)(words[i / 2] >> i % 2 * 16)) * scale};
      output.write((u64)blockIdx.x * table.depth + column + i, value);
    }
  }
}

extern "C" __global__ void embed(const u32* tokens, GatheredSamples sampled, Weights table, u32 first_token,
                                 float scale, u32 accumulates, F32OrHalf buffer) {
  pdl_launch_and_wait();
  EmbeddingOutput output = {buffer, accumulates};
  u32 token = tokens[blockIdx.x];
  if (sampled.results && token >= FUTURE_TOKEN) token = sampled.winner(token - FUTURE_TOKEN).token;
  // For a token of a lower rank the subtraction wraps around, so one comparison checks both ends.
  u32 index = token - first_token, width = table.depth;
  if (HAS_INT8 && table.group_shift && index < table.rows) return unpack_row({table}, index, scale, output);
  const half* row = index < table.rows ? (const half*)table.start + (u64)index * width : nullptr;
  if (can_vectorize(width, row, buffer.address())) widen_row<4>(row, width, scale, output);
  else widen_row<1>(row, width, scale, output);
}
