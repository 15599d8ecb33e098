// One block of FlashAttention-2 on tensor cores, reading straight from the paged KV cache. For each stage of keys:
//
//   S = Q . K^T, masked        max' = max(max, rowmax(c * S)), with c = scale * log2(e)
//   P = 2^(c * S - max')       total = 2^(max - max') * total + rowsum(P)
//                              acc = 2^(max - max') * acc + P . V
//
// The result is acc / total.
//
// Shapes: Q is [ROWS][DIM], and a stage's K is [KEYS][DIM] and its V [KEYS][VALUE_DIM]. If VALUE_DIM is the smaller,
// the cache is latent. Q's rows are queries that share one KV head, by token and then by head. So a key is read once
// for all of them.
// Tiling: the block holds Q in shared memory, and streams K and V through a ring of STAGES buffers with `cp.async`. A
// warp owns STRIPS strips of 16 rows, and multiplies them by every key. A thread holds a quarter of the columns of S
// and acc, for 2 rows of each strip, as `mma` lays them out.
//
// Above 256 dimensions, acc would not fit in a warp's registers, nor Q in shared memory. Then SLICES warps share the
// same rows, and each holds a slice of the dimensions of Q and of acc in registers. They add up their parts of S
// through shared memory, and all compute the same softmax.
#pragma once
#include "flash_stage.cuh"
#include "vector.cuh"

template <u32 DIM, u32 VALUE_DIM, u32 WARPS, u32 STRIPS, u32 SLICES, u32 STAGES, u32 KEYS>
struct FlashTile {
  static constexpr u32 ROWS = 16 * STRIPS * WARPS, THREADS = WARP * WARPS * SLICES, OWN_ROWS = 2 * STRIPS;
  static_assert(KEYS % BLOCK_TOKENS == 0 && STAGES >= 2, "KEYS must be a multiple of 16, and STAGES at least 2");
  static_assert(THREADS <= 1024, "WARPS times SLICES must be at most 32");
  static constexpr bool IS_SLICED = SLICES > 1;
  // The dimensions in a slice. The last slice may end early.
  static constexpr u32 KEY_SLICE = (DIM / 16 + SLICES - 1) / SLICES * 16;
  static constexpr u32 VALUE_SLICE = (VALUE_DIM / 16 + SLICES - 1) / SLICES * 16;

  // `attention_variant.rs` computes the size of this for the launch.
  struct Shared {
    // A tile has the first of these without slices, and the second with them. The other is made too small to count.
    union {
      half queries[IS_SLICED ? 1 : ROWS][DIM + 8];
      float4 score_parts[IS_SLICED ? WARPS : 1][SLICES][IS_SLICED ? STRIPS * KEYS / 8 : 1][WARP];
    };
    FlashStage<DIM, (VALUE_DIM < DIM), KEYS> stages[STAGES];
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
  u32 first_token, tokens, first_head;

  // The online softmax of this lane's rows, in base 2: the running maximum, the running sum, and the weighted values.
  float max[OWN_ROWS], total[OWN_ROWS];
  Fragments<VALUE_SLICE> acc;
  // A slice of Q, as A operands. It is not used without slices.
  uint4 query_slice[KEY_SLICE / 16][STRIPS];

  __device__ u32 lane() const { return threadIdx.x % WARP; }
  __device__ u32 slice() const { return threadIdx.x / WARP % SLICES; }
  __device__ u32 first_row() const { return threadIdx.x / WARP / SLICES * 16 * STRIPS; }
  __device__ u32 own_row(u32 own) const { return first_row() + lane() / 4 + 8 * own; }
  __device__ bool is_used(u32 row) const { return row < tokens * op.tile_heads; }
  __device__ u32 token_of(u32 row) const { return first_token + min(row / op.tile_heads, tokens - 1); }
  __device__ u32 head_of(u32 row) const { return first_head + row % op.tile_heads; }
  // Whether dimension `dim` of this warp's slice is within the head.
  __device__ bool has_key(u32 dim) const { return KEY_SLICE * SLICES == DIM || slice() * KEY_SLICE + dim < DIM; }
  __device__ bool has_value(u32 dim) const {
    return VALUE_SLICE * SLICES == VALUE_DIM || slice() * VALUE_SLICE + dim < VALUE_DIM;
  }
  // The key of score `i` in one of this lane's rows.
  __device__ u32 key_of(u32 first_key, u32 i) const { return first_key + i / 2 * 8 + lane() % 4 * 2 + i % 2; }

  // `keys` must start on a block boundary. No block-table entry before that block is read.
  __device__ __forceinline__ void attend(Keys keys) {
    const u32* table = op.cache.table(first_token);
    u32 kv_head = first_head / op.group;
    auto fetch = [&](u32 stage, u32 start) {
      // With so many sums there are no registers to spare for unrolling.
      constexpr u32 UNROLL = STRIPS > 1 || (IS_SLICED && VALUE_SLICE > 128) ? 1 : IS_SLICED ? 9 : 8;
      shared.stages[stage].template fetch<THREADS, UNROLL>(op.cache, table, kv_head, {start, keys.end});
    };
    Keys seen_by_all = {op.visible_to(first_token + tokens - 1).begin, op.visible_to(first_token).end};
    seen_by_all.end = min(seen_by_all.end, keys.end);
#pragma unroll
    for (u32 stage = 0; stage < STAGES - 1; stage++) fetch(stage, keys.begin + stage * KEYS);
    if constexpr (IS_SLICED) load_query_slice();
    else load_queries();
#pragma unroll
    for (float& each : max) each = minus_infinity();

    for (u32 start = keys.begin, stage = 0; start < keys.end; start += KEYS, stage = (stage + 1) % STAGES) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // This stage has arrived, and every warp is done with the previous one.
      fetch((stage + STAGES - 1) % STAGES, start + (STAGES - 1) * KEYS);
      Fragments<KEYS> scores = {};
      if constexpr (IS_SLICED) {
        if (is_used(first_row())) multiply_keys(scores, stage);
        add_up_slices(scores);
      }
      if (!is_used(first_row())) continue;
      if constexpr (!IS_SLICED) multiply_keys(scores, stage);
      if (op.buckets) add_position_bias(scores, start);
      if (op.soft_cap > 0.0f) cap(scores);
      if (start < seen_by_all.begin || start + KEYS > seen_by_all.end) mask(scores, {start, keys.end});
      online_softmax(scores);
      add_values(scores, stage);
    }
#pragma unroll
    for (float& each : total) each = quad_reduce(each, Add());
  }

  // `partial` is that of one of this lane's rows.
  __device__ __forceinline__ void write_partial(u32 own, float* partial) {
    float2* pairs = (float2*)(partial + slice() * VALUE_SLICE) + lane() % 4;
#pragma unroll
    for (u32 i = 0; i < VALUE_SLICE / 4; i += 2)
      if (has_value(4 * i)) pairs[2 * i] = {acc(own, i), acc(own, i + 1)};
    if (slice() == 0) pairs[VALUE_DIM / 2] = {max[own], total[own]};
  }

  __device__ __forceinline__ void write_results() {
    if constexpr (IS_SLICED) write_result_slice();
    else write_staged_results();
  }

  // What turns `acc` into the output. Only a tile that has all of its keys may call this, so a sink counts once.
  __device__ float normaliser(u32 own) const {
    return __fdividef(op.output_scale, total[own] + fast_exp2(op.sink(head_of(own_row(own))) * LOG2_E - max[own]));
  }

  // Stages the output in the queries' shared memory, which is now free, so that global stores are 16 bytes wide.
  __device__ __forceinline__ void write_staged_results() {
    __syncwarp();
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      half* row = &shared.queries[own_row(own)][lane() % 4 * 2];
      float factor = normaliser(own);
#pragma unroll
      for (u32 i = 0; i < VALUE_DIM / 4; i += 2)
        *(u32*)(row + 4 * i) = narrow_pair(acc(own, i) * factor, acc(own, i + 1) * factor);
    }
    __syncthreads();
    if (op.gates) return write_gated_results();
    constexpr u32 ROW_CHUNKS = VALUE_DIM / 8;
    for (u32 item = threadIdx.x; is_used(item / ROW_CHUNKS); item += THREADS) {
      u32 row = item / ROW_CHUNKS, dim = item % ROW_CHUNKS * 8;
      *(uint4*)(op.result(token_of(row), head_of(row)) + dim) = *(uint4*)&shared.queries[row][dim];
    }
  }

  // The gates are loaded in batches, to hide their latency.
  __device__ __forceinline__ void write_gated_results() {
    constexpr u32 ROW_VECS = VALUE_DIM / 4, BATCH = 4;
#pragma unroll 1
    for (u32 first = threadIdx.x; is_used(first / ROW_VECS); first += BATCH * THREADS) {
      Vec<float, 4> values[BATCH];
      half* targets[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        u32 item = min(first + i * THREADS, tokens * op.tile_heads * ROW_VECS - 1), row = item / ROW_VECS;
        u32 dim = item % ROW_VECS * 4, token = token_of(row), head = head_of(row);
        values[i] = op.gated(load<4>(&shared.queries[row][dim]), token, head, dim);
        targets[i] = op.result(token, head) + dim;
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++)
        if (is_used((first + i * THREADS) / ROW_VECS)) store(targets[i], values[i]);
    }
  }

  // Adjacent lanes swap pairs, so that each stores 4 adjacent dimensions and a row's lanes fill a 32-byte sector.
  __device__ __forceinline__ void write_result_slice() {
    bool is_odd = lane() % 2;
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      u32 row = own_row(own), token = token_of(row), head = head_of(row);
      float factor = normaliser(own);
#pragma unroll
      for (u32 i = 0; i < VALUE_SLICE / 4; i += 4) {
        Vec<float, 4> four;
#pragma unroll
        for (u32 j = 0; j < 2; j++) {
          float low = acc(own, i + j) * factor, high = acc(own, i + 2 + j) * factor;
          float other = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
          four.at[j] = is_odd ? other : low, four.at[2 + j] = is_odd ? high : other;
        }
        u32 dim = slice() * VALUE_SLICE + 4 * i + 8 * is_odd + lane() % 4 / 2 * 4;
        if (is_used(row) && has_value(4 * i))
          store(op.result(token, head) + dim, op.gates ? op.gated(four, token, head, dim) : four);
      }
    }
  }

  // Rounds Q to 16 bits, into shared memory. Loads are issued in batches, to hide their latency.
  __device__ __forceinline__ void load_queries() {
    constexpr u32 ROW_VECS = DIM / 4, LOADS = ROWS * ROW_VECS / THREADS, BATCH = LOADS % 8 ? 2 : 8;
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

  // Rounds this warp's slice of Q to 16 bits, into registers.
  __device__ __forceinline__ void load_query_slice() {
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      u32 row = own_row(own);
      const float* query = op.query(token_of(row), head_of(row)) + slice() * KEY_SLICE + lane() % 4 * 2;
#pragma unroll
      for (u32 dim = 0; dim < KEY_SLICE; dim += 8) {
        Vec<float, 2> pair = is_used(row) && has_key(dim) ? load<2>(query + dim) : Vec<float, 2>{};
        uint4& operand = query_slice[dim / 16][own / 2];
        (dim % 16 ? (own % 2 ? operand.w : operand.z) : (own % 2 ? operand.y : operand.x)) =
            narrow_pair(pair.at[0], pair.at[1]);
      }
    }
  }

  // S = Q . K^T, over this warp's slice.
  __device__ __forceinline__ void multiply_keys(Fragments<KEYS>& scores, u32 stage) {
#pragma unroll
    for (u32 dim = 0; dim < KEY_SLICE; dim += 16) {
      if (!has_key(dim)) break;
      uint4 queries[STRIPS];
#pragma unroll
      for (u32 strip = 0; strip < STRIPS; strip++) {
        u32 row = first_row() + 16 * strip + lane() % 16;
        if constexpr (IS_SLICED) queries[strip] = query_slice[dim / 16][strip];
        else queries[strip] = ldmatrix_x4(&shared.queries[row][dim + lane() / 16 * 8]);
      }
#pragma unroll
      for (u32 key = 0; key < KEYS; key += 16)
        accumulate(scores, key, queries, shared.stages[stage].keys_at(key, slice() * KEY_SLICE + dim));
    }
  }

  // Every slice adds in the same order, so all get the same bits.
  __device__ __forceinline__ void add_up_slices(Fragments<KEYS>& scores) {
    constexpr u32 COUNT = STRIPS * KEYS / 8;
    auto& parts = shared.score_parts[threadIdx.x / WARP / SLICES];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      const float(&own)[4] = scores.at[i % STRIPS][i / STRIPS];
      parts[slice()][i][lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
    scores = {};
#pragma unroll
    for (u32 i = 0; i < COUNT * SLICES; i++) {
      float4 part = parts[i / COUNT][i % COUNT][lane()];
      float(&sums)[4] = scores.at[i % STRIPS][i % COUNT / STRIPS];
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }

  // The scores are not scaled yet, so the bias is divided by the scale.
  __device__ __forceinline__ void add_position_bias(Fragments<KEYS>& scores, u32 first_key) {
    float unscale = __fdividef(1.0f, op.scale);
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
      u32 position = op.cache.position(token_of(own_row(own))), head = head_of(own_row(own));
#pragma unroll
      for (u32 i = 0; i < KEYS / 4; i++)
        scores(own, i) += op.position_bias(position, key_of(first_key, i), head) * unscale;
    }
  }

  // The scores are not scaled yet, so the cap is divided by the scale.
  __device__ __forceinline__ void cap(Fragments<KEYS>& scores) {
    float unscaled = __fdividef(op.soft_cap, op.scale);
#pragma unroll
    for (u32 own = 0; own < OWN_ROWS; own++) {
#pragma unroll
      for (u32 i = 0; i < KEYS / 4; i++) scores(own, i) = capped_score(scores(own, i), unscaled);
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
    float scale = op.scale * LOG2_E;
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
      for (u32 i = 0; i < VALUE_SLICE / 4; i++) acc(own, i) *= rescale;
    }
  }

  // acc += P . V. Two adjacent accumulator fragments have the layout of one A operand, so P stays in registers.
  __device__ __forceinline__ void add_values(const Fragments<KEYS>& weights, u32 stage) {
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
      for (u32 dim = 0; dim < VALUE_SLICE; dim += 16)
        if (has_value(dim))
          accumulate(acc, dim, operands, shared.stages[stage].values_at(key, slice() * VALUE_SLICE + dim));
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
