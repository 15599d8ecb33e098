// Activate: the activation of an MLP. AddBias: the bias of a linear layer, in place.
//
//   output[t][i] = scale * act(input[t][i] + bias[i]), or with a gate scale * act(gate[t][i]) * up[t][i]
//
// Shapes: input is f32 [tokens][width], or [tokens][2 * width] with the gate first. output is 16-bit [tokens][width].
// Tiling: the grid is (tokens, width / 1024). A block of 256 threads takes 1024 columns of one token, and a thread 4
// adjacent ones. If the rows are not aligned for that, threads stride over single columns.
#include "vector.cuh"

// `activation.rs` has the same numbers.
enum Activation : u32 { SILU, GELU_TANH, GELU, RELU, TANH };

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }

// Both GELUs are x * sigmoid(an odd polynomial). The longer one is a minimax fit, within 4e-6.
__device__ inline float act(Activation activation, float x) {
  if (activation == RELU) return x < 0.0f ? 0.0f : x;
  if (activation == TANH) return 2.0f * sigmoid(2.0f * x) - 1.0f;
  float s = x * x, factor = 1.0f;
  if (activation == GELU_TANH) factor = 1.5957691f + 0.071354816f * s;
  if (activation == GELU)
    factor = 1.5956552f + s * (0.07293986f + s * (-2.5095153e-4f + s * (-6.093458e-5f + s * 2.2252748e-6f)));
  return x * sigmoid(x * factor);
}

// `dispatch.rs` has the same layout.
struct Activate {
  const float* input;
  const half* bias;  // May be null.
  half* output;
  u32 width, is_gated;
  Activation activation;
  float scale;

  template <u32 N>
  __device__ void run() const {
    const float* row = input + ((u64)blockIdx.x * width << is_gated);
    for (u32 i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += gridDim.y * blockDim.x * N) {
      Vec<float, N> values = load<N>(row + i), ups = is_gated ? load<N>(row + width + i) : values;
      if (bias) values = values + load<N>(bias + i);
      for (u32 j = 0; j < N; j++) values.at[j] = act(activation, values.at[j]) * (is_gated ? ups.at[j] : 1.0f);
      store(output + (u64)blockIdx.x * width + i, values * scale);
    }
  }
};

extern "C" __global__ void activate(Activate op) {
  pdl_launch_and_wait();
  can_vectorize(op.width, op.input, op.bias, op.output) ? op.run<4>() : op.run<1>();
}

// The grid is (rows, width / 256), and a thread takes one value.
extern "C" __global__ void add_bias(float* values, u32 width, const half* bias) {
  pdl_launch_and_wait();
  u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column < width) values[(u64)blockIdx.x * width + column] += widen(bias[column]);
}
