// The chunked form of RecurrentScan, for prompts. For the tokens i and j of one chunk, and the state S before it:
//
//   G[i][j] = decay[j + 1] * ... * decay[i] for j <= i, and else 0;  g[i] = decay[0] * ... * decay[i]
//
//   Gated delta-net, by the UT transform:
//     T = (I + diag(beta) (G * K K^T below the diagonal))^-1 diag(beta), where beta = sigmoid(b)
//     U = T (V - diag(g) K S)
//   Mamba-2, by its state space duality: U = V, and each column j of G is multiplied by dt[j]
//
//   output = diag(g) Q S + (G * Q K^T) U
//   S = g[last] S + K^T diag(G[last]) U
//
// `scan_prepare.cu` works out what does not depend on S, for all chunks at once. `scan_chunks.cu` then takes S from
// chunk to chunk. Every factor of G and g is at most 1 and nothing is divided by them, so no decay is too strong.
//
// Sums and S are f32, and the operands of the products have 16 bits.
#pragma once
#include "scan.cuh"
#include "tensor_core.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

static_assert(SCAN_CHUNK == WARP, "`scan_prepare` gives each token a lane");
constexpr u32 CHUNK_STEPS = SCAN_CHUNK / 16;

// A row of shared memory is an odd multiple of 16 bytes, so that `ldmatrix` has no bank conflicts.
template <typename Row>
struct Padded : Row {
  uint4 padding;
};

// The scratch holds one of these for each key head and token.
struct alignas(16) QueryAndKey {
  half query[STATE_KEY_DIM], key[STATE_KEY_DIM];
};

// Then it holds one of these for each value head and token i. `scan_scratch` in the crate `ops` counts both.
struct alignas(16) ChunkRow {
  // Row i of G * Q K^T and then, for gated delta-net, of T.
  half matrices[1 + DELTA_RULE][SCAN_CHUNK];
  // g[i], G[last][i] and g[last].
  float since_start, until_end, whole_chunk, padding;
};

__device__ inline QueryAndKey* queries_and_keys(const Scan& op, u32 key_head, u32 token) {
  return (QueryAndKey*)op.scratch + (u64)key_head * op.tokens + token;
}

__device__ inline ChunkRow* chunk_rows(const Scan& op, u32 head, u32 token) {
  return (ChunkRow*)queries_and_keys(op, op.key_heads, 0) + (u64)head * op.tokens + token;
}

// Gated delta-net's operands have the model's format. Mamba-2's are always bf16: nothing bounds its keys or its state,
// which can outgrow f16.
__device__ inline u32 operand_pair(float low, float high) {
  if (DELTA_RULE) return narrow_pair(low, high);
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline void operand_mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
  if (DELTA_RULE) return mma(sums, a, b0, b1);
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The row and the column at which this lane points `ldmatrix`, within a 16 x 16 operand.
struct Corner {
  u32 row, column;
};

// For a left operand, or with `.trans` for a right one whose rows are its depth.
__device__ inline Corner down_first() { return {threadIdx.x % 16, threadIdx.x / 16 % 2 * 8}; }

// For a right operand that is stored transposed.
__device__ inline Corner across_first() {
  return {threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2 * 8};
}

// 16 x 16 sums, spread over a warp. at[n][i] is row quad + 8 * (i / 2), column 8 * n + 2 * pair + i % 2.
struct Tile {
  float at[2][4];

  __device__ void add_product(uint4 left, uint4 right) {
    operand_mma(at[0], left, right.x, right.y);
    operand_mma(at[1], left, right.z, right.w);
  }

  // Sums are laid out as a left operand is, so one product feeds the next without leaving the registers.
  __device__ uint4 rounded() const {
    return {operand_pair(at[0][0], at[0][1]), operand_pair(at[0][2], at[0][3]), operand_pair(at[1][0], at[1][1]),
            operand_pair(at[1][2], at[1][3])};
  }

  // Calls `visit(upper, lower, column)` with this lane's two sums of each of its four columns.
  template <typename Visit>
  __device__ void for_each_column(Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      visit(at[i / 2][i % 2], at[i / 2][2 + i % 2], i / 2 * 8 + threadIdx.x % QUAD * 2 + i % 2);
  }

  // Calls `visit(two sums, is_lower, column)` with this lane's pairs of adjacent sums.
  template <typename Visit>
  __device__ void for_each_pair(Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      float* sums = &at[i / 2][i % 2 * 2];
      Vec<float, 2> both = {sums[0], sums[1]};
      visit(both, i % 2, i / 2 * 8 + threadIdx.x % QUAD * 2);
      sums[0] = both.at[0], sums[1] = both.at[1];
    }
  }
};

}  // namespace scan

#endif
