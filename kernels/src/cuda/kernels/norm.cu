// FusedAddRmsNorm: adds a sublayer's output to the residual stream, and normalises that for the next sublayer.
//
//   u = update_scale * (update[0] + ... + update[parts - 1]) + update_bias; the parts are an all-reduce's
//   u = rms_norm(u), if there is an `update_norm`
//   residual = residual_scale * (starts_residual ? u : residual + u), if there is an update
//   output = output_scale * rms_norm(residual), if there is an output,
//   where rms_norm(x) = x / sqrt(mean(x^2) + epsilon) * (offset + weight)
//
// Shapes: residual is f32 [tokens][width]. update is f32 or 16-bit [parts][tokens][width]. output is f32 or 16-bit,
// with a row for each token, or for each one listed in `rows`.
// Tiling: a block of up to 1024 threads takes one token, and sums the squares with a block reduction. A thread
// takes 4 adjacent columns at a time, or 1 if the rows are not aligned.
#include "rms.cuh"

// `norm.rs` has the same layout. All the pointers but the first may be null.
struct FusedAddRmsNorm {
  float* residual;
  F32OrHalf update;
  const half *update_bias, *residual_scale;
  const u32* rows;
  F32OrHalf output;
  RmsNorm update_norm, norm;
  u64 part_stride;
  u32 parts, width, starts_residual;
  float update_scale, output_scale;

  template <u32 N>
  __device__ Vec<float, N> update_at(u64 start, u32 i) const {
    Vec<float, N> sum = update.read<N>(start + i);
    for (u32 part = 1; part < parts; part++) sum = sum + update.read<N>(part * part_stride + start + i);
    return update_bias ? sum * update_scale + load<N>(update_bias + i) : sum * update_scale;
  }

  template <u32 N>
  __device__ float update_norm_scale(u64 start) const {
    float squares = 0.0f;
#pragma unroll 1
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) squares += sum_of_squares(update_at<N>(start, i));
    return update_norm.scale(block_reduce(squares, Add()), width);
  }

  template <u32 N>
  __device__ void run() const {
    u64 start = (u64)(rows ? rows[blockIdx.x] : blockIdx.x) * width;
    float squares = 0.0f, scale = update_norm.weight ? update_norm_scale<N>(start) : 1.0f;
    float factor = residual_scale ? widen(*residual_scale) : 1.0f;
#pragma unroll 1
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      Vec<float, N> sum = {};
      if (parts > 0) sum = update_at<N>(start, i);
      if (update_norm.weight) sum = update_norm.apply(sum, scale, i);
      if (!starts_residual) sum = sum + load<N>(residual + start + i);
      sum = sum * factor;
      if (parts > 0) store(residual + start + i, sum);
      squares += sum_of_squares(sum);
    }
    if (!output.start) return;
    scale = norm.weight ? norm.scale(block_reduce(squares, Add()), width) * output_scale : output_scale;
    for (u32 i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      Vec<float, N> values = load<N>(residual + start + i);
      output.write((u64)blockIdx.x * width + i, norm.weight ? norm.apply(values, scale, i) : values * scale);
    }
  }
};

extern "C" __global__ void __launch_bounds__(1024, 1) rms_norm(FusedAddRmsNorm op) {
  pdl_launch_dependents();
  if (op.norm.weight)
    for (u32 i = threadIdx.x * 16; i < op.width; i += blockDim.x * 16) prefetch(op.norm.weight + i);
  pdl_wait();
  bool wide = can_vectorize(op.width, op.residual, op.update.address(), op.update_bias, op.update_norm.weight,
                            op.norm.weight, op.output.address());
  wide ? op.run<4>() : op.run<1>();
}
