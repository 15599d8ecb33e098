// The records of sampling. `ops/src/sampling.rs` describes them, and has the same layouts.
#pragma once
#include "common.cuh"

enum DrawStage : u32 { FIRST_DRAW, TESTING_CANDIDATE, SETTLED };
struct SampleRequest { u64 key; float temperature, floor; u32 target; float top_p; u32 candidate; DrawStage stage; };
struct SampleResult { float min, max, total, mass, score, logit, target_logit; u32 token; };

// Every rank's results after the all-gather. `dispatch.rs` has the same layout.
struct GatheredSamples {
  SampleResult* results;  // [ranks][rank_stride]. Each rank's row starts with [rows of logits][parts].
  u32 ranks, rank_stride, parts;

  __device__ u32 count() const { return ranks * parts; }

  // Result `index` of a row's `count()`, in the order of the vocabulary.
  __device__ SampleResult& at(u32 row, u32 index) const {
    return results[(u64)(index / parts) * rank_stride + row * parts + index % parts];
  }

  // The result with the highest score. Ties go to the first.
  __device__ const SampleResult& winner(u32 row) const {
    float best = minus_infinity();
    u32 best_at = 0;
    for (u32 index = 0; index < count(); index++) {
      float score = at(row, index).score;
      if (score > best) best = score, best_at = index;
    }
    return at(row, best_at);
  }
};
