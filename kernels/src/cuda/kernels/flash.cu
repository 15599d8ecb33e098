// PagedAttention by FlashAttention-2, with long contexts split over several blocks as in flash-decoding (split-KV).
//
//   output[t][h] = output_scale * softmax(scale * q[t][h] . K^T + bias) . V, over the keys that token t sees
//
// Shapes: see `attention.cuh`. head_dim is FLASH_DIM, a multiple of 16, and a KV head has at most 16 query heads.
// Tiling: the host lists work items (`ops/src/split_kv.rs`). An item is some tokens of one sequence, and a range of
// their keys. A block takes one item for one KV head, and `flash_tile.cuh` says what its warps and threads do. By
// default:
//
//   kernel          warps   query rows                      keys per stage   stages
//   flash_prefill   4       128, or 64 above head_dim 128   32               2
//   flash_decode    1       16, all of one token            16               3
//
// A block that covers all of its tokens' keys writes the output. Otherwise it writes a partial result, and
// `flash_merge` combines those.
#include "flash_tile.cuh"

extern __shared__ uint4 flash_memory[];

// `variant.rs` chooses the sizes.
using PrefillTile = FlashTile<PREFILL_WARPS, PREFILL_STRIPS, PREFILL_STAGES, PREFILL_KEYS>;
using DecodeTile = FlashTile<DECODE_WARPS, DECODE_STRIPS, DECODE_STAGES, DECODE_KEYS>;

// A partial result for one query: its weighted values, then its softmax's maximum and sum, padded to 32 bytes.
constexpr u32 PARTIAL_FLOATS = FLASH_DIM + 8;
// The `first_slot` of an item that is not split.
constexpr u32 WHOLE = 0xffffffff;

// `split_kv.rs` describes both, and has the same layouts. No kernel writes them, so they may be read before `pdl_wait`.
struct WorkItem { u32 first_token, tokens, first_key, end_key, first_slot; };
struct Merge { u32 first_token, tokens, first_slot, splits; };

__device__ inline float* partial(const Attention& op, u32 slot, u32 head) {
  return op.partials + ((u64)slot * op.heads + head) * PARTIAL_FLOATS;
}

// A block per work item and KV head.
template <typename Tile>
__device__ __forceinline__ void attend_to_item(const Attention& op, const WorkItem* items) {
  pdl_launch_dependents();
  const WorkItem& item = items[blockIdx.x / op.cache.kv_heads];
  u32 tokens = __ldg(&item.tokens);
  if (tokens == 0) return;
  u32 kv_head = blockIdx.x % op.cache.kv_heads;
  Tile tile{op, *(typename Tile::Shared*)flash_memory, __ldg(&item.first_token), tokens, kv_head};
  Keys keys = {__ldg(&item.first_key), __ldg(&item.end_key)};
  pdl_wait();

  tile.attend(keys);
  u32 first_slot = __ldg(&item.first_slot);
  if (first_slot == WHOLE) return tile.write_results();
#pragma unroll
  for (u32 own = 0; own < Tile::OWN_ROWS; own++) {
    u32 row = tile.own_row(own);
    if (!tile.is_used(row)) continue;
    float2* pairs = (float2*)partial(op, first_slot + row / op.group(), tile.head_of(row)) + tile.lane() % 4;
#pragma unroll
    for (u32 i = 0; i < FLASH_DIM / 4; i += 2) pairs[2 * i] = {tile.acc(own, i), tile.acc(own, i + 1)};
    pairs[FLASH_DIM / 2] = {tile.max[own], tile.total[own]};
  }
}

extern "C" __global__ void __launch_bounds__(PrefillTile::THREADS, 2)
    flash_prefill(Attention op, const WorkItem* items) {
  attend_to_item<PrefillTile>(op, items);
}

extern "C" __global__ void __launch_bounds__(DecodeTile::THREADS) flash_decode(Attention op, const WorkItem* items) {
  attend_to_item<DecodeTile>(op, items);
}

// Combines the partial results of each split query. With m the largest max_s:
//
//   output = output_scale * sum_s(2^(max_s - m) * acc_s) / sum_s(2^(max_s - m) * total_s)
//
// The grid is (merges, heads, tokens of a merge), and a thread takes one dimension.
extern "C" __global__ void flash_merge(Attention op, const Merge* merges) {
  constexpr u32 BATCH = 16;
  pdl_launch_dependents();
  const Merge& merge = merges[blockIdx.x];
  u32 head = blockIdx.y, tokens = __ldg(&merge.tokens), splits = __ldg(&merge.splits);
  u32 token = __ldg(&merge.first_token) + blockIdx.z, slot = __ldg(&merge.first_slot) + blockIdx.z;
  // Even a block with no work must wait: the next kernel waits only for this one.
  pdl_wait();
  if (blockIdx.z >= tokens) return;

  float max = minus_infinity(), total = 0.0f, acc = 0.0f;
  for (u32 first = 0; first < splits; first += BATCH) {
    // This is bound by latency, so a batch of loads is issued before any is used.
    float2 softmax[BATCH];
    float values[BATCH], new_max = max;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) {
      const float* part = partial(op, slot + (first + i) * tokens, head);
      softmax[i] = first + i < splits ? *(const float2*)(part + FLASH_DIM) : float2{minus_infinity(), 0.0f};
      values[i] = first + i < splits ? part[threadIdx.x] : 0.0f;
    }
#pragma unroll
    for (float2 each : softmax) new_max = fmaxf(new_max, each.x);
    float rescale = fast_exp2(max - new_max);
    max = new_max, total *= rescale, acc *= rescale;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) {
      float weight = fast_exp2(softmax[i].x - max);
      total += softmax[i].y * weight, acc += values[i] * weight;
    }
  }
  op.result(token, head)[threadIdx.x] = narrow(acc / total * op.output_scale);
}
