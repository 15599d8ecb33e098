// The routing of a mixture of experts. TopkSoftmax is `choose_experts` and then `sort_choices`, and MoeSum is
// `combine_experts`. `routing.cuh` describes the lists that they share.
#include "routing.cuh"
#include "vector.cuh"

// Picks each token's `chosen` highest scores, with ties to the lower expert. Their weights are softmax(scores), over
// the picked experts if `renormalises`, and otherwise over all.
// scores is f32 [tokens][experts]. A block takes one token, and a thread one expert, which it ranks by counting those
// with a higher score.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS)
    choose_experts(Routing routing, const float* scores, u32 experts, u32 renormalises) {
  pdl_launch_and_wait();
  __shared__ float all[MAX_EXPERTS];
  u32 token = blockIdx.x, expert = threadIdx.x;
  // NaN becomes the lowest score. Otherwise two experts could get the same rank, and leave a choice unwritten.
  float score = expert < experts ? fmaxf(scores[(u64)token * experts + expert], minus_infinity()) : minus_infinity();
  all[expert] = score;
  float weight = __expf(score - block_reduce(score, Max()));
  u32 rank = 0;
  for (u32 other = 0; other < experts; other++) rank += all[other] > score || (all[other] == score && other < expert);
  bool is_chosen = rank < routing.chosen;
  float total = block_reduce(is_chosen || !renormalises ? weight : 0.0f, Add());
  if (is_chosen) {
    routing.expert_of(token * routing.chosen + rank) = expert;
    routing.topk_weights[token * routing.chosen + rank] = weight / total;
  }
}

// The index of an expert's first tile: an upper bound on the tiles of the experts before it, which have `first_row`
// rows. It grows by at least an expert's own tiles from one expert to the next, so the blocks need no prefix sum.
__device__ inline u32 first_tile(u32 expert, u32 first_row, u32 tile_size) {
  return min(first_row, expert + first_row / tile_size);
}

// A stable counting sort of the choices by expert, like vLLM's `moe_align_block_size`. It fills in `row_of`, `token_of`
// and the tiles.
// A block takes one expert, and a warp a contiguous span of the choices, 32 at a time. The first pass counts the
// choices of lower experts and of this one. The second gives those of this expert their rows.
extern "C" __global__ void __launch_bounds__(1024) sort_choices(Routing routing, u32 tile_size) {
  pdl_launch_and_wait();
  __shared__ u32 earlier_in[WARP], own_in[WARP];
  u32 expert = blockIdx.x, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  u32 span = divide_up(routing.choices, blockDim.x) * WARP;
  auto expert_of = [&](u32 choice) { return choice < routing.choices ? routing.expert_of(choice) : MAX_EXPERTS; };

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

  u32 first = first_tile(expert, start, tile_size), end = first_tile(expert + 1, start + count, tile_size);
  for (u32 tile = first + threadIdx.x; tile < end; tile += blockDim.x) {
    u32 done = min((tile - first) * tile_size, count);
    routing.tile_expert(tile) = expert;
    routing.tile_start(tile) = start + done;
    routing.tile_rows(tile) = min(count - done, tile_size);
  }
}

template <u32 N>
__device__ inline void combine_token(const Routing& routing, const float* rows, u32 width, F32OrHalf output) {
  for (u32 i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += gridDim.y * blockDim.x * N) {
    Vec<float, N> sums = {};
    for (u32 choice = blockIdx.x * routing.chosen; choice < (blockIdx.x + 1) * routing.chosen; choice++)
      sums = sums + load<N>(rows + (u64)routing.row_of(choice) * width + i) * routing.topk_weights[choice];
    output.write((u64)blockIdx.x * width + i, sums);
  }
}

// output[t] = the sum over t's choices c of topk_weights[c] * rows[row_of(c)].
// rows is f32 [choices][width], and output is f32 or 16-bit [tokens][width]. The grid is (tokens, width / 1024). A
// thread takes 4 adjacent columns, or strides over single ones if the rows are not aligned.
extern "C" __global__ void combine_experts(Routing routing, const float* rows, u32 width, F32OrHalf output) {
  pdl_launch_and_wait();
  if (can_vectorize(width, rows, output.address())) combine_token<4>(routing, rows, width, output);
  else combine_token<1>(routing, rows, width, output);
}
