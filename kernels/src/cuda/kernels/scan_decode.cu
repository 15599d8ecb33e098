// RecurrentScan for sequences of one token, all in f32. `scan.cuh` has the formula and the shapes.
//
// Tiling: a block takes 16 to 64 columns of one head's S, and four lanes one column, which they hold in registers. So
// the state is read once, and written once for the token and for each draft token after it. The query and the key go
// through shared memory.
#include "scan.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

// Takes one token through this thread's part of a column of S, and stores that part in the token's slot.
__device__ __forceinline__ void decode_token(const Scan& op, u32 token, u32 column, Vec<float, 4> (&state)[KEY_STEPS]) {
  __shared__ Vec<float, 4> query[KEY_STEPS * QUAD], key[KEY_STEPS * QUAD];
  u32 head = blockIdx.y, pair = threadIdx.x % QUAD;
  // The smallest block has a thread for each of these at the largest key_dim.
  if (threadIdx.x < KEY_STEPS * QUAD) {
    query[threadIdx.x] = load<4>(op.query(token, head / op.group) + 4 * threadIdx.x);
    key[threadIdx.x] = load<4>(op.key(token, head / op.group) + 4 * threadIdx.x);
  }
  float value = op.value(token, head)[column];
  Rates rates = op.rates_of(token, head);
  __syncthreads();

  float update = rates.update * value;
  if (DELTA_RULE) {
    float recalled = 0.0f, squares = 0.0f;
#pragma unroll
    for (u32 step = 0; step < KEY_STEPS; step++) {
      Vec<float, 4> k = key[QUAD * step + pair];
      for (u32 i = 0; i < 4; i++) recalled += state[step].at[i] * k.at[i];
      squares += sum_of_squares(k);
    }
    float scale = length_scale(squares, false);
    update = scale * rates.update * (value - rates.decay * scale * quad_sum(recalled));
  }

  float output = 0.0f, squares = 0.0f;
  float* stored = op.state_column(token, head, column);
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++) {
    Vec<float, 4> q = query[QUAD * step + pair];
    state[step] = state[step] * rates.decay + key[QUAD * step + pair] * update;
    if (stored) store(stored + 16 * step + 4 * pair, state[step]);
    for (u32 i = 0; i < 4; i++) output += state[step].at[i] * q.at[i];
    squares += sum_of_squares(q);
  }
  output = quad_sum(output) * length_scale(squares, true);
  if (pair == 0) op.output_of(token, head)[column] = DELTA_RULE ? output : output + op.skip[head] * value;
}

extern "C" __global__ void __launch_bounds__(256, 1) scan_decode(Scan op) {
  pdl_launch_and_wait();
  u32 token = blockIdx.x, column = (blockIdx.z * blockDim.x + threadIdx.x) / QUAD;
  if (op.batch.continues(token)) return;
  const float* stored = op.state_column(token, blockIdx.y, column);
  bool has_past = stored && op.batch.positions[token] > 0;

  Vec<float, 4> state[KEY_STEPS];
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++)
    state[step] = has_past ? load<4>(stored + 16 * step + 4 * (threadIdx.x % QUAD)) : Vec<float, 4>{};
#pragma unroll 1
  while (true) {
    decode_token(op, token, column, state);
    if (!op.batch.continues(++token)) return;
    __syncthreads();  // Every thread is done with the query and the key.
  }
}

}  // namespace scan

#endif
