// The main loops of the dense and the grouped GEMM: output = input . W^T, on tensor cores, accumulated in f32.
//
// Shapes: input is [rows][depth] and W is [width][depth]. In GEMM terms M is rows, N is width and K is depth.
// Tiling: a block multiplies a `Tile` of input rows by one `part` of W's rows. A strip is 32 rows of W, which give 32
// output columns, and a piece is 32 depths of a strip. A warp multiplies one piece at a time. A thread holds 4 rows x 8
// adjacent depths of the piece, and gets 4 adjacent output columns for 2 of every 8 input rows.
//
// W is the A operand of `mma`, and goes there as it was loaded, without `ldmatrix`. `mma` expects other depths in each
// lane, but that does not matter: a dot product is the same if both of its sides are permuted alike.
#pragma once
#include "packed.cuh"
#include "tensor_core.cuh"
#include "vector.cuh"

// The rows of a strip, and the depths of a piece.
constexpr u32 STRIP = 32;
// CUDA's limit on static shared memory.
constexpr u32 MOST_SHARED_BYTES = 48 << 10;

// `variant.rs` gives these sizes, and SHARDWRIGHT_TILE_SIZES changes them.
static_assert(FEW_TILE % 8 == 0, "FEW_TILE must be a multiple of 8");
static_assert(FEW_TILE < MANY_TILE && MANY_TILE <= 128, "MANY_TILE must be above FEW_TILE, and at most 128");
static_assert(FEW_WARPS <= 16 && MANY_WARPS <= 16, "FEW_WARPS and MANY_WARPS must be at most 16");
static_assert(FEW_DEPTH % (2 * STRIP) == 0 && FEW_DEPTH <= 256, "FEW_DEPTH must be 64, 128, 192 or 256");
static_assert(MANY_TILE % (8 * MANY_WARPS) == 0, "MANY_TILE must be a multiple of 8 times MANY_WARPS");
static_assert(MANY_STAGES >= 2 && MANY_HALF_STAGES >= 2, "MANY_STAGES and MANY_HALF_STAGES must be at least 2");

struct Tile {
  const half* inputs;
  const u32* gathered;  // If not null, the row of `inputs` for each row of the output.
  F32OrHalf outputs;
  u32 start, rows;
  u32 first_weight, width;  // The rows of the weights that make up the output's columns.
  u32 part;
  const half* bias = nullptr;  // If not null, a value for each row of the weights.
  float bias_scale = 0.0f;

  // A `row` past the tile's end is clamped to its last row.
  __device__ const half* input(u32 row, u32 depth) const {
    row = start + min(row, rows - 1);
    return inputs + (u64)(gathered ? gathered[row] : row) * depth;
  }

  // What is added to `column` of the output and the next three.
  __device__ Vec<float, 4> bias_at(u32 column) const {
    Vec<float, 4> values = {};
    for (u32 i = 0; i < 4; i++)
      if (bias && column + i < width) values.at[i] = bias_scale * widen(bias[first_weight + column + i]);
    return values;
  }

  __device__ void write(u32 row, u32 column, Vec<float, 4> sums) const {
    if (row >= rows || column >= width) return;
    u64 at = (u64)(start + row) * width + column;
    if (can_vectorize(width, outputs.address())) return outputs.write(at, sums);
    for (u32 i = 0; i < 4; i++)
      if (column + i < width) outputs.write(at + i, Vec<float, 1>{sums.at[i]});
  }
};

// Loads this lane's part of the piece at `row` and `depth`. Past the end of the depth `piece` keeps its old value,
// which is then multiplied by zeros. A piece that `follows` another lacks the scales that they share.
template <typename Weights>
__device__ inline void fetch_piece(typename Weights::Fetched& piece, const Weights& weights, u32 row, u32 depth,
                                   bool follows) {
  row += threadIdx.x % WARP / 4 * 4, depth += threadIdx.x % 4 * 8;
  if (depth >= weights.depth) return;
  if (follows) weights.fetch_next(piece, row, depth);
  else piece = weights.fetch(row, depth);
}

// A warp's accumulators, for one strip and ROWS rows of the input.
template <u32 ROWS>
struct StripSums {
  float sums[ROWS / 8][2][4] = {};

  // Adds one piece. `input(eight)` gives the 8 values of input row `8 * eight + lane / 4` at this lane's depths.
  template <typename Weights, typename Input>
  __device__ __forceinline__ void add(const typename Weights::Fetched& piece, Input input) {
    uint4 rows[4];
#pragma unroll
    for (u32 row = 0; row < 4; row++) rows[row] = Weights::decode(piece, row);
#pragma unroll
    for (u32 eight = 0; eight < ROWS / 8; eight++) {
      uint4 by = input(eight);
#pragma unroll
      for (u32 m = 0; m < 2; m++) {
        uint4 upper = rows[2 * m], lower = rows[2 * m + 1];
        mma(sums[eight][m], {upper.x, lower.x, upper.y, lower.y}, by.x, by.y);
        mma(sums[eight][m], {upper.z, lower.z, upper.w, lower.w}, by.z, by.w);
      }
    }
  }

  // Calls `take(input row, column in the strip, the sums of that column and the next three)`.
  template <typename Take>
  __device__ __forceinline__ void each(Take take) const {
#pragma unroll
    for (u32 i = 0; i < ROWS / 4; i++) {
      const float(&low)[4] = sums[i / 2][0], (&high)[4] = sums[i / 2][1];
      Vec<float, 4> four = {low[i % 2], low[i % 2 + 2], high[i % 2], high[i % 2 + 2]};
      take(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, threadIdx.x % WARP / 4 * 4, four);
    }
  }
};

// For decoding, which is bound by memory bandwidth: split-K within a block, to keep many loads in flight.
// The block takes STRIPS strips. Each warp takes FEW_DEPTH depths at a time, straight from global memory into
// registers, and the warps' sums are added through shared memory at the end. The first weights are loaded before
// `pdl_wait`.
template <u32 ROWS, u32 STRIPS = 1, typename Weights>
__device__ __forceinline__ void few_rows(const Tile& tile, const Weights& weights) {
  constexpr u32 PIECES = FEW_DEPTH / STRIP;
  // How many pieces' inputs are loaded at once: all, unless the weights take too many registers.
  constexpr bool IS_TIGHT = STRIPS > 1 || (ROWS > 8 && sizeof(typename Weights::Fetched) > 32);
  constexpr u32 BATCH = IS_TIGHT ? PIECES / 2 : PIECES;
  u32 warp = threadIdx.x / WARP, warps = blockDim.x / WARP, quad = threadIdx.x % WARP / 4;
  u32 first_column = tile.part * STRIPS * STRIP, start = warp * PIECES * STRIP, sweep = warps * PIECES * STRIP;
  typename Weights::Fetched pieces[STRIPS][PIECES] = {};
  auto fetch = [&](u32 strip, u32 piece, u32 first_depth) {
    u32 row = tile.first_weight + first_column + strip * STRIP;
    fetch_piece(pieces[strip][piece], weights, row, first_depth + piece * STRIP, piece > 0);
  };
#pragma unroll
  for (u32 i = 0; i < STRIPS * PIECES; i++) fetch(i % STRIPS, i / STRIPS, start);
  // In straight-line code ptxas may hoist the wait above those loads, as it did for int4. It does not hoist it out of a
  // loop. This loop runs once, because gridDim.z is 1.
  u32 waits = 0;
#pragma unroll 1
  do pdl_wait();
  while (++waits < gridDim.z);

  const half* inputs[ROWS / 8];
#pragma unroll
  for (u32 eight = 0; eight < ROWS / 8; eight++) inputs[eight] = tile.input(8 * eight + quad, weights.depth);
  // The loop needs every register, so what only its end needs waits here.
  __shared__ uint2 parked;
  if (threadIdx.x == 0) parked = {tile.start, tile.first_weight};
  StripSums<ROWS> strips[STRIPS];
  for (; start < weights.depth; start += sweep) {
    typename Weights::Fetched whole[STRIPS];
#pragma unroll
    for (u32 first = 0; first < PIECES; first += BATCH) {
      uint4 values[BATCH][ROWS / 8] = {};
#pragma unroll
      for (u32 i = 0; i < BATCH; i++)
#pragma unroll
        for (u32 eight = 0; eight < ROWS / 8; eight++) {
          u32 depth = start + (first + i) * STRIP + threadIdx.x % 4 * 8;
          bool wanted = depth < weights.depth && 8 * eight + quad < tile.rows;
          if (wanted) values[i][eight] = *(const uint4*)(inputs[eight] + depth);
        }
#pragma unroll
      for (u32 i = 0; i < BATCH * STRIPS; i++) {
        u32 strip = i % STRIPS, piece = first + i / STRIPS;
        const typename Weights::Fetched& own = pieces[strip][piece];
        whole[strip] = piece > 0 ? weights.joined(whole[strip], own, start + piece * STRIP) : own;
        strips[strip].template add<Weights>(whole[strip], [&](u32 eight) { return values[i / STRIPS][eight]; });
        fetch(strip, piece, start + sweep);
      }
    }
  }

  // The padding spreads a warp's stores over all banks.
  constexpr u32 FOURS = STRIPS * STRIP / 4;
  __shared__ Vec<float, 4> of_warp[FEW_WARPS][ROWS][FOURS + 1];
  static_assert(sizeof(of_warp) + sizeof(parked) <= MOST_SHARED_BYTES,
                "over 48 KiB of shared memory: lower FEW_WARPS or FEW_TILE");
#pragma unroll
  for (u32 i = 0; i < STRIPS; i++)
    strips[i].each([&](u32 row, u32 at, Vec<float, 4> sums) { of_warp[warp][row][(i * STRIP + at) / 4] = sums; });
  __syncthreads();
  Tile own = tile;
  own.start = parked.x, own.first_weight = parked.y;
  for (u32 row = threadIdx.x / FOURS, four = threadIdx.x % FOURS; row < tile.rows; row += blockDim.x / FOURS) {
    Vec<float, 4> sums = own.bias_at(first_column + 4 * four);
    for (u32 other = 0; other < warps; other++) sums = sums + load<4>(of_warp[other][row][four].at);
    own.write(row, first_column + 4 * four, sums);
  }
}

// For larger batches: each warp takes a strip of its own over the whole depth, and all share the tile's input.
// Input and weights come through a ring of `cp.async` stages in shared memory, each one piece deep. While one stage is
// multiplied, the others are loading.
template <typename Weights>
__device__ __forceinline__ void many_rows(const Tile& tile, const Weights& weights) {
  constexpr u32 STAGES = Weights::STAGES, THREADS = MANY_WARPS * WARP, COPIES = MANY_TILE * 4 / THREADS;
  struct Stage {
    // A row is four 16-byte chunks, so a warp reads eight rows contiguously, with no bank conflicts.
    uint4 input[MANY_TILE * 4];
    typename Weights::Staged strips[MANY_WARPS];
  };
  static_assert(STAGES * sizeof(Stage) <= MOST_SHARED_BYTES,
                "over 48 KiB of shared memory: lower MANY_STAGES, MANY_HALF_STAGES, MANY_TILE or MANY_WARPS");
  __shared__ Stage ring[STAGES];
  pdl_wait();
  u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pieces = divide_up(weights.depth, STRIP);
  u32 first_column = (tile.part * MANY_WARPS + warp) * STRIP;
  const half* inputs[COPIES];
#pragma unroll
  for (u32 i = 0; i < COPIES; i++) inputs[i] = tile.input((i * THREADS + threadIdx.x) / 4, weights.depth);

  // Past the last piece an empty group is committed, so that the wait below can always count the same number.
  auto load = [&](Stage& stage, u32 piece) {
    if (piece < pieces) {
      u32 depth = piece * STRIP + lane % 4 * 8;
      weights.stage(stage.strips[warp], tile.first_weight + first_column + lane / 4 * 4, depth);
#pragma unroll
      for (u32 i = 0; i < COPIES; i++)
        cp_async(&stage.input[i * THREADS + threadIdx.x], inputs[i] + min(depth, weights.depth - 8),
                   depth < weights.depth);
    }
    cp_async_commit();
  };
#pragma unroll
  for (u32 piece = 0; piece < STAGES - 1; piece++) load(ring[piece], piece);

  StripSums<MANY_TILE> strip;
  for (u32 piece = 0; piece < pieces; piece++) {
    cp_async_wait<STAGES - 2>();
    // After this, every thread's copies of this piece have arrived, and the previous stage is free to be refilled.
    __syncthreads();
    const Stage& stage = ring[piece % STAGES];
    typename Weights::Fetched fetched = Weights::read(stage.strips[warp]);
    load(ring[(piece + STAGES - 1) % STAGES], piece + STAGES - 1);
    strip.template add<Weights>(fetched, [&](u32 eight) { return stage.input[eight * WARP + lane]; });
  }
  Vec<float, 4> bias = tile.bias_at(first_column + lane / 4 * 4);
  strip.each([&](u32 row, u32 column, Vec<float, 4> sums) {
    tile.write(row, first_column + column, tile.bias ? sums + bias : sums);
  });
}

// Two blocks per SM limit a thread to 128 registers. From sm_100 the kernel needs a few more, so it asks for one block.
#define FEW_BOUNDS __launch_bounds__(FEW_WARPS * WARP, __CUDA_ARCH__ < 1000 ? 2 : 1)
// Twelve warps per SM leave a thread 168 registers. Without a number, ptxas may spill to fit sixteen.
#define MANY_BOUNDS __launch_bounds__(MANY_WARPS * WARP, MANY_TILE <= 64 && MANY_WARPS <= 12 ? 12 / MANY_WARPS : 1)
