// FusedAddLayerNorm: adds a sublayer's output to the residual stream, and normalises that.
//
//   x = residual + update_scale * (update[0] + ... + update[parts - 1]) + update_bias
//   output = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias, or x itself if there is no weight
//   residual = normalizes_residual ? output : x
//
// Shapes and tiling are those of `norm.cu`. The variance has a pass of its own, since mean(x^2) - mean(x)^2 loses its
// digits if the mean is large. A thread reads back only the columns that it wrote.
#include "vector.cuh"

// `norm.rs` has the same layout.
struct FusedAddLayerNorm {
  float* residual;
  F32OrHalf update;
  const half *update_bias, *weight, *bias;  // Each may be null.
  const u32* rows;                          // May be null.
  half* output;
  u64 part_stride;
  u32 parts, width, starts_residual, normalizes_residual;
  float update_scale, epsilon;

  template <u32 N>
  __device__ void run() const {
    u64 start = (u64)(rows ? rows[blockIdx.x] : blockIdx.x) * width;
    float* row = residual + start;
    float sum = 0.0f, squares = 0.0f;
#pragma unroll 1
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      Vec<float, N> x = {};
      for (u32 part = 0; part < parts; part++) x = x + update.read<N>(part * part_stride + start + i);
      x = x * update_scale;
      if (update_bias) x = x + load<N>(update_bias + i);
      if (!starts_residual) x = x + load<N>(row + i);
      store(row + i, x);
      for (float value : x.at) sum += value;
    }
    float mean = block_reduce(sum, Add()) / width;
#pragma unroll 1
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      Vec<float, N> x = load<N>(row + i);
      for (float value : x.at) squares += (value - mean) * (value - mean);
    }
    float scale = rsqrtf(block_reduce(squares, Add()) / width + epsilon);
#pragma unroll 1
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      Vec<float, N> x = load<N>(row + i);
      if (weight) {
        Vec<float, N> weights = load<N>(weight + i);
        for (u32 j = 0; j < N; j++) x.at[j] = (x.at[j] - mean) * scale * weights.at[j];
      }
      if (bias) x = x + load<N>(bias + i);
      if (normalizes_residual) store(row + i, x);
      store(output + (u64)blockIdx.x * width + i, x);
    }
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) layer_norm(FusedAddLayerNorm op) {
  pdl_launch_and_wait();
  bool wide = can_vectorize(op.width, op.residual, op.update.address(), op.update_bias, op.weight, op.bias, op.output);
  wide ? op.run<4>() : op.run<1>();
}
