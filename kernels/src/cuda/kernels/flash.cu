// PagedAttention by FlashAttention-2, with long contexts split over several blocks as in flash-decoding (split-KV).
//
//   output[t][h] = output_scale * softmax(scale * q[t][h] . K^T + bias) . V, over the keys that token t sees
//
// The scores may have a soft cap, the softmax a sink, and the output a gate.
//
// Shapes: see `attention.cuh`. head_dim is FLASH_DIM and value_dim is FLASH_VALUE_DIM, both multiples of 16. A model's
// second size of heads has kernels of its own, with SECOND_ before each macro.
// Tiling: the host lists work items (`ops/src/split_kv.rs`). An item is some tokens of one sequence, and a range of
// their keys. A block takes one item for one KV head, or for a part of its group if that has more heads than a tile has
// rows. `flash_tile.cuh` says what its warps and threads do. By default:
//
//   kernel          head_dim    warps x slices   query rows             keys per stage   stages
//   flash_prefill   up to 128   4 x 1            128                    32               2
//                   up to 256   4 x 1            64                     32               2
//                   above       4 x 2            64                     16               3, or 2 if those do not fit
//   flash_decode    up to 256   1 x 1            16                     16               3
//                   above       1 x 4            16                     16               3, or 2 if those do not fit
//
// With a group of more than 16, decoding takes `flash_prefill` too.
//
// A block that covers all of its tokens' keys writes the output. Otherwise it writes a partial result, and
// `flash_merge` combines those.
#include "flash_tile.cuh"

extern __shared__ uint4 flash_memory[];

// The `first_slot` of an item that is not split.
constexpr u32 WHOLE = 0xffffffff;

// `split_kv.rs` describes both, and has the same layouts. No kernel writes them, so they may be read before `pdl_wait`.
struct WorkItem { u32 first_token, tokens, first_key, end_key, first_slot; };
struct Merge { u32 first_token, tokens, first_slot, splits; };

// A partial result for one query: its weighted values, then its softmax's maximum and sum, padded to 32 bytes.
template <u32 VALUE_DIM>
__device__ inline float* partial(const Attention& op, u32 slot, u32 head) {
  return op.partials + ((u64)slot * op.heads + head) * (VALUE_DIM + 8);
}

// A block for each work item and each `tile_heads` heads. Blocks that read the same keys are adjacent, and so run
// together and share them in the L2 cache.
template <u32 DIM, u32 VALUE_DIM, u32... SIZES>
__device__ __forceinline__ void attend_to_item(const Attention& op, const WorkItem* items) {
  using Tile = FlashTile<DIM, VALUE_DIM, SIZES...>;
  pdl_launch_dependents();
  u32 blocks_each = op.heads / op.tile_heads;
  const WorkItem& item = items[blockIdx.x / blocks_each];
  u32 tokens = __ldg(&item.tokens);
  if (tokens == 0) return;
  u32 first_head = blockIdx.x % blocks_each * op.tile_heads;
  Tile tile{op, *(typename Tile::Shared*)flash_memory, __ldg(&item.first_token), tokens, first_head};
  Keys keys = {__ldg(&item.first_key), __ldg(&item.end_key)};
  pdl_wait();

  tile.attend(keys);
  u32 first_slot = __ldg(&item.first_slot);
  if (first_slot == WHOLE) return tile.write_results();
#pragma unroll
  for (u32 own = 0; own < Tile::OWN_ROWS; own++) {
    u32 row = tile.own_row(own);
    if (!tile.is_used(row)) continue;
    tile.write_partial(own, partial<VALUE_DIM>(op, first_slot + row / op.tile_heads, tile.head_of(row)));
  }
}

// Combines the partial results of each split query. With m the largest max_s:
//
//   output = output_scale * sum_s(2^(max_s - m) * acc_s) / sum_s(2^(max_s - m) * total_s)
//
// A sink counts as one more split, with a total of 1 and no values.
// The grid is (merges, heads, tokens of a merge), and a thread takes one dimension.
template <u32 VALUE_DIM>
__device__ __forceinline__ void merge_splits(const Attention& op, const Merge* merges) {
  constexpr u32 BATCH = 16;
  pdl_launch_dependents();
  const Merge& merge = merges[blockIdx.x];
  u32 head = blockIdx.y, tokens = __ldg(&merge.tokens), splits = __ldg(&merge.splits);
  u32 token = __ldg(&merge.first_token) + blockIdx.z, slot = __ldg(&merge.first_slot) + blockIdx.z;
  // Even a block with no work must wait: the next kernel waits only for this one.
  pdl_wait();
  if (blockIdx.z >= tokens) return;

  float max = op.sink(head) * LOG2_E, total = op.sinks ? 1.0f : 0.0f, acc = 0.0f;
  for (u32 first = 0; first < splits; first += BATCH) {
    // This is bound by latency, so a batch of loads is issued before any is used.
    float2 softmax[BATCH];
    float values[BATCH], new_max = max;
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) {
      const float* part = partial<VALUE_DIM>(op, slot + (first + i) * tokens, head);
      softmax[i] = first + i < splits ? *(const float2*)(part + VALUE_DIM) : float2{minus_infinity(), 0.0f};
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
  Vec<float, 1> value = {acc / total * op.output_scale};
  store(op.result(token, head) + threadIdx.x, op.gates ? op.gated(value, token, head, threadIdx.x) : value);
}

// `attention_variant.rs` chooses the sizes. A tile without slices leaves registers for a second block.
#define FLASH_KERNEL(name, HEAD, TILE)                                                                         \
  extern "C" __global__ void __launch_bounds__(WARP * TILE##_WARPS * TILE##_SLICES, TILE##_SLICES > 1 ? 1 : 2) \
      name(Attention op, const WorkItem* items) {                                                              \
    attend_to_item<HEAD##_DIM, HEAD##_VALUE_DIM, TILE##_WARPS, TILE##_STRIPS, TILE##_SLICES, TILE##_STAGES,    \
                   TILE##_KEYS>(op, items);                                                                    \
  }

FLASH_KERNEL(flash_prefill, FLASH, PREFILL)
FLASH_KERNEL(flash_decode, FLASH, DECODE)
extern "C" __global__ void flash_merge(Attention op, const Merge* merges) { merge_splits<FLASH_VALUE_DIM>(op, merges); }

#ifdef SECOND_FLASH_DIM
FLASH_KERNEL(second_flash_prefill, SECOND_FLASH, SECOND_PREFILL)
FLASH_KERNEL(second_flash_decode, SECOND_FLASH, SECOND_DECODE)
extern "C" __global__ void second_flash_merge(Attention op, const Merge* merges) {
  merge_splits<SECOND_FLASH_VALUE_DIM>(op, merges);
}
#endif
