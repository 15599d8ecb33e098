// ExpertMatMul: the grouped GEMM of a mixture of experts.
//
//   output[r] = input[gathers ? token_of(r) : r] . W[expert of row r]^T + bias_scale * bias[expert of row r]
//
// Shapes: input is 16-bit [tokens][depth] if `gathers`, and otherwise [choices][depth]. The weights are
// [local experts * width][depth], 16-bit or quantised. output is f32 [choices][width], with its rows sorted by expert.
// Tiling: the grid is (tiles, column blocks). A tile is up to FEW_TILE or MANY_TILE rows of one expert, as
// `sort_choices` listed them, so an expert's weights are read once for each tile. The grid covers the most tiles that
// any routing can need, and blocks with an empty tile return at once. `product.cuh` says what warps and threads do.
// experts_wide_* is for steps of up to 8 tokens, and takes two strips as `matmul_wide_*` does.
#include "product.cuh"
#include "routing.cuh"

// `experts.rs` has the same layout.
struct ExpertProduct {
  Routing routing;
  const half* input;
  const half* bias;  // May be null.
  float* output;
  u32 width;  // Of the output: the rows of one expert's weights.
  u32 gathers;
  float bias_scale;

  // The router decides which weights to load, so nothing can be loaded before the wait.
  __device__ Tile tile() const {
    pdl_launch_and_wait();
    u32 tile = blockIdx.x, start = routing.tile_start(tile), first_weight = routing.tile_expert(tile) * width;
    const u32* gathered = gathers ? &routing.token_of(0) : nullptr;
    u32 rows = routing.tile_rows(tile);
    return {input, gathered, {output, false}, start, rows, first_weight, width, blockIdx.y, bias, bias_scale};
  }
};

#define EXPERTS(format, Type)                                                                    \
  extern "C" __global__ void FEW_BOUNDS experts_few_##format(ExpertProduct op, Type weights) {   \
    if (Tile tile = op.tile(); tile.rows > 0) few_rows<FEW_TILE>(tile, weights);                 \
  }                                                                                              \
  extern "C" __global__ void MANY_BOUNDS experts_many_##format(ExpertProduct op, Type weights) { \
    if (Tile tile = op.tile(); tile.rows > 0) many_rows(tile, weights);                          \
  }
#define WIDE(format, Type)                                                                       \
  extern "C" __global__ void FEW_BOUNDS experts_wide_##format(ExpertProduct op, Type weights) {  \
    if (Tile tile = op.tile(); tile.rows > 0) few_rows<8, 2>(tile, weights);                     \
  }

EXPERTS(half, HalfWeights)
FOR_EACH_PACKING(EXPERTS)
FOR_EACH_BLOCK_PACKING(WIDE)
#undef WIDE
#undef EXPERTS
