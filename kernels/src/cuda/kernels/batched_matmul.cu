// BatchedMatMul on tensor cores: output[t][h] = input[t][h] . weights[h]^T, accumulated in f32.
//
// Shapes: input is [tokens][heads][depth], with a depth of at most MAX_HEAD_DIM. weights is [heads][width][depth], and
// output is [tokens][heads][output_pitch], of which the first `width` are written.
// Tiling: the grid is (parts of 32 rows of a head's weights, heads, runs of `block_tokens` tokens). A block copies its
// weights to shared memory, so a decode step reads them once. Each warp then takes 16 tokens at a time, whose inputs go
// from global memory straight into `mma`. A thread loads 8 adjacent depths of both sides, which are other depths than
// `mma` expects, but a dot product is the same if both of its sides are permuted alike.
#if LATENT_ATTENTION
#include "tensor_core.cuh"
#include "vector.cuh"

// `latent.rs` has the same layout.
struct BatchedMatMul {
  static constexpr u32 ROWS = 32, THREADS = 128;
  // The padding puts the two rows that a quarter of a warp reads in different banks.
  typedef half Staged[ROWS][MAX_HEAD_DIM + 32];

  const half *input, *weights;
  F32OrHalf output;
  u32 tokens, heads, depth, width, output_pitch, block_tokens;

  // Eight values of a row from `column` on, with zeros past its end.
  template <bool IS_ALIGNED, bool IS_CONSTANT>
  __device__ uint4 eight(const half* row, u32 column) const {
    const uint4* all = (const uint4*)(row + column);
    if (IS_ALIGNED) return column >= depth ? uint4{} : IS_CONSTANT ? __ldg(all) : *all;
    auto one = [&](u32 i) -> u32 {
      return column + i >= depth ? 0 : IS_CONSTANT ? __ldg(row + column + i) : row[column + i];
    };
    return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
  }

  // No kernel writes the weights, so this may come before `pdl_wait`. Loads go in batches, to hide their latency.
  template <bool IS_ALIGNED>
  __device__ void stage_weights(Staged& staged) const {
    constexpr u32 LANES = 8, BATCH = IS_ALIGNED ? 8 : 1, PASSES = ROWS * LANES / THREADS;
    const half* matrix = weights + (u64)blockIdx.y * width * depth;
    for (u32 first = threadIdx.x % LANES * 8; first < divide_up(depth, 32) * 32; first += BATCH * LANES * 8) {
      uint4 loaded[PASSES][BATCH];
#pragma unroll
      for (u32 i = 0; i < PASSES * BATCH; i++) {
        u32 row = min(blockIdx.x * ROWS + (i / BATCH * THREADS + threadIdx.x) / LANES, width - 1);
        u32 column = first + i % BATCH * LANES * 8;
        loaded[i / BATCH][i % BATCH] = eight<IS_ALIGNED, true>(matrix + (u64)row * depth, column);
      }
#pragma unroll
      for (u32 i = 0; i < PASSES * BATCH; i++)
        *(uint4*)&staged[(i / BATCH * THREADS + threadIdx.x) / LANES][first + i % BATCH * LANES * 8] =
            loaded[i / BATCH][i % BATCH];
    }
  }

  template <bool IS_ALIGNED>
  __device__ void multiply(const Staged& staged, u32 first_token) const {
    constexpr u32 BATCH = IS_ALIGNED ? 4 : 1;
    u32 quad = threadIdx.x % WARP / 4, pair = threadIdx.x % 4, own[2] = {first_token + quad, first_token + quad + 8};
    float sums[ROWS / 8][4] = {};
    for (u32 first = 0; first < depth; first += 32 * BATCH) {
      uint4 inputs[BATCH][2] = {};
#pragma unroll
      for (u32 i = 0; i < 2 * BATCH; i++) {
        const half* row = input + ((u64)own[i % 2] * heads + blockIdx.y) * depth;
        if (own[i % 2] < tokens) inputs[i / 2][i % 2] = eight<IS_ALIGNED, false>(row, first + i / 2 * 32 + pair * 8);
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if (first + 32 * i >= depth) break;
        uint4 upper = inputs[i][0], lower = inputs[i][1];
#pragma unroll
        for (u32 part = 0; part < ROWS / 8; part++) {
          // Two parts interleave their rows, so that a thread gets 4 adjacent columns of the output.
          u32 row = part / 2 * 16 + quad / 2 * 4 + part % 2 * 2 + quad % 2;
          uint4 by = *(const uint4*)&staged[row][first + 32 * i + pair * 8];
          mma(sums[part], {upper.x, lower.x, upper.y, lower.y}, by.x, by.y);
          mma(sums[part], {upper.z, lower.z, upper.w, lower.w}, by.z, by.w);
        }
      }
    }
#pragma unroll
    for (u32 i = 0; i < ROWS / 8; i++) {
      const float *low = &sums[i / 2 * 2][i % 2 * 2], *high = &sums[i / 2 * 2 + 1][i % 2 * 2];
      Vec<float, 4> four = {low[0], low[1], high[0], high[1]};
      u32 column = blockIdx.x * ROWS + i / 2 * 16 + pair * 4;
      u64 at = ((u64)own[i % 2] * heads + blockIdx.y) * output_pitch + column;
      if (own[i % 2] >= tokens || column >= width) continue;
      if (IS_ALIGNED) output.write(at, four);
#pragma unroll
      for (u32 j = 0; j < 4; j++)
        if (!IS_ALIGNED && column + j < width) output.write(at + j, Vec<float, 1>{four.at[j]});
    }
  }

  template <bool IS_ALIGNED>
  __device__ void run(Staged& staged) const {
    stage_weights<IS_ALIGNED>(staged);
    __syncthreads();
    pdl_wait();
    u32 start = blockIdx.z * block_tokens, end = min(start + block_tokens, tokens);
    for (u32 token = start + threadIdx.x / WARP * 16; token < end; token += THREADS / WARP * 16)
      multiply<IS_ALIGNED>(staged, token);
  }
};

extern "C" __global__ void __launch_bounds__(BatchedMatMul::THREADS) batched_matmul(BatchedMatMul op) {
  pdl_launch_dependents();
  __shared__ __align__(16) BatchedMatMul::Staged staged;
  bool is_aligned = op.depth % 8 == 0 && ((u64)op.input | (u64)op.weights) % 16 == 0 &&
                    can_vectorize(op.width | op.output_pitch, op.output.address());
  is_aligned ? op.run<true>(staged) : op.run<false>(staged);
}
#endif
