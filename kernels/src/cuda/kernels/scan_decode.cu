// RecurrentScan for sequences of one token, all in f32. `scan.cuh` has the formula and the shapes.
//
// Tiling: a block takes 16 to 64 columns of one head's S, and four lanes one column, which they hold in registers. So
// the state is read once and written once. The query and the key go through shared memory.
#include "scan.cuh"
#ifdef STATE_KEY_DIM

namespace scan {

extern "C" __global__ void __launch_bounds__(256, 1) scan_decode(Scan op) {
  __shared__ Vec<float, 4> query[KEY_STEPS * QUAD], key[KEY_STEPS * QUAD];
  pdl_launch_and_wait();
  u32 token = blockIdx.x, head = blockIdx.y, pair = threadIdx.x % QUAD;
  u32 column = (blockIdx.z * blockDim.x + threadIdx.x) / QUAD;
  float* stored = op.state_column(token, head, column);
  bool continues = stored && op.batch.positions[token] > 0;

  Vec<float, 4> state[KEY_STEPS];
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++)
    state[step] = continues ? load<4>(stored + 16 * step + 4 * pair) : Vec<float, 4>{};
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
#pragma unroll
  for (u32 step = 0; step < KEY_STEPS; step++) {
    Vec<float, 4> q = query[QUAD * step + pair], next = state[step] * rates.decay + key[QUAD * step + pair] * update;
    if (stored) store(stored + 16 * step + 4 * pair, next);
    for (u32 i = 0; i < 4; i++) output += next.at[i] * q.at[i];
    squares += sum_of_squares(q);
  }
  output = quad_sum(output) * length_scale(squares, true);
  if (pair == 0) op.output_of(token, head)[column] = DELTA_RULE ? output : output + op.skip[head] * value;
}

}  // namespace scan

#endif
