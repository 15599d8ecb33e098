// Logits processors, and the top-k for log-probabilities.
//
// Shapes: logits is f32 [rows][width]. It is this rank's slice of the vocabulary, from `first_token` on.
// `ops/src/logits.rs` describes the records, and has the same layouts.
#include "common.cuh"

struct LogitEdit { u32 row, token; float penalty, bias; };
struct Candidate { float logit; u32 token; };

// ApplyPenalties: logit = (logit > 0 ? logit / penalty : logit * penalty) + bias.
// edits is [count], and a thread applies one. Edits for other ranks' tokens are skipped.
extern "C" __global__ void edit_logits(float* logits, u32 width, u32 first_token, const LogitEdit* edits, u32 count) {
  pdl_launch_and_wait();
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  LogitEdit edit = edits[index];
  if (edit.token - first_token >= width) return;
  float& logit = logits[(u64)edit.row * width + (edit.token - first_token)];
  logit = (logit > 0.0f ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
}

// ApplyTokenBitmask: a logit whose bit is 0 becomes MASKED_LOGIT.
// allowed is u32 [rows][width / 32]. The grid is (rows, width / 256), and a thread takes one logit.
extern "C" __global__ void mask_logits(float* logits, u32 width, const u32* allowed) {
  pdl_launch_and_wait();
  u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  u32 word = allowed[(u64)blockIdx.x * divide_up(width, 32) + column / 32];
  if (!(word >> column % 32 & 1)) logits[(u64)blockIdx.x * width + column] = MASKED_LOGIT;
}

// The largest of logits[first], logits[first + stride], ... that comes after `last` in the output's order.
__device__ inline Candidate best_below(Candidate last, const float* logits, u32 width, u32 first, u32 stride) {
  Candidate best = {minus_infinity(), 0};
#pragma unroll 8
  for (u32 i = first; i < width; i += stride) {
    float logit = logits[i];
    bool is_unpicked = logit < last.logit || (logit == last.logit && i > last.token);
    if (is_unpicked && logit > best.logit) best = {logit, i};
  }
  return best;
}

// TopLogits: output[row] = the `count` largest logits with their tokens, largest first, and ties by token id.
// output is [rows][count]. A block of 1024 threads takes one row, and thread i owns columns i, i + 1024, ... Each
// thread holds its best column, and each round takes the best of the block. Only that thread then needs a new
// candidate.
extern "C" __global__ void __launch_bounds__(1024, 1)
    top_logits(const float* logits, u32 width, u32 first_token, u32 count, Candidate* output) {
  pdl_launch_and_wait();
  logits += (u64)blockIdx.x * width;
  Candidate candidate = best_below({-minus_infinity(), 0}, logits, width, threadIdx.x, blockDim.x);
  for (u32 round = 0; round < count; round++) {
    float logit = block_reduce(candidate.logit, Max());
    Candidate best = {logit, block_first(candidate.logit == logit, candidate.token)};
    if (threadIdx.x == 0) output[(u64)blockIdx.x * count + round] = {best.logit, first_token + best.token};

    // All lanes of the winner's warp help it to search its columns again.
    u32 winner = best.token % blockDim.x;
    if (threadIdx.x / WARP != winner / WARP) continue;
    Candidate next = best_below(best, logits, width, winner + threadIdx.x % WARP * blockDim.x, WARP * blockDim.x);
    logit = warp_reduce(next.logit, Max());
    next = {logit, warp_first(next.logit == logit, next.token)};
    if (threadIdx.x == winner) candidate = next;
  }
}
