// The part of RecurrentScan's chunked form that does not depend on the state. `scan_chunk.cuh` has the formula.
//
// Shapes: it fills the scratch with a QueryAndKey for each key head and token, and a ChunkRow for each value head
// and token.
// Tiling: a block of four warps takes one chunk of one key head, and multiplies Q K^T and K K^T on tensor cores. Then a
// warp takes one value head at a time, and a lane one column of its matrices. T comes from forward substitution in f32,
// which stays stable when keys are nearly equal, as a series in the powers of K K^T does not.
#include "scan_chunk.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

constexpr u32 PREPARE_WARPS = SCAN_CHUNK * QUAD / WARP;

struct Products {
  Padded<QueryAndKey> tokens[SCAN_CHUNK];
  // Q K^T and K K^T. The padding keeps the sums' stores free of bank conflicts.
  alignas(16) float with_keys[2][SCAN_CHUNK][SCAN_CHUNK + 8];
};

// Four lanes scale one query or key, and round it into both targets. Past the end of the chunk it is zero.
__device__ inline void round_vector(const float* source, bool is_query, bool exists, half* in_shared,
                                    half* in_scratch) {
  u32 first = threadIdx.x % QUAD * 4;
  Vec<float, 4> values[KEY_STEPS];
  float squares = 0.0f;
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++) {
    values[step] = exists ? load<4>(source + 16 * step + first) : Vec<float, 4>{};
    squares += sum_of_squares(values[step]);
  }
  float scale = length_scale(squares, is_query);
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++) {
    Vec<float, 4> scaled = values[step] * scale;
    u64 bits = operand_pair(scaled.at[0], scaled.at[1]) | (u64)operand_pair(scaled.at[2], scaled.at[3]) << 32;
    *(u64*)(in_shared + 16 * step + first) = bits;
    if (exists) *(u64*)(in_scratch + 16 * step + first) = bits;
  }
}

// A warp multiplies 16 queries, or 16 keys, by all keys.
__device__ inline void multiply_by_keys(Products& shared, bool of_keys, u32 first_row) {
  Corner left = down_first(), right = across_first();
  const QueryAndKey& row = shared.tokens[first_row + left.row];
  Tile sums[CHUNK_STEPS] = {};
#pragma unroll
  for (u32 depth = 0; depth < STATE_KEY_DIM; depth += 16) {
    uint4 rows = ldmatrix_x4((of_keys ? row.key : row.query) + depth + left.column);
#pragma unroll
    for (u32 j = 0; j < CHUNK_STEPS; j++)
      sums[j].add_product(rows, ldmatrix_x4(shared.tokens[16 * j + right.row].key + depth + right.column));
  }
#pragma unroll
  for (u32 j = 0; j < CHUNK_STEPS; j++)
    sums[j].for_each_pair([&](Vec<float, 2> both, u32 is_lower, u32 column) {
      store(&shared.with_keys[of_keys][first_row + threadIdx.x % WARP / QUAD + 8 * is_lower][16 * j + column], both);
    });
}

// Lane j goes down column j. T is G times what it would be without decays, so the substitution leaves them out.
__device__ inline void write_chunk_rows(const Scan& op, const Products& shared, TokenRun chunk, u32 head) {
  u32 j = threadIdx.x % WARP;
  Rates own = j < chunk.count ? op.rates_of(chunk.first + j, head) : Rates{1.0f, 0.0f};
  ChunkRow* rows = chunk_rows(op, head, chunk.first);
  float since_j = 0.0f, since_start = 0.0f, whole_chunk = 1.0f, solved[SCAN_CHUNK];
#pragma unroll
  for (u32 i = 0; i < SCAN_CHUNK; i++) {
    if (i >= chunk.count) break;
    float decay = __shfl_sync(ALL_LANES, own.decay, i);
    whole_chunk *= decay;
    since_start = i == j ? whole_chunk : since_start;
    since_j = i != j ? since_j * decay : DELTA_RULE ? 1.0f : own.update;
    rows[i].matrices[0][j] = operand_pair(since_j * shared.with_keys[0][i][j], 0.0f);
    if constexpr (DELTA_RULE) {
      float sum = i == j;
#pragma unroll
      for (u32 first = 0; first < i; first += 4) {
        Vec<float, 4> products = load<4>(&shared.with_keys[1][i][first]);
#pragma unroll
        for (u32 m = 0; m < 4; m++)
          if (first + m < i) sum -= products.at[m] * solved[first + m];
      }
      solved[i] = sum * __shfl_sync(ALL_LANES, own.update, i);
      rows[i].matrices[DELTA_RULE][j] = operand_pair(since_j * solved[i], 0.0f);
    }
  }
  if (j < chunk.count) store(&rows[j].since_start, Vec<float, 4>{since_start, since_j, whole_chunk, 0.0f});
}

extern "C" __global__ void __launch_bounds__(PREPARE_WARPS * WARP) scan_prepare(Scan op) {
  __shared__ Products shared;
  pdl_launch_and_wait();
  TokenRun chunk = op.batch.chunk(blockIdx.x);
  if (chunk.count == 0) return;
  u32 key_head = blockIdx.y, warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / QUAD;

  // Half a warp takes every other token, whose rows are in different banks.
  u32 i = 8 * warp + quad % 4 * 2 + quad / 4, token = chunk.first + i;
  QueryAndKey* rounded = queries_and_keys(op, key_head, token);
  round_vector(op.query(token, key_head), true, i < chunk.count, shared.tokens[i].query, rounded->query);
  round_vector(op.key(token, key_head), false, i < chunk.count, shared.tokens[i].key, rounded->key);
  __syncthreads();

  bool of_keys = warp >= CHUNK_STEPS;
  if (DELTA_RULE || !of_keys) multiply_by_keys(shared, of_keys, warp % CHUNK_STEPS * 16);
  __syncthreads();

#pragma unroll 1
  for (u32 member = warp; member < op.group; member += PREPARE_WARPS)
    write_chunk_rows(op, shared, chunk, key_head * op.group + member);
}

}  // namespace scan

#endif
