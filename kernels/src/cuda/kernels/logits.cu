// What can be done to a rank's logits before and beside the draw. `logits.rs` describes the records.
#include "common.cuh"

struct LogitEdit { u32 row, token; float penalty, bias; };
struct Candidate { float logit; u32 token; };

// A thread per edit.
extern "C" __global__ void edit_logits(float* logits, u32 width, u32 first_token, const LogitEdit* edits, u32 count) {
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  LogitEdit edit = edits[index];
  if (edit.token - first_token >= width) return;
  float& logit = logits[(u64)edit.row * width + (edit.token - first_token)];
  logit = (logit > 0.0f ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
}

// The grid's x is the row, and its y covers the columns.
extern "C" __global__ void mask_logits(float* logits, u32 width, const u32* allowed) {
  u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  u32 word = allowed[(u64)blockIdx.x * divide_up(width, 32) + column / 32];
  if (!(word >> column % 32 & 1)) logits[(u64)blockIdx.x * width + column] = MASKED_LOGIT;
}

// A block per row. Each round finds the best token that ranks below the last one found.
extern "C" __global__ void __launch_bounds__(1024, 1)
    top_logits(const float* logits, u32 width, u32 first_token, u32 count, Candidate* output) {
  logits += (u64)blockIdx.x * width;
  Candidate last = {-minus_infinity(), 0};
  for (u32 round = 0; round < count; round++) {
    Candidate best = {minus_infinity(), 0};
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
      bool is_left = logits[i] < last.logit || (logits[i] == last.logit && i > last.token);
      if (is_left && logits[i] > best.logit) best = {logits[i], i};
    }
    last.logit = block_reduce(best.logit, Max());
    last.token = block_first(best.logit == last.logit, best.token);
    if (threadIdx.x == 0) output[(u64)blockIdx.x * count + round] = {last.logit, first_token + last.token};
  }
}
