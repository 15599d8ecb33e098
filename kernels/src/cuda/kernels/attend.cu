// PagedAttention without tensor cores. It takes what `flash.cu` does not: heads whose size is no multiple of 16, and
// a step whose work lists do not fit.
//
//   output[t][h] = output_scale * softmax(scale * q[t][h] . K^T + bias) . V, over the keys that token t sees
//
// Shapes: see `attention.cuh`. head_dim is at most PLAIN_DIM.
// Tiling: the grid is (tokens, heads), and a block has 4 warps. Warp w takes every fourth key, starting at key w, and
// keeps an online softmax. Lane l holds dimensions l, l + 32, ... of the query and of the weighted values. At the end
// the four warps' results are merged through shared memory.
#include "attention.cuh"

constexpr u32 ATTEND_WARPS = 4;
constexpr u32 DIMS_PER_LANE = PLAIN_DIM / WARP;

extern "C" __global__ void attend(Attention op) {
  pdl_launch_and_wait();
  const KvCache& cache = op.cache;
  u32 token = blockIdx.x, head = blockIdx.y, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  u32 head_dim = cache.head_dim, kv_head = head / op.group;
  const float* source = op.query(token, head);
  Keys keys = op.visible_to(token);

  float query[DIMS_PER_LANE], acc[DIMS_PER_LANE] = {};
#pragma unroll
  for (u32 i = 0; i < DIMS_PER_LANE; i++)
    query[i] = i * WARP + lane < head_dim ? source[i * WARP + lane] * op.scale : 0.0f;

  float max = minus_infinity(), total = 0.0f;
  for (u32 position = keys.begin + warp; position < keys.end; position += ATTEND_WARPS) {
    cached* key = cache.key(cache.table(token), position, kv_head);
    float score = 0.0f;
#pragma unroll
    for (u32 i = 0; i < DIMS_PER_LANE; i++)
      if (i * WARP + lane < head_dim) score += query[i] * widen(key[dim_offset(i * WARP + lane)]);
    score = warp_reduce(score, Add());
    if (op.buckets) score += op.position_bias(cache.position(token), position, head);
    if (op.soft_cap > 0.0f) score = capped_score(score, op.soft_cap);

    float new_max = fmaxf(max, score), rescale = __expf(max - new_max), weight = __expf(score - new_max);
    max = new_max;
    total = total * rescale + weight;
#pragma unroll
    for (u32 i = 0; i < DIMS_PER_LANE; i++)
      if (i * WARP + lane < op.value_dim)
        acc[i] = acc[i] * rescale + weight * widen(cache.value_of(key)[dim_offset(i * WARP + lane)]);
  }

  float highest = block_reduce(max, Max()), rescale = __expf(max - highest);
  total = block_reduce(lane == 0 ? total * rescale : 0.0f, Add()) + __expf(op.sink(head) - highest);
  float normaliser = __fdividef(rescale, total);
  __shared__ float of_warp[ATTEND_WARPS][PLAIN_DIM];
#pragma unroll
  for (u32 i = 0; i < DIMS_PER_LANE; i++) of_warp[warp][i * WARP + lane] = acc[i] * normaliser;
  __syncthreads();
  half* output = op.result(token, head);
  for (u32 dim = threadIdx.x; dim < op.value_dim; dim += blockDim.x) {
    float sum = 0.0f;
    for (u32 other = 0; other < ATTEND_WARPS; other++) sum += of_warp[other][dim];
    Vec<float, 1> value = {sum * op.output_scale};
    store(output + dim, op.gates ? op.gated(value, token, head, dim) : value);
  }
}
