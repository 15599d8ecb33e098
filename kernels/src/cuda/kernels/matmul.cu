// MatMul: the dense GEMM for small batches and for quantised weights. cuBLAS takes the rest.
//
//   output = input . W^T, accumulated in f32
//
// Shapes: input is 16-bit [tokens][depth]. W is [width][depth], 16-bit or quantised. output is f32 or 16-bit
// [tokens][width].
// Tiling: the grid is flat, with a block for each tile of tokens and block of columns. `product.cuh` says what warps
// and threads do. By default:
//
//   kernel          tokens x columns of a block   main loop
//   matmul_8_*      8 x 32                        few_rows
//   matmul_wide_*   8 x 64                        few_rows; `BlockWeights` only
//   matmul_few_*    16 x 32                       few_rows
//   matmul_many_*   64 x 128                      many_rows; quantised weights only
//
// The other kernels here convert matrices for cuBLAS and cuBLASLt.
#include "product.cuh"

// `product.rs` has the same layout.
struct Product {
  const half* input;
  F32OrHalf output;
  u32 tokens;

  // Consecutive blocks take the same columns, so all but the first find those weights in the L2 cache.
  __device__ Tile tile(u32 size, const Weights& weights) const {
    pdl_launch_dependents();
    u32 tiles = divide_up(tokens, size), start = blockIdx.x % tiles * size;
    u32 rows = min(size, tokens - start);
    return {input, nullptr, output, start, rows, 0, weights.rows, blockIdx.x / tiles};
  }
};

// widen_*: dequantises W into a row-major 16-bit [rows][depth] matrix, for cuBLAS.
// The grid is (rows / 32, depth / 256). A warp takes 32 rows x 32 columns, and a thread 4 rows x 8 columns.
template <typename Weights>
__device__ inline void widen_strip(const Weights& weights, half* output) {
  // The next kernel is not let in early: cuBLAS may take `output` for constant weights, and read it before its wait.
  pdl_wait();
  u32 row = blockIdx.x * STRIP + threadIdx.x % WARP / 4 * 4;
  u32 depth = (blockIdx.y * blockDim.x + threadIdx.x) / WARP * STRIP + threadIdx.x % 4 * 8;
  if (depth >= weights.depth) return;
  typename Weights::Fetched fetched = weights.fetch(row, depth);
#pragma unroll
  for (u32 i = 0; i < 4; i++)
    if (row + i < weights.rows) *(uint4*)(output + (u64)(row + i) * weights.depth + depth) = weights.decode(fetched, i);
}

#define FEW(format, Type)                                                                   \
  extern "C" __global__ void FEW_BOUNDS matmul_8_##format(Product op, Type weights) {       \
    few_rows<8>(op.tile(8, weights), weights);                                              \
  }                                                                                         \
  extern "C" __global__ void FEW_BOUNDS matmul_few_##format(Product op, Type weights) {     \
    few_rows<FEW_TILE>(op.tile(FEW_TILE, weights), weights);                                \
  }
#define MANY(format, Type)                                                                  \
  extern "C" __global__ void MANY_BOUNDS matmul_many_##format(Product op, Type weights) {   \
    many_rows(op.tile(MANY_TILE, weights), weights);                                        \
  }                                                                                         \
  extern "C" __global__ void widen_##format(Type weights, half* output) { widen_strip(weights, output); }
#define WIDE(format, Type)                                                                  \
  extern "C" __global__ void FEW_BOUNDS matmul_wide_##format(Product op, Type weights) {    \
    few_rows<8, 2>(op.tile(8, weights), weights);                                           \
  }

FEW(half, HalfWeights)
FOR_EACH_PACKING(FEW)
FOR_EACH_PACKING(MANY)
FOR_EACH_BLOCK_PACKING(WIDE)
#undef WIDE
#undef FEW
#undef MANY

#if HAS_FP8
// The kernels around an FP8 product by cuBLASLt. `matmul/fp8.rs` says how they fit together.

constexpr u32 FP8_BLOCK = 128;

// `matmul/fp8.rs` has the same layout.
struct Quantize {
  enum Mode : u32 { STATIC, TENSOR, TOKEN, GROUP, MEASURE };
  const half* input;  // [tokens][depth]
  fp8* codes;         // [tokens][depth]
  // [tokens], or [depth / 128][tokens] if `by_group`. MEASURE stores each token's maximum after them.
  float* scales;
  u32 depth;
  Mode mode;
  float static_scale;
  u32 by_group;
};

__device__ inline bool is_finite(float value) { return (__float_as_uint(value) & 0x7f800000) != 0x7f800000; }

// The largest magnitude. NaN and infinity are left out, so that they do not spoil a scale that other tokens share.
__device__ inline float largest_of(const Vec<float, 8>& values) {
  float largest = 0.0f;
#pragma unroll
  for (u32 i = 0; i < 8; i++) largest = fmaxf(largest, is_finite(values.at[i]) ? fabsf(values.at[i]) : 0.0f);
  return largest;
}

__device__ inline float scale_for(float largest) { return fmaxf(largest, 1e-12f) / 448.0f; }

__device__ inline Vec<float, 8> load_eight(const half* source) {
  uint4 bits = *(const uint4*)source;
  auto low = [](u32 pair) { return widen((half)pair); };
  auto high = [](u32 pair) { return widen((half)(pair >> 16)); };
  return {low(bits.x), high(bits.x), low(bits.y), high(bits.y), low(bits.z), high(bits.z), low(bits.w), high(bits.w)};
}

// Quantises the input: codes = fp8(input / scale). The scale is static, or max|input| / 448 over the tensor, the token
// or a group of 128 values. For the tensor, a launch with MEASURE first finds each token's maximum.
// A block takes one token, and a thread 8 adjacent values at a time, so half a warp covers a group.
extern "C" __global__ void quantize_fp8(Quantize op) {
  pdl_launch_and_wait();
  u32 token = blockIdx.x, tokens = gridDim.x;
  const half* row = op.input + (u64)token * op.depth;
  float* largest_by_token = op.scales + (u64)max(op.depth / FP8_BLOCK, 1u) * tokens;
  float scale = op.static_scale, largest = 0.0f;
  if (op.mode != Quantize::STATIC && op.mode != Quantize::GROUP) {
    if (op.mode == Quantize::TENSOR)
      for (u32 i = threadIdx.x; i < tokens; i += blockDim.x) largest = fmaxf(largest, largest_by_token[i]);
    else
      for (u32 i = threadIdx.x * 8; i < op.depth; i += blockDim.x * 8)
        largest = fmaxf(largest, largest_of(load_eight(row + i)));
    largest = block_reduce(largest, Max());
    scale = scale_for(largest);
  }
  if (op.mode == Quantize::MEASURE) {
    if (threadIdx.x == 0) largest_by_token[token] = largest;
    return;
  }

  for (u32 start = 0; start < op.depth; start += blockDim.x * 8) {
    u32 i = start + threadIdx.x * 8;
    Vec<float, 8> values = load_eight(row + min(i, op.depth - 8));
    if (op.mode == Quantize::GROUP) {
      largest = largest_of(values);
      for (u32 distance = 8; distance > 0; distance /= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
      scale = scale_for(largest);
    }
    float inverse = 1.0f / scale;
    u64 codes = 0;
#pragma unroll
    for (u32 j = 0; j < 8; j++)  // 0x7f is NaN.
      codes |= (u64)(is_finite(values.at[j]) ? narrow_to_fp8(values.at[j] * inverse).bits : 0x7f) << 8 * j;
    if (i < op.depth) {
      *(u64*)(op.codes + (u64)token * op.depth + i) = codes;
      if (op.by_group ? i % FP8_BLOCK == 0 : i == 0) op.scales[(u64)(i / FP8_BLOCK) * tokens + token] = scale;
    }
  }
}

// Copies packed FP8 weights into row-major codes [rows][depth] and f32 scales, for cuBLASLt. Every `shared`th row gives
// a scale: one for each 128 columns if `group_stride` is not 0, and otherwise one for the row.
// The grid is (rows / 32, depth / 512). A warp takes 32 rows x 64 columns, and a thread 4 rows x 16 columns.
extern "C" __global__ void unpack_fp8(PackedWeights<Fp8> weights, fp8* codes, float* scales, u32 shared,
                                      u32 row_stride, u32 group_stride) {
  pdl_wait();  // The next kernel is not let in early, as in `widen_strip`.
  u32 first = blockIdx.x * STRIP + threadIdx.x % WARP / 4 * 4;
  u32 column = (blockIdx.y * blockDim.x + threadIdx.x) / WARP * 64 + threadIdx.x % 4 * 16;
  if (first >= weights.rows || column >= weights.depth) return;
  PackedWeights<Fp8>::Fetched left = weights.fetch(first, column), right = weights.fetch(first, column + 8);
  bool has_scale = group_stride ? column % FP8_BLOCK == 0 : column == 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    u32 row = first + i;
    *(uint4*)(codes + (u64)row * weights.depth + column) = {
        of_row(left.words[0], i), of_row(left.words[1], i), of_row(right.words[0], i), of_row(right.words[1], i)};
    if (has_scale && (row & (shared - 1)) == 0)
      scales[(u64)(row / shared) * row_stride + (u64)(column / FP8_BLOCK) * group_stride] =
          scale_of(of_row(left.scale_zeros, i));
  }
}

// output[token][column] *= token_scales[token] * column_scales[column] * factor.
// The grid is (tokens, width / 1024), and a thread takes 4 adjacent columns.
extern "C" __global__ void rescale_fp8(F32OrHalf output, u32 stride, u32 width, const float* token_scales,
                                       const float* column_scales, float factor) {
  pdl_launch_and_wait();
  u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * 4;
  if (column >= width) return;
  Vec<float, 4> scales = load<4>(column_scales + column) * (token_scales[blockIdx.x] * factor);
  u64 at = (u64)blockIdx.x * stride + column;
  Vec<float, 4> sums = output.read<4>(at);
  for (u32 i = 0; i < 4; i++) sums.at[i] *= scales.at[i];
  output.write(at, sums);
}
#endif
