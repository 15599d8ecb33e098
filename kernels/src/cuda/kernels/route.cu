// The routing of a mixture of experts. SelectExperts is `choose_experts` and then `sort_choices`, and MoeSum is
// `combine_experts`. `routing.cuh` describes the lists that they share.
#include "routing.cuh"
#include "vector.cuh"

// Returns the index of the highest of `count` keys, with ties to the lower index, and replaces that key with NaN, so
// that the next call passes over it. A whole warp calls this. Lane `i % 32` alone touches key `i`.
__device__ inline u32 take_highest(float* keys, u32 count) {
  float highest = minus_infinity();
  u32 index = MAX_EXPERTS;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += WARP) {
    float key = keys[i];
    if (key > highest || (key == highest && i < index)) highest = key, index = i;
  }
  index = warp_first(highest == warp_reduce(highest, Max()), index);
  if (index % WARP == threadIdx.x) keys[index] = __uint_as_float(0x7fffffff);
  return index;
}

// NaN becomes the lowest key, as it would otherwise count as taken.
__device__ inline float as_key(float value) { return fmaxf(value, minus_infinity()); }

// `experts.rs` has the same layout. The biases and the experts' scales may be null.
struct Router {
  const float* logits;
  const half* logit_bias;
  const float* correction_bias;
  const half* expert_scales;
  u32 stride, experts, first_local, local_experts;
  u32 groups, chosen_groups;  // Zero without groups.
  u32 is_sigmoid, renormalises;
  float scale;

  // Fills in the token's scores, and the keys by which it chooses.
  __device__ void score(float* scores, float* keys) const {
    float highest = minus_infinity(), total = 0.0f;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < experts; i += WARP) {
      scores[i] = logits[(u64)blockIdx.x * stride + i] + (logit_bias ? widen(logit_bias[i]) : 0.0f);
      keys[i] = correction_bias ? correction_bias[i] : 0.0f;
      highest = fmaxf(highest, scores[i]);
    }
    if (!is_sigmoid) {
      highest = warp_reduce(highest, Max());
      for (u32 i = threadIdx.x; i < experts; i += WARP) total += __expf(scores[i] - highest);
      total = warp_reduce(total, Add());
    }
    for (u32 i = threadIdx.x; i < experts; i += WARP) {
      float logit = scores[i], score = is_sigmoid ? sigmoid(logit) : __expf(logit - highest) / total;
      // Where they give the same order, the logits do so without the ties that rounding makes.
      keys[i] = as_key(correction_bias || groups ? score + keys[i] : logit);
      scores[i] = score;
    }
    __syncwarp();
  }

  // Ranks the groups by the sum of their two highest keys, and gives all but the best the lowest key.
  __device__ void mask_other_groups(float* keys) const {
    __shared__ float sums[MAX_EXPERTS / 2];
    u32 size = experts / groups;
    for (u32 group = threadIdx.x; group < groups; group += WARP) {
      float first = minus_infinity(), second = minus_infinity();
      // Each lane starts at another place in its group, and so in another bank.
      for (u32 i = 0, at = group % size; i < size; i++, at = at + 1 < size ? at + 1 : 0) {
        float key = keys[group * size + at];
        second = fmaxf(second, fminf(first, key)), first = fmaxf(first, key);
      }
      sums[group] = as_key(first + second);
    }
    for (u32 rank = 0; rank < chosen_groups; rank++) take_highest(sums, groups);
    __syncwarp();
    for (u32 i = threadIdx.x; i < experts; i += WARP)
      if (!isnan(sums[i / size])) keys[i] = minus_infinity();
  }
};

// Picks each token's `chosen` experts, and weighs them:
//
//   scores = softmax or sigmoid(logits + logit_bias)
//   chosen = the highest of scores + correction_bias among the best groups, with ties to the lower expert
//   topk_weights = scale * expert_scales[chosen] * scores[chosen], over their sum if it `renormalises`
//
// logits is f32 [tokens][stride]. A block is one warp, and takes one token. A lane takes every 32nd expert.
extern "C" __global__ void __launch_bounds__(WARP) choose_experts(Routing routing, Router router) {
  pdl_launch_and_wait();
  __shared__ float scores[MAX_EXPERTS], keys[MAX_EXPERTS];
  __shared__ unsigned short chosen[MAX_EXPERTS];
  router.score(scores, keys);
  if (router.groups) router.mask_other_groups(keys);

  float total = 0.0f;
  for (u32 rank = 0; rank < routing.chosen; rank++) {
    u32 expert = take_highest(keys, router.experts);
    total += scores[expert];
    if (rank % WARP == threadIdx.x) chosen[rank] = expert;
  }
  float scale = router.renormalises ? router.scale / (total + 1e-20f) : router.scale;
  for (u32 rank = threadIdx.x; rank < routing.chosen; rank += WARP) {
    u32 choice = blockIdx.x * routing.chosen + rank, expert = chosen[rank], local = expert - router.first_local;
    float own_scale = router.expert_scales ? widen(router.expert_scales[expert]) : 1.0f;
    routing.topk_weights[choice] = scores[expert] * scale * own_scale;
    routing.expert_of(choice) = local < router.local_experts ? local : NOT_LOCAL;
    routing.row_of(choice) = routing.token_of(choice) = NOT_LOCAL;  // `sort_choices` replaces those that are local.
  }
}

// The index of an expert's first tile: an upper bound on the tiles of the experts before it, which have `first_row`
// rows. It grows by at least an expert's own tiles from one expert to the next, so the blocks need no prefix sum.
__device__ inline u32 first_tile(u32 expert, u32 first_row, u32 tile_size) {
  return min(first_row, expert + first_row / tile_size);
}

// A stable counting sort of the choices by expert, like vLLM's `moe_align_block_size`. It fills in `row_of`, `token_of`
// and all `tiles`.
// A block takes one local expert, and a warp a contiguous span of the choices, 32 at a time. The first pass counts the
// choices of lower experts and of this one. The second gives those of this expert their rows.
extern "C" __global__ void __launch_bounds__(1024) sort_choices(Routing routing, u32 tile_size, u32 tiles) {
  pdl_launch_and_wait();
  __shared__ u32 earlier_in[WARP], own_in[WARP];
  u32 expert = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  u32 span = divide_up(routing.choices, blockDim.x) * WARP;
  auto expert_of = [&](u32 choice) { return choice < routing.choices ? routing.expert_of(choice) : NOT_LOCAL; };

  u32 earlier = 0, own = 0;
  for (u32 i = lane; i < span; i += WARP) {
    u32 chosen = expert_of(warp * span + i);
    earlier += __popc(__ballot_sync(ALL_LANES, chosen < expert));
    own += __popc(__ballot_sync(ALL_LANES, chosen == expert));
  }
  if (lane == 0) earlier_in[warp] = earlier, own_in[warp] = own;
  __syncthreads();
  u32 start = 0, count = 0, before = 0;
  for (u32 other = 0; other < blockDim.x / WARP; other++) {
    if (other == warp) before = count;
    start += earlier_in[other];
    count += own_in[other];
  }

  for (u32 i = lane, next = start + before; i < span; i += WARP) {
    u32 choice = warp * span + i;
    bool is_own = expert_of(choice) == expert;
    u32 lanes = __ballot_sync(ALL_LANES, is_own), row = next + __popc(lanes & ((1u << lane) - 1));
    if (is_own) routing.row_of(choice) = row, routing.token_of(row) = choice / routing.chosen;
    next += __popc(lanes);
  }

  u32 first = first_tile(expert, start, tile_size);
  u32 end = expert + 1 < gridDim.x ? first_tile(expert + 1, start + count, tile_size) : tiles;
  for (u32 tile = first + threadIdx.x; tile < end; tile += blockDim.x) {
    u32 done = min((tile - first) * tile_size, count);
    routing.tile_expert(tile) = expert;
    routing.tile_start(tile) = start + done;
    routing.tile_rows(tile) = min(count - done, tile_size);
  }
}

// `experts.rs` has the same layout.
struct MoeSum {
  Routing routing;
  const float* rows;
  const float *shared, *shared_gate;  // May be null.
  F32OrHalf output;
  u32 width, gate_stride;

  template <u32 N>
  __device__ void run() const {
    u64 token = blockIdx.x;
    float gate = shared_gate ? sigmoid(shared_gate[(token + 1) * gate_stride - 1]) : 1.0f;
    for (u32 i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += gridDim.y * blockDim.x * N) {
      Vec<float, N> sums = {};
#pragma unroll 4
      for (u32 choice = blockIdx.x * routing.chosen; choice < (blockIdx.x + 1) * routing.chosen; choice++) {
        Vec<float, N> values = {};
        if (u32 row = routing.row_of(choice); row != NOT_LOCAL) values = load<N>(rows + (u64)row * width + i);
        sums = sums + values * routing.topk_weights[choice];
      }
      if (shared) sums = sums + load<N>(shared + token * width + i) * gate;
      output.write(token * width + i, sums);
    }
  }
};

// output[t] = the sum over t's local choices c of topk_weights[c] * rows[row_of(c)] + sigmoid(gate[t]) * shared[t].
// rows is f32 [choices][width], shared is f32 [tokens][width], and output is f32 or 16-bit [tokens][width]. The grid is
// (tokens, width / 1024). A thread takes 4 adjacent columns, or strides over single ones if the rows are not aligned.
extern "C" __global__ void combine_experts(MoeSum op) {
  pdl_launch_and_wait();
  can_vectorize(op.width, op.rows, op.shared, op.output.address()) ? op.run<4>() : op.run<1>();
}
