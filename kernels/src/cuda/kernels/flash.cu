// Attention for prefill and for decode. Both are `FlashTile`, given different parts of the work.
#include "flash_tile.cuh"

extern __shared__ uint4 flash_memory[];

// A split's result for one query: its weighted values, then its maximum and total, in whole sectors.
constexpr u32 PARTIAL_FLOATS = FLASH_DIM + 8;
// A shorter split would spend more on its partial result than on its keys.
constexpr u32 LEAST_SPLIT_KEYS = 2 * STAGE_KEYS;

__device__ inline Keys from_block_start(Keys keys) { return {keys.begin / BLOCK_TOKENS * BLOCK_TOKENS, keys.end}; }

// The grid's x covers the tokens from `first` to `end`, last first since those have the most keys.
// Its y is the KV head.
extern "C" __global__ void __launch_bounds__(PREFILL_WARPS * WARP) flash_prefill(Attention op, u32 first, u32 end) {
  using Tile = FlashTile<PREFILL_WARPS>;
  u32 most = Tile::ROWS / op.group();
  first += (gridDim.x - 1 - blockIdx.x) * most;
  end = min(end, first + most);
  // Where these tokens are of several sequences, each takes its turn.
  for (u32 next; first < end; first = next) {
    const u32* sequence = op.cache.table_starts;
    for (next = end; sequence[next - 1] != sequence[first];) next--;
    Tile tile{op, *(Tile::Shared*)flash_memory, first, next - first, blockIdx.y};
    tile.attend(from_block_start({op.visible_to(first).begin, op.visible_to(next - 1).end}));
    tile.write_results();
  }
}

// How one token's keys are shared out. The position is read here, not by the host, so a graph can replay this.
struct Splits {
  Keys all;
  u32 keys_each;

  __device__ Splits(const Attention& op, u32 token) : all(from_block_start(op.visible_to(token))) {
    keys_each = max(LEAST_SPLIT_KEYS, divide_up(all.end - all.begin, op.splits * STAGE_KEYS) * STAGE_KEYS);
  }
  __device__ u32 used() const { return divide_up(all.end - all.begin, keys_each); }
  __device__ Keys keys(u32 split) const {
    return {all.begin + split * keys_each, min(all.end, all.begin + (split + 1) * keys_each)};
  }
};

__device__ inline float* partial(const Attention& op, u32 token, u32 head, u32 split) {
  return op.partials + (((u64)token * op.heads + head) * op.splits + split) * PARTIAL_FLOATS;
}

// A warp per token, KV head and split, so that even one sequence keeps the whole GPU reading.
extern "C" __global__ void __launch_bounds__(WARP) flash_decode(Attention op) {
  using Tile = FlashTile<1>;
  u32 token = blockIdx.x, split = blockIdx.z;
  Splits splits(op, token);
  if (split >= splits.used()) return;
  Tile tile{op, *(Tile::Shared*)flash_memory, token, 1, blockIdx.y};
  tile.attend(splits.keys(split));
  if (op.splits == 1) return tile.write_results();
#pragma unroll
  for (u32 which = 0; which < 2; which++) {
    if (!tile.is_used(tile.own_row(which))) continue;
    float2* pairs = (float2*)partial(op, token, tile.head_of(tile.own_row(which)), split) + tile.lane() % 4;
#pragma unroll
    for (u32 chunk = 0; chunk < ROW_CHUNKS; chunk++)
      pairs[4 * chunk] = {tile.mixed[chunk][2 * which], tile.mixed[chunk][2 * which + 1]};
    pairs[4 * ROW_CHUNKS] = {tile.max[which], tile.total[which]};
  }
}

// A block per token and head, and a thread per dimension.
extern "C" __global__ void flash_merge(Attention op) {
  u32 token = blockIdx.x, head = blockIdx.y, used = Splits(op, token).used();
  float max = minus_infinity(), total = 0.0f, mixed = 0.0f;
#pragma unroll 8
  for (u32 split = 0; split < used; split++) {
    const float* part = partial(op, token, head, split);
    float2 softmax = *(const float2*)(part + FLASH_DIM);
    float new_max = fmaxf(max, softmax.x);
    float kept = power_of_two(max - new_max), weight = power_of_two(softmax.x - new_max);
    max = new_max;
    total = total * kept + softmax.y * weight;
    mixed = mixed * kept + part[threadIdx.x] * weight;
  }
  op.result(token, head)[threadIdx.x] = narrow(mixed / total);
}
