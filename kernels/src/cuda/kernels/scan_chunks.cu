// Takes a prompt's state from chunk to chunk, and writes the outputs. `scan_chunk.cuh` has the formula.
//
// Shapes: it reads the scratch that `scan_prepare.cu` filled, and the values in qkv.
// Tiling: the columns of S do not affect each other. A warp keeps 16 of them in its f32 sums for the whole prompt, and
// works on the transposed formula, where S, U and the output are left operands or sums and so stay in registers. A
// block of up to four warps takes one head of one prompt, and loads the next chunk by `cp.async` while it multiplies.
#include "scan_chunk.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

constexpr u32 BLOCK_COLUMNS = 16 * SCAN_WARPS;

struct alignas(16) Values {
  float at[BLOCK_COLUMNS];
};

// `recurrent_variant.rs` has the size of this.
struct Stage {
  Padded<QueryAndKey> tokens[SCAN_CHUNK];
  ChunkRow rows[SCAN_CHUNK];
  Padded<Values> values[SCAN_CHUNK];
};
static_assert(2 * sizeof(Stage) == SCAN_SHARED_BYTES);

// Starts to copy `count` rows that are `stride` bytes apart. The rest of the chunk becomes zeros, which change nothing.
template <typename Row, typename Target>
__device__ inline void copy_rows(Target (&target)[SCAN_CHUNK], const Row* source, u32 stride, u32 count) {
  constexpr u32 PIECES = sizeof(Row) / 16, THREADS = SCAN_WARPS * WARP;
#pragma unroll 8
  for (u32 first = 0; first < SCAN_CHUNK * PIECES; first += THREADS) {
    u32 row = (first + threadIdx.x) / PIECES, piece = (first + threadIdx.x) % PIECES;
    const char* from = (const char*)source + (row < count ? row * stride + 16 * piece : 0);
    if (first + THREADS <= SCAN_CHUNK * PIECES || row < SCAN_CHUNK)
      cp_async((uint4*)&target[row] + piece, from, row < count);
  }
}

__device__ inline void start_loading(Stage& stage, const Scan& op, u32 head, u32 first, u32 count) {
  const Values* values = (const Values*)op.value(first, head) + blockIdx.z;
  copy_rows(stage.tokens, queries_and_keys(op, head / op.group, first), sizeof(QueryAndKey), count);
  copy_rows(stage.rows, chunk_rows(op, head, first), sizeof(ChunkRow), count);
  copy_rows(stage.values, values, op.channels() * sizeof(float), count);
  cp_async_commit();
}

// A tile's upper and lower rows stand for two adjacent columns of S, so that they move together. This is the first.
__device__ inline u32 column_in_block() { return threadIdx.x / QUAD * 2; }

// sums += left * M^T, for one of the lower triangular matrices of a chunk.
__device__ inline void add_triangular(Tile (&sums)[CHUNK_STEPS], const Tile (&left)[CHUNK_STEPS], const Stage& stage,
                                      u32 matrix) {
  Corner corner = across_first();
#pragma unroll
  for (u32 j = 0; j < CHUNK_STEPS; j++) {
    uint4 rounded = left[j].rounded();
#pragma unroll
    for (u32 i = j; i < CHUNK_STEPS; i++) {
      const half* row = stage.rows[16 * i + corner.row].matrices[matrix];
      sums[i].add_product(rounded, ldmatrix_x4(row + 16 * j + corner.column));
    }
  }
}

// Calls `visit(upper, lower, token)` with this lane's sums for each of its tokens.
template <typename Visit>
__device__ inline void for_each_token(Tile (&tiles)[CHUNK_STEPS], Visit visit) {
#pragma unroll
  for (u32 i = 0; i < CHUNK_STEPS; i++)
    tiles[i].for_each_column([&](float& upper, float& lower, u32 column) { visit(upper, lower, 16 * i + column); });
}

// Calls `visit(two sums, their place)` with this lane's part of the state.
template <typename Visit>
__device__ inline void for_each_stored(Tile (&state)[KEY_STEPS], float* stored, Visit visit) {
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++)
    state[step].for_each_pair([&](Vec<float, 2>& both, u32 is_lower, u32 dimension) {
      visit(both, stored + is_lower * STATE_KEY_DIM + 16 * step + dimension);
    });
}

// Advances `state` over one chunk, and gives its outputs.
__device__ inline void advance(Tile (&state)[KEY_STEPS], const Stage& stage, float skip, Tile (&outputs)[CHUNK_STEPS]) {
  auto value_of = [&](u32 token) { return load<2>(stage.values[token].at + column_in_block()); };
  Tile recalled[CHUNK_STEPS] = {}, updates[CHUNK_STEPS] = {};
  Corner across = across_first(), down = down_first();
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++) {
    uint4 rounded = state[step].rounded();
#pragma unroll
    for (u32 i = 0; i < CHUNK_STEPS; i++) {
      const QueryAndKey& token = stage.tokens[16 * i + across.row];
      if (DELTA_RULE) recalled[i].add_product(rounded, ldmatrix_x4(token.key + 16 * step + across.column));
      outputs[i].add_product(rounded, ldmatrix_x4(token.query + 16 * step + across.column));
    }
  }

  for_each_token(DELTA_RULE ? recalled : updates, [&](float& upper, float& lower, u32 token) {
    float factor = DELTA_RULE ? stage.rows[token].since_start : 0.0f;
    Vec<float, 2> value = value_of(token);
    upper = value.at[0] - factor * upper, lower = value.at[1] - factor * lower;
  });
  if (DELTA_RULE) add_triangular(updates, recalled, stage, DELTA_RULE);

  for_each_token(outputs, [&](float& upper, float& lower, u32 token) {
    upper *= stage.rows[token].since_start, lower *= stage.rows[token].since_start;
    if (!DELTA_RULE) upper += skip * value_of(token).at[0], lower += skip * value_of(token).at[1];
  });
  add_triangular(outputs, updates, stage, 0);

  for_each_token(updates, [&](float& upper, float& lower, u32 token) {
    upper *= stage.rows[token].until_end, lower *= stage.rows[token].until_end;
  });
  float decay = stage.rows[0].whole_chunk;
#pragma unroll
  for (Tile& tile : state)
    tile.for_each_column([&](float& upper, float& lower, u32) { upper *= decay, lower *= decay; });
#pragma unroll
  for (u32 j = 0; j < CHUNK_STEPS; j++) {
    uint4 rounded = updates[j].rounded();
    const half* key = stage.tokens[16 * j + down.row].key;
#pragma unroll
    for (u32 step = 0; step < KEY_STEPS; step++)
      state[step].add_product(rounded, ldmatrix_x4_trans(key + 16 * step + down.column));
  }
}

extern "C" __global__ void __launch_bounds__(SCAN_WARPS * WARP, 1) scan_chunks(Scan op) {
  extern __shared__ Stage scan_stages[];
  pdl_launch_and_wait();
  TokenRun prompt = op.batch.tokens_of(op.batch.decodes + blockIdx.x);
  if (prompt.count == 0) return;
  u32 head = blockIdx.y, column = blockIdx.z * BLOCK_COLUMNS + column_in_block();
  start_loading(scan_stages[0], op, head, prompt.first, prompt.count);

  float* stored = op.state_column(prompt.sequence, head, column);
  float skip = DELTA_RULE ? 0.0f : op.skip[head];
  Tile state[KEY_STEPS] = {};
  if (stored && op.batch.positions[prompt.first] > 0)
    for_each_stored(state, stored, [](Vec<float, 2>& both, float* place) { both = load<2>(place); });

#pragma unroll 1
  for (u32 done = 0, stage = 0; done < prompt.count; done += SCAN_CHUNK, stage ^= 1) {
    u32 first = prompt.first + done, left = prompt.count - done;
    cp_async_wait<0>();
    // This also tells that all warps have finished with the other stage.
    __syncthreads();
    if (left > SCAN_CHUNK) start_loading(scan_stages[stage ^ 1], op, head, first + SCAN_CHUNK, left - SCAN_CHUNK);
    Tile outputs[CHUNK_STEPS] = {};
    advance(state, scan_stages[stage], skip, outputs);
    float* output = op.output_of(first, head) + column;
    for_each_token(outputs, [&](float upper, float lower, u32 token) {
      // This is one u64 because the compiler would split a store of two floats.
      u64 both = __float_as_uint(upper) | (u64)__float_as_uint(lower) << 32;
      if (token < left) *(u64*)(output + token * op.value_heads() * STATE_VALUE_DIM) = both;
    });
  }
  if (stored) for_each_stored(state, stored, [](Vec<float, 2>& both, float* place) { store(place, both); });
}

}  // namespace scan

#endif
