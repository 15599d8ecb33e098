// What the kernels of RecurrentScan share. For each token and value head, with S as [key_dim][value_dim]:
//
//   dt = clamp(softplus(a + dt_bias));  decay = exp(-exp(a_log) * dt)
//   Gated delta-net: u = sigmoid(b) * (v - decay * S^T k);  S = decay * S + k u^T;  output = S^T q
//   Mamba-2:         u = dt * v;                            S = decay * S + k u^T;  output = S^T q + skip * v
//
// Gated delta-net, for which DELTA_RULE is 1, first scales k to length 1 and q to length 1 / sqrt(key_dim).
//
// Shapes: a row of qkv is f32 [key heads][key_dim] of queries, the same of keys, and [value heads][value_dim] of
// values. A state is f32 [value heads][value_dim][key_dim]: S is stored transposed.
#pragma once
#include "rms.cuh"
#include "state_slots.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

// Four lanes share a vector of key_dim values. Each has four adjacent ones of every 16.
constexpr u32 QUAD = 4, KEY_STEPS = STATE_KEY_DIM / 16;

struct Rates {
  float decay;
  // sigmoid(b), or Mamba-2's dt.
  float update;
};

// `recurrent.rs` has the same layout.
struct Scan {
  const float *qkv, *rates, *a_log, *dt_bias, *skip;
  float *states, *scratch, *output;
  StateSlots batch;
  u32 tokens, key_heads, group, rates_width;
  float least_dt, most_dt;

  __device__ u32 value_heads() const { return key_heads * group; }
  __device__ u32 channels() const { return key_heads * (2 * STATE_KEY_DIM + group * STATE_VALUE_DIM); }

  __device__ const float* query(u32 token, u32 key_head) const {
    return qkv + (u64)token * channels() + key_head * STATE_KEY_DIM;
  }

  __device__ const float* key(u32 token, u32 key_head) const { return query(token, key_heads + key_head); }

  __device__ const float* value(u32 token, u32 head) const {
    return query(token, 2 * key_heads) + head * STATE_VALUE_DIM;
  }

  __device__ float* output_of(u32 token, u32 head) const {
    return output + ((u64)token * value_heads() + head) * STATE_VALUE_DIM;
  }

  // The key_dim values for one column of S. Null for a sequence that only pads the batch.
  __device__ float* state_column(u32 sequence, u32 head, u32 column) const {
    u32 within = (head * STATE_VALUE_DIM + column) * STATE_KEY_DIM;
    return batch.state(sequence, states + within, value_heads() * STATE_VALUE_DIM * STATE_KEY_DIM);
  }

  __device__ Rates rates_of(u32 token, u32 head) const {
    const float* a = rates + (u64)(token + 1) * rates_width - value_heads() + head;
    float x = *a + dt_bias[head];
    float dt = fminf(fmaxf(x > 20.0f ? x : log1pf(__expf(x)), least_dt), most_dt);
    return {__expf(-__expf(a_log[head]) * dt), DELTA_RULE ? sigmoid(*(a - value_heads())) : dt};
  }
};

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// What a query or a key is multiplied by, given the sum of this lane's squares. The epsilon is that of transformers.
__device__ inline float length_scale(float squares, bool is_query) {
  return DELTA_RULE ? rsqrtf((quad_sum(squares) + 1e-6f) * (is_query ? STATE_KEY_DIM : 1)) : 1.0f;
}

}  // namespace scan

#endif
