// Activate: the activation of an MLP. SoftCap is an activation in place, and AddBias the bias of a linear layer.
//
//   output[t][i] = scale * act(input[t][i] + bias[i]), or with a gate scale * act(input[t][i]) * up[t][i]
//
// Shapes: input and up are f32, with `width` values of each row in use. output is f32 or 16-bit [tokens][width].
// Tiling: the grid is (tokens, width / 1024). A block of 256 threads takes 1024 columns of one token, and a thread 4
// adjacent ones. If the rows are not aligned for that, threads stride over single columns.
#include "routing.cuh"
#include "vector.cuh"

// `Activation` has the first numbers, and `activation.rs` the last.
enum Activation : u32 { SILU, GELU_TANH, GELU, RELU, TANH, RELU_SQUARED, CLAMPED_SWIGLU };

// Both GELUs are x * sigmoid(an odd polynomial). The longer one is a minimax fit, within 4e-6.
__device__ inline float act(Activation activation, float x) {
  if (activation == RELU) return x < 0.0f ? 0.0f : x;
  if (activation == RELU_SQUARED) return x < 0.0f ? 0.0f : x * x;
  if (activation == TANH) return accurate_tanh(x);
  float s = x * x, factor = 1.0f;
  if (activation == GELU_TANH) factor = 1.5957691f + 0.071354816f * s;
  if (activation == GELU)
    factor = 1.5956552f + s * (0.07293986f + s * (-2.5095153e-4f + s * (-6.093458e-5f + s * 2.2252748e-6f)));
  return x * sigmoid(x * factor);
}

// `activation.rs` has the same layout.
struct Activate {
  Routing routing;  // Its lists are null unless some rows are other ranks' choices, which are skipped.
  const float* input;
  const float* up;   // Null without a gate.
  const half* bias;  // May be null.
  F32OrHalf output;
  u32 width, input_stride, up_stride;
  Activation activation;
  float alpha;  // Multiplies the activation's input, or in the clamped SwiGLU only the sigmoid's.
  float limit, scale;

  // Unlike `fminf`, the comparisons keep NaN.
  __device__ float of(float x, float up) const {
    if (activation != CLAMPED_SWIGLU) return act(activation, alpha * x) * up;
    x = x > limit ? limit : x;
    return x * sigmoid(alpha * x) * ((fabsf(up) > limit ? copysignf(limit, up) : up) + 1.0f);
  }

  template <u32 N>
  __device__ void run() const {
    u64 token = blockIdx.x;
    for (u32 i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += gridDim.y * blockDim.x * N) {
      Vec<float, N> values = load<N>(input + token * input_stride + i);
      Vec<float, N> ups = up ? load<N>(up + token * up_stride + i) : values;
      if (bias) values = values + load<N>(bias + i);
#pragma unroll
      for (u32 j = 0; j < N; j++) values.at[j] = of(values.at[j], up ? ups.at[j] : 1.0f);
      output.write(token * width + i, values * scale);
    }
  }
};

extern "C" __global__ void activate(Activate op) {
  pdl_launch_and_wait();
  if (op.routing.lists && op.routing.token_of(blockIdx.x) == NOT_LOCAL) return;
  bool wide = can_vectorize(op.width | op.up_stride, op.input, op.up, op.bias, op.output.address());
  wide ? op.run<4>() : op.run<1>();
}

// The grid is (rows, width / 256), and a thread takes one value.
extern "C" __global__ void add_bias(float* values, u32 width, const half* bias) {
  pdl_launch_and_wait();
  u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column < width) values[(u64)blockIdx.x * width + column] += widen(bias[column]);
}
