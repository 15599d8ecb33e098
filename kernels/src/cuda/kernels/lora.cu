// AddLora on tensor cores, as Punica's SGMV: two launches over tiles of up to 16 rows that have the same adapter.
//
//   lora_shrink: shrunk[part][t][slice] = A[slot][slice] . input[t], over one part of the depth
//   lora_expand: output[t][slice] += scaling * B[slot][slice] . (the sum of the parts of shrunk[t][slice])
//
// Shapes: A is [rank][depth] and B is [width][rank], with rank and width padded to multiples of 16. The rank is in the
// slot's header, and the tiles are data, so the grids cover the most that could be needed, and a graph can replay them.
// Tiling: shrink's grid is (tiles, 16 ranks of a slice, parts). Its warps share the part's depth, and add their sums in
// shared memory. The parts keep a decode step from running on only a few SMs, and need no atomics, so every rank gets
// the same bits. Expand's grid is (tiles, 256 outputs, slices), with 64 outputs to a warp. In both, a thread loads
// adjacent depths of both sides, which are other depths than `mma` expects, but a dot product is the same if both of
// its sides are permuted alike.
#include "tensor_core.cuh"
#include "vector.cuh"

// `ops/src/lora.rs` has the same layouts.
struct LoraTile {
  u32 slot, count, rows[16];
};

struct alignas(8) LoraHeader {
  u32 rank;
  float scaling;
};

// `lora.rs` has the same layouts.
struct LoraSlice {
  // In a slot, in elements.
  u64 a, b;
  u32 first_column, width;
};

struct Lora {
  static constexpr u32 SHRINK_WARPS = 8, WARP_DEPTH = 128, EXPAND_WARPS = 4, WARP_COLUMNS = 64;

  const half *input, *slots;
  const LoraTile* tiles;
  float* shrunk;
  F32OrHalf output;
  LoraSlice slices[4];
  u64 slot_elements;
  u32 rows, depth, width, max_rank, shrunk_width, parts;

  // An index that is known only at run time would move all the parameters to local memory.
  __device__ LoraSlice slice_at(u32 index) const {
    return index == 0 ? slices[0] : index == 1 ? slices[1] : index == 2 ? slices[2] : slices[3];
  }

  // Eight values of a row from `column` on, with zeros past its end.
  template <bool IS_ALIGNED>
  __device__ uint4 eight(const half* row, u32 column) const {
    if (IS_ALIGNED) return column < depth ? *(const uint4*)(row + column) : uint4{};
    auto one = [&](u32 i) -> u32 { return column + i < depth ? row[column + i] : 0; };
    return {one(0) | one(1) << 16, one(2) | one(3) << 16, one(4) | one(5) << 16, one(6) | one(7) << 16};
  }

  // This warp's share of the tile's rows times 16 rows of A. Loads go in batches, to hide their latency.
  template <bool IS_ALIGNED>
  __device__ void multiply_by_a(float (&sums)[2][4], const LoraTile* tile, u32 count, const half* a) const {
    constexpr u32 BATCH = IS_ALIGNED ? WARP_DEPTH / 32 : 1, STEP = 32 * BATCH;
    u32 quad = threadIdx.x % WARP / 4, pair = threadIdx.x % 4;
    const half* own[2] = {input + (u64)tile->rows[quad] * depth, input + (u64)tile->rows[quad + 8] * depth};
    u32 start = (blockIdx.z * SHRINK_WARPS + threadIdx.x / WARP) * STEP;
    for (u32 first = start; first < depth; first += parts * SHRINK_WARPS * STEP) {
      uint4 inputs[BATCH][2] = {}, weights[BATCH][2];
#pragma unroll
      for (u32 i = 0; i < 2 * BATCH; i++) {
        u32 row = quad + 8 * (i % 2), column = first + i / 2 * 32 + pair * 8;
        weights[i / 2][i % 2] = eight<IS_ALIGNED>(a + (u64)row * depth, column);
        if (row < count) inputs[i / 2][i % 2] = eight<IS_ALIGNED>(own[i % 2], column);
      }
#pragma unroll
      for (u32 i = 0; i < 2 * BATCH; i++) {
        uint4 upper = inputs[i / 2][0], lower = inputs[i / 2][1], by = weights[i / 2][i % 2];
        mma(sums[i % 2], {upper.x, lower.x, upper.y, lower.y}, by.x, by.y);
        mma(sums[i % 2], {upper.z, lower.z, upper.w, lower.w}, by.z, by.w);
      }
    }
  }

  // Four values of a row of shrink's result, summed over the parts and rounded.
  __device__ uint2 shrunk_four(u32 row, u32 column) const {
    Vec<float, 4> sum = {};
    const float* first = shrunk + (u64)row * shrunk_width + column;
    for (u32 part = 0; part < parts; part++) sum = sum + load<4>(first + (u64)part * rows * shrunk_width);
    return {narrow_pair(sum.at[0], sum.at[1]), narrow_pair(sum.at[2], sum.at[3])};
  }
};

extern "C" __global__ void __launch_bounds__(Lora::SHRINK_WARPS* WARP) lora_shrink(Lora op) {
  pdl_launch_and_wait();
  const LoraTile* tile = op.tiles + blockIdx.x;
  u32 count = tile->count, slice = blockIdx.y * 16 / op.max_rank, first_rank = blockIdx.y * 16 % op.max_rank;
  if (count == 0) return;
  const half* slot = op.slots + tile->slot * op.slot_elements;
  if (first_rank >= ((const LoraHeader*)slot)[slice].rank) return;

  const half* a = slot + op.slice_at(slice).a + (u64)first_rank * op.depth;
  float sums[2][4] = {};
  bool is_aligned = op.depth % 8 == 0 && (u64)op.input % 16 == 0;
  is_aligned ? op.multiply_by_a<true>(sums, tile, count, a) : op.multiply_by_a<false>(sums, tile, count, a);

  // The padding puts the four rows that half a warp writes in different banks.
  __shared__ __align__(8) float of_warp[Lora::SHRINK_WARPS][16][24];
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    float* target = &of_warp[threadIdx.x / WARP][threadIdx.x % WARP / 4 + 8 * (i % 2)][i / 2 * 8 + threadIdx.x % 4 * 2];
    store(target, Vec<float, 2>{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]});
  }
  __syncthreads();
  u32 row = threadIdx.x / 16, column = threadIdx.x % 16;
  if (row >= count) return;
  float sum = 0.0f;
#pragma unroll
  for (u32 warp = 0; warp < Lora::SHRINK_WARPS; warp++) sum += of_warp[warp][row][column];
  op.shrunk[((u64)blockIdx.z * op.rows + tile->rows[row]) * op.shrunk_width + blockIdx.y * 16 + column] = sum;
}

// All loads come first, since none could pass a store, and each would then wait for the one before.
template <u32 COUNT, typename T, typename IsWanted, typename Index, typename Update>
__device__ inline void add_fours(T* output, IsWanted is_wanted, Index index, Update update) {
  Vec<float, 4> old[COUNT] = {};
#pragma unroll
  for (u32 i = 0; i < COUNT; i++)
    if (is_wanted(i)) old[i] = load<4>(output + index(i));
#pragma unroll
  for (u32 i = 0; i < COUNT; i++)
    if (is_wanted(i)) store(output + index(i), old[i] + update(i));
}

extern "C" __global__ void __launch_bounds__(Lora::EXPAND_WARPS* WARP) lora_expand(Lora op) {
  constexpr u32 PANELS = Lora::WARP_COLUMNS / 16;
  pdl_launch_and_wait();
  const LoraTile* tile = op.tiles + blockIdx.x;
  LoraSlice slice = op.slice_at(blockIdx.z);
  u32 count = tile->count, first = (blockIdx.y * Lora::EXPAND_WARPS + threadIdx.x / WARP) * Lora::WARP_COLUMNS;
  if (count == 0 || first >= slice.width) return;
  const half* slot = op.slots + tile->slot * op.slot_elements;
  LoraHeader header = ((const LoraHeader*)slot)[blockIdx.z];
  if (header.rank == 0) return;

  u32 quad = threadIdx.x % WARP / 4, pair = threadIdx.x % 4, own[2] = {tile->rows[quad], tile->rows[quad + 8]};
  float sums[2 * PANELS][4] = {};
  for (u32 depth = pair * 4; depth < header.rank; depth += 16) {
    uint2 weights[2 * PANELS] = {}, inputs[2] = {};
#pragma unroll
    for (u32 i = 0; i < 2 * PANELS; i++) {
      // The halves of a panel interleave their rows, so that a thread gets 4 adjacent columns of the output.
      u32 panel = first + i / 2 * 16, row = panel + quad / 2 * 4 + i % 2 * 2 + quad % 2;
      if (panel < slice.width) weights[i] = *(const uint2*)(slot + slice.b + (u64)row * header.rank + depth);
    }
#pragma unroll
    for (u32 i = 0; i < 2; i++)
      if (quad + 8 * i < count) inputs[i] = op.shrunk_four(own[i], blockIdx.z * op.max_rank + depth);
#pragma unroll
    for (u32 i = 0; i < 2 * PANELS; i++)
      mma(sums[i], {inputs[0].x, inputs[1].x, inputs[0].y, inputs[1].y}, weights[i].x, weights[i].y);
  }

  u64 starts[2] = {(u64)own[0] * op.width + slice.first_column, (u64)own[1] * op.width + slice.first_column};
  auto column = [&](u32 i) { return first + i / 2 * 16 + pair * 4; };
  auto is_wanted = [&](u32 i) { return quad + 8 * (i % 2) < count && column(i) < slice.width; };
  auto update = [&](u32 i) {
    const float *low = &sums[i / 2 * 2][i % 2 * 2], *high = &sums[i / 2 * 2 + 1][i % 2 * 2];
    return Vec<float, 4>{low[0], low[1], high[0], high[1]} * header.scaling;
  };
  auto index = [&](u32 i) { return starts[i % 2] + column(i); };
  if (can_vectorize(op.width | slice.first_column | slice.width, op.output.address())) {
    if (op.output.is_half) return add_fours<2 * PANELS>((half*)op.output.start, is_wanted, index, update);
    return add_fours<2 * PANELS>((float*)op.output.start, is_wanted, index, update);
  }
#pragma unroll
  for (u32 i = 0; i < 2 * PANELS * 4; i++) {
    u64 at = index(i / 4) + i % 4;
    if (is_wanted(i / 4) && column(i / 4) + i % 4 < slice.width)
      op.output.write(at, op.output.read<1>(at) + Vec<float, 1>{update(i / 4).at[i % 4]});
  }
}
