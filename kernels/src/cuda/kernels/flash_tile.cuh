// Flash attention on tensor cores, straight from the paged cache.
//
// A tile's rows are the queries that share a KV head: each head of the group, for each of some
// tokens of one sequence. So a key is read once for all of them. Each warp owns 16 rows.
#pragma once
#include "attention.cuh"
#include "tensor_core.cuh"
#include "vector.cuh"

// Keys and values pass through shared memory this many at a time, in two alternating stages.
constexpr u32 STAGE_KEYS = 2 * BLOCK_TOKENS;
// The extra 16 bytes put the eight rows of a matrix in different banks.
constexpr u32 PITCH = FLASH_DIM + 8;
constexpr u32 ROW_CHUNKS = FLASH_DIM / 8;

template <u32 WARPS>
struct FlashTile {
  static constexpr u32 ROWS = 16 * WARPS, THREADS = WARP * WARPS;

  struct Stage {
    half keys[STAGE_KEYS][PITCH], values[STAGE_KEYS][PITCH];
  };
  // `attention.rs` sizes the launch's shared memory for this.
  struct Shared {
    half queries[ROWS][PITCH];
    Stage stages[2];
  };

  const Attention& op;
  Shared& shared;
  u32 first_token, tokens, kv_head;

  // For this lane's two rows: the running softmax, in powers of two, and the weighted values.
  float max[2], total[2];
  float mixed[FLASH_DIM / 8][4];

  __device__ u32 lane() const { return threadIdx.x % WARP; }
  __device__ u32 first_row() const { return threadIdx.x / WARP * 16; }
  __device__ u32 own_row(u32 which) const { return first_row() + lane() / 4 + 8 * which; }
  __device__ bool is_used(u32 row) const { return row < tokens * op.group(); }
  __device__ u32 token_of(u32 row) const { return first_token + row / op.group(); }
  __device__ u32 head_of(u32 row) const { return kv_head * op.group() + row % op.group(); }

  // `keys` must start at the start of a block.
  __device__ __forceinline__ void attend(Keys keys) {
    fetch(shared.stages[0], keys.begin, keys.end);
    load_queries();
    Keys visible[2];
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
      visible[which] = is_used(own_row(which)) ? op.visible_to(token_of(own_row(which))) : Keys{0, 0};
      max[which] = minus_infinity();
    }
    for (u32 start = keys.begin, stage = 0; start < keys.end; start += STAGE_KEYS, stage ^= 1) {
      fetch(shared.stages[stage ^ 1], start + STAGE_KEYS, keys.end);
      await_older_copies();
      __syncthreads();
      float scores[STAGE_KEYS / 8][4] = {};
      score(scores, shared.stages[stage]);
      soften(scores, start, visible);
      mix(scores, shared.stages[stage]);
      __syncthreads();
    }
#pragma unroll
    for (u32 which = 0; which < 2; which++) total[which] = across_quad(total[which], Add());
  }

  // Goes through the queries' space, which is now free, so that the stores are 16 bytes wide.
  __device__ __forceinline__ void write_results() {
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
      half* row = &shared.queries[own_row(which)][lane() % 4 * 2];
      float share = 1.0f / total[which];
#pragma unroll
      for (u32 chunk = 0; chunk < ROW_CHUNKS; chunk++)
        *(u32*)(row + 8 * chunk) = narrow_pair(mixed[chunk][2 * which] * share, mixed[chunk][2 * which + 1] * share);
    }
    __syncthreads();
    for (u32 item = threadIdx.x; is_used(item / ROW_CHUNKS); item += THREADS) {
      u32 row = item / ROW_CHUNKS, dim = item % ROW_CHUNKS * 8;
      *(uint4*)(op.result(token_of(row), head_of(row)) + dim) = *(uint4*)&shared.queries[row][dim];
    }
    __syncthreads();
  }

  // Slots past `end` may hold anything, NaN too, so they arrive as zeros.
  __device__ __forceinline__ void fetch(Stage& stage, u32 start, u32 end) {
    for (u32 first = 0; first < STAGE_KEYS && start < end; first += BLOCK_TOKENS) {
      half* keys = start + first < end ? op.cache.key(first_token, start + first, kv_head) : op.cache.blocks;
#pragma unroll 4
      for (u32 item = threadIdx.x; item < BLOCK_TOKENS * ROW_CHUNKS; item += THREADS) {
        u32 row = first + item / ROW_CHUNKS, dim = item % ROW_CHUNKS * 8;
        copy_async(&stage.keys[row][dim], keys + item * 8, start + row < end);
        copy_async(&stage.values[row][dim], op.cache.value_of(keys) + item * 8, start + row < end);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void load_queries() {
    for (u32 item = threadIdx.x; item < ROWS * FLASH_DIM / 4; item += THREADS) {
      u32 row = item / (FLASH_DIM / 4), dim = item % (FLASH_DIM / 4) * 4;
      Run<float, 4> run = {};
      if (is_used(row)) run = load<4>(op.query(token_of(row), head_of(row)) + dim);
      store(&shared.queries[row][dim], run);
    }
  }

  __device__ __forceinline__ void score(float (&scores)[STAGE_KEYS / 8][4], const Stage& stage) {
#pragma unroll
    for (u32 dim = 0; dim < FLASH_DIM; dim += 16) {
      uint4 queries = load_matrices(&shared.queries[first_row() + lane() % 16][dim + lane() / 16 * 8]);
#pragma unroll
      for (u32 key = 0; key < STAGE_KEYS; key += 16) {
        uint4 keys = load_matrices(&stage.keys[key + lane() / 16 * 8 + lane() % 8][dim + lane() / 8 % 2 * 8]);
        multiply_add(scores[key / 8], queries, keys.x, keys.y);
        multiply_add(scores[key / 8 + 1], queries, keys.z, keys.w);
      }
    }
  }

  // Turns scores into weights, and rescales what has been gathered so far to the new maximum.
  __device__ __forceinline__ void soften(float (&scores)[STAGE_KEYS / 8][4], u32 start, const Keys (&visible)[2]) {
    float scale = op.scale * 1.44269504f;
#pragma unroll
    for (u32 which = 0; which < 2; which++) {
      float new_max = max[which];
#pragma unroll
      for (u32 i = 0; i < STAGE_KEYS / 4; i++) {
        u32 key = start + i / 2 * 8 + lane() % 4 * 2 + i % 2;
        float& score = scores[i / 2][2 * which + i % 2];
        score = visible[which].begin <= key && key < visible[which].end ? score * scale : minus_infinity();
        new_max = fmaxf(new_max, score);
      }
      new_max = across_quad(new_max, Max());
      // A row that has seen no key yet would otherwise subtract infinity from itself.
      float base = new_max == minus_infinity() ? 0.0f : new_max, kept = power_of_two(max[which] - base);
      max[which] = new_max;
      total[which] *= kept;
#pragma unroll
      for (u32 i = 0; i < STAGE_KEYS / 4; i++) {
        float& score = scores[i / 2][2 * which + i % 2];
        total[which] += score = power_of_two(score - base);
      }
#pragma unroll
      for (u32 i = 0; i < FLASH_DIM / 4; i++) mixed[i / 2][2 * which + i % 2] *= kept;
    }
  }

  // Two neighbouring fragments of sums have the layout of one left operand, so the weights stay in registers.
  __device__ __forceinline__ void mix(const float (&weights)[STAGE_KEYS / 8][4], const Stage& stage) {
#pragma unroll
    for (u32 key = 0; key < STAGE_KEYS; key += 16) {
      const float(&low)[4] = weights[key / 8], (&high)[4] = weights[key / 8 + 1];
      uint4 operand = {narrow_pair(low[0], low[1]), narrow_pair(low[2], low[3]), narrow_pair(high[0], high[1]),
                       narrow_pair(high[2], high[3])};
#pragma unroll
      for (u32 dim = 0; dim < FLASH_DIM; dim += 16) {
        uint4 values = load_matrices_transposed(&stage.values[key + lane() % 16][dim + lane() / 16 * 8]);
        multiply_add(mixed[dim / 8], operand, values.x, values.y);
        multiply_add(mixed[dim / 8 + 1], operand, values.z, values.w);
      }
    }
  }

  // A row is spread over four neighbouring lanes.
  template <typename Combine>
  __device__ static float across_quad(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
  }
};
