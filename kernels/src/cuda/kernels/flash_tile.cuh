// One block of FlashAttention-2 on tensor cores, reading straight from the paged KV cache. For each stage of keys:
//
//   S = Q . K^T, masked        max' = max(max, rowmax(c * S)), with c = scale * log2(e)
//   P = 2^(c * S - max')       total = 2^(max - max') * total + rowsum(P)
//                              acc = 2^(max - max') * acc + P . V
//
// The result is acc / total.
//
// Shapes: Q is [ROWS][FLASH_DIM], and a stage's K and V are [KEYS][FLASH_DIM]. Q's rows are the queries that share one
// KV head, by token and then by head within the group. So a key is read once for the whole group.
// Tiling: the block holds Q in shared memory, and streams K and V through a ring of STAGES buffers with `cp.async`. A
// warp owns STRIPS strips of 16 rows, and multiplies them by every key. A thread holds a quarter of the columns of S
// and acc, for 2 rows of each strip, as `mma` lays them out.
#pragma once
#include "attention.cuh"
#include "tensor_core.cuh"
#include "vector.cuh"

// The elements of the cache in 16 bytes.
constexpr u32 CHUNK = 16 / sizeof(cached);
// Rows in shared memory are padded by 16 bytes, so that the eight rows of an `ldmatrix` are in different banks.
constexpr u32 PITCH = FLASH_DIM + 8, CACHED_PITCH = FLASH_DIM + CHUNK;

// The B operands of two `mma`s, from the 16 keys x 16 dimensions at `corner`. For K, each has 8 of the keys. For V,
// each has 8 of the dimensions.
__device__ inline uint4 key_operands(const half* corner, u32 lane) {
  return ldmatrix_x4(corner + (lane / 16 * 8 + lane % 8) * CACHED_PITCH + lane / 8 % 2 * 8);
}

__device__ inline uint4 value_operands(const half* corner, u32 lane) {
  return ldmatrix_x4_trans(corner + lane % 16 * CACHED_PITCH + lane / 16 * 8);
}

__device__ inline uint4 widen_matrices(uint2 m) {
  return {widen_odd_bytes(m.x << 8, 1), widen_odd_bytes(m.y << 8, 1), widen_odd_bytes(m.x, 1), widen_odd_bytes(m.y, 1)};
}

__device__ inline uint4 key_operands(const fp8* corner, u32 lane) {
  uint4 m = widen_matrices(ldmatrix_x2(corner + lane % 16 * CACHED_PITCH, false));
  return {m.x, m.z, m.y, m.w};
}

__device__ inline uint4 value_operands(const fp8* corner, u32 lane) {
  return widen_matrices(ldmatrix_x2(corner + lane % 16 * CACHED_PITCH, true));
}

template <u32 WARPS, u32 STRIPS, u32 STAGES, u32 KEYS>
struct FlashTile {
  static constexpr u32 ROWS = 16 * STRIPS * WARPS, THREADS = WARP * WARPS, OWN_ROWS = 2 * STRIPS;
  static_assert(KEYS % BLOCK_TOKENS == 0 && STAGES >= 2, "KEYS must be a multiple of 16, and STAGES at least 2");
  static_assert(THREADS <= 1024, "WARPS must be at most 32");

  struct Stage {
    cached keys[KEYS][CACHED_PITCH], values[KEYS][CACHED_PITCH];
  };
  // `variant.rs` computes the size of this for the launch.
  struct Shared {
    half queries[ROWS][PITCH];
    Stage stages[STAGES];
  };

  // This lane's accumulator fragments of a [16 * STRIPS][COLUMNS] matrix.
  template <u32 COLUMNS>
  struct Fragments {
    float at[STRIPS][COLUMNS / 8][4];

    // Value `i` of the `COLUMNS / 4` that the lane holds of one of its rows.
    __device__ float& operator()(u32 own, u32 i) { return at[own / 2][i / 2][own % 2 * 2 + i % 2]; }
  };

  const Attention& op;
  Shared& shared;
  u32 first_token, tokens, kv_head;

  // The online softmax of this lane's rows, in base 2: the running maximum, the running sum, and the weighted values.
  float max[OWN_ROWS], total[OWN_ROWS];
  Fragments<FLASH_DIM> acc;

  __device__ u32 lane() const { return threadIdx.x % WARP; }
  __device__ u32 first_row() const { return threadIdx.x / WARP * 16 * STRIPS; }
  __device__ u32 own_row(u32 own) const { return first_row() + lane() / 4 + 8 * own; }
  __device__ bool is_used(u32 row) const { return row < tokens * op.group(); }
  __device__ u32 token_of(u32 row) const { return first_token + min(row / op.group(), tokens - 1); }
  __device__ u32 head_of(u32 row) const { return kv_head * op.group() + row % op.group(); }
  // The key of score `i` in one of this lane's rows.
  __device__ u32 key_of(u32 first_key, u32 i) const { return first_key + i / 2 * 8 + lane() % 4 * 2 + i % 2; }

  // `keys` must start on a block boundary. No block-table entry before that block is read.
  __device__ __forceinline__ void attend(Keys keys) {
    const u32* table = op.cache.table(first_token);
    Keys seen_by_all = {op.visible_to(first_token + tokens - 1).begin, op.visible_to(first_token).end};
    seen_by_all.end = min(seen_by_all.end, keys.end);
#pragma unroll
    for (u32 stage = 0; stage < STAGES - 1; stage++) fetch(stage, table, {keys.begin + stage * KEYS, keys.end});
    load_queries();
#pragma unroll
    for (float& each : max) each = minus_infinity();

    for (u32 start = keys.begin, stage = 0; start < keys.end; start += KEYS, stage = (stage + 1) % STAGES) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // This stage has arrived, and every warp is done with the previous one.
      fetch((stage + STAGES - 1) % STAGES, table, {start + (STAGES - 1) * KEYS, keys.end});
      if (!is_used(first_row())) continue;
      Fragments<KEYS> scores = {};
      multiply_keys(scores, shared.stages[stage]);
      if (op.buckets) add_position_bias(scores, start);
      if (start < seen_by_all.begin || start + KEYS > seen_by_all.end) mask(scores, {start, keys.end});
      online_softmax(scores);
      add_values(scores, shared.stages[stage]);
    }
#pragma unroll
    for (float& each : total) each = quad_reduce(each, Add());
  }

  // Stages the output in the queries' shared memory, which is now free, so that global stores are 16 bytes wide.
  __device__ __forceinline__ void write_results() {
    __syncwarp();
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      half* row = &shared.queries[own_row(own)][lane() % 4 * 2];
      float normaliser = op.output_scale / total[own];
#pragma unroll
      for (u32 i = 0; i < FLASH_DIM / 4; i += 2)
        *(u32*)(row + 4 * i) = narrow_pair(acc(own, i) * normaliser, acc(own, i + 1) * normaliser);
    }
    __syncthreads();
    constexpr u32 ROW_CHUNKS = FLASH_DIM / 8;
    for (u32 item = threadIdx.x; is_used(item / ROW_CHUNKS); item += THREADS) {
      u32 row = item / ROW_CHUNKS, dim = item % ROW_CHUNKS * 8;
      *(uint4*)(op.result(token_of(row), head_of(row)) + dim) = *(uint4*)&shared.queries[row][dim];
    }
    __syncthreads();
  }

  // Starts copying the first KEYS of `keys` into a stage. Cache slots past the end may hold NaN, so they become zeros.
  __device__ __forceinline__ void fetch(u32 stage, const u32* table, Keys keys) {
    constexpr u32 ROW_CHUNKS = FLASH_DIM / CHUNK, ITEMS = BLOCK_TOKENS * ROW_CHUNKS;
    if (keys.begin < keys.end) {
#pragma unroll
      for (u32 first = 0; first < KEYS; first += BLOCK_TOKENS) {
        u32 position = min(keys.begin + first, keys.end - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
        cached* block = op.cache.key(table, position, kv_head);
        // With two strips there are no registers to spare for unrolling.
#pragma unroll(STRIPS == 1 ? 8 : 1)
        for (u32 done = 0; done < ITEMS; done += THREADS) {
          u32 item = done + threadIdx.x % THREADS, row = first + item / ROW_CHUNKS, dim = item % ROW_CHUNKS * CHUNK;
          if (item >= ITEMS) break;
          bool wanted = keys.begin + row < keys.end;
          cp_async(&shared.stages[stage].keys[row][dim], block + item * CHUNK, wanted);
          cp_async(&shared.stages[stage].values[row][dim], block + (ITEMS + item) * CHUNK, wanted);
        }
      }
    }
    cp_async_commit();
  }

  // Rounds Q to 16 bits, into shared memory. Loads are issued in batches, to hide their latency.
  __device__ __forceinline__ void load_queries() {
    constexpr u32 ROW_VECS = FLASH_DIM / 4, LOADS = ROWS * ROW_VECS / THREADS, BATCH = LOADS % 8 ? 2 : 8;
#pragma unroll 1
    for (u32 done = 0; done < LOADS; done += BATCH) {
      Vec<float, 4> values[BATCH] = {};
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        u32 item = (done + i) * THREADS + threadIdx.x, row = item / ROW_VECS;
        if (is_used(row)) values[i] = load<4>(op.query(token_of(row), head_of(row)) + item % ROW_VECS * 4);
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        u32 item = (done + i) * THREADS + threadIdx.x;
        store(&shared.queries[item / ROW_VECS][item % ROW_VECS * 4], values[i]);
      }
    }
  }

  // S = Q . K^T
  __device__ __forceinline__ void multiply_keys(Fragments<KEYS>& scores, const Stage& stage) {
#pragma unroll
    for (u32 dim = 0; dim < FLASH_DIM; dim += 16) {
      uint4 queries[STRIPS];
#pragma unroll
      for (u32 strip = 0; strip < STRIPS; strip++)
        queries[strip] = ldmatrix_x4(&shared.queries[first_row() + 16 * strip + lane() % 16][dim + lane() / 16 * 8]);
#pragma unroll
      for (u32 key = 0; key < KEYS; key += 16)
        accumulate(scores, key, queries, key_operands(&stage.keys[key][dim], lane()));
    }
  }

  // The scores are not scaled yet, so the bias is divided by the scale.
  __device__ __forceinline__ void add_position_bias(Fragments<KEYS>& scores, u32 first_key) {
    float unscale = __fdividef(1.0f, op.scale);
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      u32 position = op.cache.position(token_of(own_row(own))), head = head_of(own_row(own));
#pragma unroll
      for (u32 i = 0; i < KEYS / 4; i++) scores(own, i) += op.position_bias(position, key_of(first_key, i), head) * unscale;
    }
  }

  // Hides the keys that a query does not see.
  __device__ __forceinline__ void mask(Fragments<KEYS>& scores, Keys keys) {
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      Keys visible = op.visible_to(token_of(own_row(own)));
#pragma unroll
      for (u32 i = 0; i < KEYS / 4; i++) {
        u32 key = key_of(keys.begin, i);
        if (key < visible.begin || key >= min(visible.end, keys.end)) scores(own, i) = minus_infinity();
      }
    }
  }

  // Turns S into P, and rescales `total` and `acc` to the new maximum.
  __device__ __forceinline__ void online_softmax(Fragments<KEYS>& scores) {
    float scale = op.scale * 1.44269504f;
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      float highest = scores(own, 0);
#pragma unroll
      for (u32 i = 1; i < KEYS / 4; i++) highest = fmaxf(highest, scores(own, i));
      float new_max = fmaxf(max[own], quad_reduce(highest, Max()) * scale);
      // While all of a row's keys are masked its maximum is -inf, and -inf - -inf would be NaN.
      float base = new_max == minus_infinity() ? 0.0f : new_max, rescale = fast_exp2(max[own] - base);
      max[own] = new_max;
      total[own] *= rescale;
#pragma unroll
      for (u32 i = 0; i < KEYS / 4; i++) total[own] += scores(own, i) = fast_exp2(scores(own, i) * scale - base);
#pragma unroll
      for (u32 i = 0; i < FLASH_DIM / 4; i++) acc(own, i) *= rescale;
    }
  }

  // acc += P . V. Two adjacent accumulator fragments have the layout of one A operand, so P stays in registers.
  __device__ __forceinline__ void add_values(const Fragments<KEYS>& weights, const Stage& stage) {
#pragma unroll
    for (u32 key = 0; key < KEYS; key += 16) {
      uint4 operands[STRIPS];
#pragma unroll
      for (u32 strip = 0; strip < STRIPS; strip++) {
        const float(&low)[4] = weights.at[strip][key / 8], (&high)[4] = weights.at[strip][key / 8 + 1];
        operands[strip] = {narrow_pair(low[0], low[1]), narrow_pair(low[2], low[3]), narrow_pair(high[0], high[1]),
                           narrow_pair(high[2], high[3])};
      }
#pragma unroll
      for (u32 dim = 0; dim < FLASH_DIM; dim += 16)
        accumulate(acc, dim, operands, value_operands(&stage.values[key][dim], lane()));
    }
  }

  // Adds to 16 columns of every strip. The strips share `right`, so it is read from shared memory only once.
  template <u32 COLUMNS>
  __device__ static void accumulate(Fragments<COLUMNS>& sums, u32 column, const uint4 (&left)[STRIPS], uint4 right) {
#pragma unroll
    for (u32 strip = 0; strip < STRIPS; strip++) {
      mma(sums.at[strip][column / 8], left[strip], right.x, right.y);
      mma(sums.at[strip][column / 8 + 1], left[strip], right.z, right.w);
    }
  }

  // Reduces over a row, which four adjacent lanes hold.
  template <typename Combine>
  __device__ static float quad_reduce(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
  }
};
