// ActAndMul: the gated activation of an MLP, SwiGLU or GeGLU.
//
//   output[t][i] = scale * act(gate[t][i]) * up[t][i]
//   act(x) = x * sigmoid(x * (linear + cubic * x^2)), which is SiLU or tanh-GELU, depending on the two coefficients
//
// Shapes: gate_up is f32 [tokens][2 * width], with the gate first. output is 16-bit [tokens][width].
// Tiling: the grid is (tokens, width / 1024). A block of 256 threads takes 1024 columns of one token, and a thread 4
// adjacent ones. If the rows are not aligned for that, threads stride over single columns.
#include "vector.cuh"

template <u32 N>
__device__ inline void activate_row(const float* gate_up, u32 width, float linear, float cubic, float scale,
                                    half* output) {
  for (u32 i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < width; i += gridDim.y * blockDim.x * N) {
    Vec<float, N> gates = load<N>(gate_up + i), ups = load<N>(gate_up + width + i);
    for (u32 j = 0; j < N; j++) {
      float gate = gates.at[j];
      ups.at[j] *= gate / (1.0f + __expf(-gate * (linear + cubic * gate * gate)));
    }
    store(output + i, ups * scale);
  }
}

extern "C" __global__ void activate(const float* gate_up, u32 width, float linear, float cubic, float scale,
                                    half* output) {
  pdl_launch_and_wait();
  gate_up += (u64)blockIdx.x * 2 * width;
  output += (u64)blockIdx.x * width;
  if (can_vectorize(width, gate_up, output)) activate_row<4>(gate_up, width, linear, cubic, scale, output);
  else activate_row<1>(gate_up, width, linear, cubic, scale, output);
}
