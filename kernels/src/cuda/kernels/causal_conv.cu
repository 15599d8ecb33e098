// CausalConv: a depthwise convolution over each sequence's latest tokens.
//
//   output[t][c] = silu(bias[c] + sum over i of weights[c][i] * input[t - width + 1 + i][c])
//
// Shapes: input is f32 [tokens][input_width], and output f32 [tokens][channels]. weights is 16-bit [channels][width].
// A state is f32 [width - 1][channels]: the latest inputs, oldest first.
// Tiling: a block takes a decoding token or a chunk of a prompt, and a thread one channel of it. Only the block of a
// sequence's first chunk reads the state, so that block also writes the new one. A narrower convolution is padded to
// the widest with zero weights. The block of a decoding token also takes the draft tokens after it.
#include "state_slots.cuh"
#include "vector.cuh"
#ifdef STATE_KEY_DIM

// `recurrent.rs` has the same layout.
struct CausalConv {
  const float* input;
  const half *weights, *bias;  // The bias may be null.
  float *states, *output;
  StateSlots batch;
  u32 input_width, channels, width;

  static constexpr u32 TAPS = MAX_CONV_WIDTH;
  // How many tokens' loads a thread has in flight.
  static constexpr u32 LOADS = 8;

  __device__ bool has_tap(u32 tap) const { return tap + width >= TAPS; }

  // The present token's is last.
  __device__ Vec<float, TAPS> taps_of(u32 channel) const {
    if (can_vectorize(width, weights)) return load<TAPS>(weights + channel * TAPS);
    Vec<float, TAPS> taps;
    for (u32 tap = 0; tap < TAPS; tap++)
      taps.at[tap] = has_tap(tap) ? widen(weights[(channel + 1) * width + tap - TAPS]) : 0.0f;
    return taps;
  }

  __device__ float input_at(u32 token, u32 channel) const { return input[(u64)token * input_width + channel]; }

  __device__ u32 in_state(u32 tap, u32 channel) const { return (tap + width - TAPS) * channels + channel; }

  __device__ float* state_of(u32 sequence) const { return batch.state(sequence, states, (width - 1) * channels); }

  // Writes a token's output, and moves the window on by its input.
  __device__ void convolve(u32 token, u32 channel, float input, Vec<float, TAPS> taps, float bias,
                           float (&window)[TAPS - 1]) const {
    float sum = bias + taps.at[TAPS - 1] * input;
    for (u32 tap = 0; tap < TAPS - 1; tap++) {
      sum += taps.at[tap] * window[tap];
      window[tap] = tap + 2 < TAPS ? window[tap + 1] : input;
    }
    output[(u64)token * channels + channel] = sum * sigmoid(sum);
  }

  // Takes the inputs before `all` from its state, and leaves the latest ones there.
  __device__ void exchange_state(TokenRun all, u32 channel, float (&window)[TAPS - 1]) const {
    float* state = state_of(all.sequence);
    bool has_past = state && batch.positions[all.first] > 0;
    for (u32 tap = 0; tap < TAPS - 1; tap++)
      window[tap] = has_past && has_tap(tap) ? state[in_state(tap, channel)] : 0.0f;
    for (u32 tap = 0; tap < TAPS - 1; tap++) {
      if (!state || !has_tap(tap)) continue;
      u32 place = tap + all.count;
      float latest = place >= TAPS - 1 ? input_at(all.first + place - (TAPS - 1), channel) : 0.0f;
      for (u32 old = 1; old < TAPS - 1; old++) latest = place == old ? window[old] : latest;
      state[in_state(tap, channel)] = latest;
    }
  }
};

extern "C" __global__ void __launch_bounds__(256) causal_conv(CausalConv op) {
  constexpr u32 TAPS = CausalConv::TAPS, LOADS = CausalConv::LOADS;
  pdl_launch_and_wait();
  u32 channel = blockIdx.y * blockDim.x + threadIdx.x;
  bool decodes = blockIdx.x < op.batch.decodes;
  TokenRun run = decodes ? TokenRun{blockIdx.x, blockIdx.x, 1} : op.batch.chunk(blockIdx.x - op.batch.decodes);
  if (channel >= op.channels || run.count == 0 || op.batch.continues(run.sequence)) return;

  Vec<float, TAPS> taps = op.taps_of(channel);
  float bias = op.bias ? widen(op.bias[channel]) : 0.0f, window[TAPS - 1];
  TokenRun all = decodes ? run : op.batch.tokens_of(run.sequence);
  if (run.first == all.first) op.exchange_state(all, channel, window);
  else
    for (u32 tap = 0; tap < TAPS - 1; tap++) window[tap] = op.input_at(run.first + tap - (TAPS - 1), channel);

#pragma unroll 1
  for (u32 first = run.first, end = run.first + run.count; first < end; first += LOADS) {
    float inputs[LOADS];
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) inputs[i] = first + i < end ? op.input_at(first + i, channel) : 0.0f;
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
      if (first + i >= end) break;
      op.convolve(first + i, channel, inputs[i], taps, bias, window);
    }
  }

#pragma unroll 1
  for (u32 token = run.sequence + 1; op.batch.continues(token); token++) {
    op.convolve(token, channel, op.input_at(token, channel), taps, bias, window);
    for (u32 tap = 0; tap < TAPS - 1; tap++)
      if (op.has_tap(tap)) op.state_of(token)[op.in_state(tap, channel)] = window[tap];
  }
}

#endif
