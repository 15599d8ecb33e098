// GatedRmsNorm: normalises each head, or each group of heads, of a recurrent layer's output, and gates it.
//
//   output = output_scale * rms_norm(input) * silu(gate)
//   output = output_scale * rms_norm(input * silu(gate)), with `gates_first`
//
// Shapes: input is f32 [tokens][width], and output the same in 16 bits. gates is f32 [tokens][gates_width]. The norm's
// weight is [weight_width], and repeats along a row.
// Tiling: a warp takes `norm_width` columns of one token, or a whole block does if a warp could not load them at once.
// A thread takes 4 adjacent columns at a time, or 1 if the rows are not aligned.
#include "rms.cuh"
#ifdef STATE_KEY_DIM

// `recurrent.rs` has the same layout.
struct GatedRmsNorm {
  const float *input, *gates;
  half* output;
  RmsNorm norm;
  u32 width, gates_width, norm_width, weight_width, gates_first;
  // The threads that share a norm: a warp, or the block.
  u32 threads;
  float output_scale;

  template <u32 N>
  __device__ Vec<float, N> gated(Vec<float, N> values, u32 column) const {
    Vec<float, N> gate = load<N>(gates + (u64)blockIdx.x * gates_width + column);
    for (u32 i = 0; i < N; i++) values.at[i] *= gate.at[i] * sigmoid(gate.at[i]);
    return values;
  }

  template <u32 N>
  __device__ Vec<float, N> before_norm(u32 column) const {
    Vec<float, N> values = load<N>(input + (u64)blockIdx.x * width + column);
    return gates_first ? gated(values, column) : values;
  }

  template <u32 N>
  __device__ void run(u32 start) const {
    u32 first = threadIdx.x % threads * N, weight_start = start % weight_width;
    float squares = 0.0f;
    for (u32 i = first; i < norm_width; i += threads * N) squares += sum_of_squares(before_norm<N>(start + i));
    squares = threads == WARP ? warp_reduce(squares, Add()) : block_reduce(squares, Add());
    float scale = norm.scale(squares, norm_width) * output_scale;
    for (u32 i = first; i < norm_width; i += threads * N) {
      Vec<float, N> values = norm.apply(before_norm<N>(start + i), scale, weight_start + i);
      store(output + (u64)blockIdx.x * width + start + i, gates_first ? values : gated(values, start + i));
    }
  }
};

extern "C" __global__ void __launch_bounds__(256) gated_rms_norm(GatedRmsNorm op) {
  pdl_launch_and_wait();
  u32 start = (blockIdx.y * blockDim.x + threadIdx.x) / op.threads * op.norm_width;
  if (start >= op.width) return;
  bool wide = op.gates_width % 4 == 0 && can_vectorize(op.norm_width, op.input, op.gates, op.norm.weight, op.output);
  wide ? op.run<4>(start) : op.run<1>(start);
}

#endif
