// A step's sequences, their chunks, and where their recurrent states are.
//
// The kernels of recurrent layers are compiled only for a model that has them, which defines STATE_KEY_DIM.
#pragma once
#include "common.cuh"
#ifdef STATE_KEY_DIM

// Some adjacent tokens of one sequence.
struct TokenRun {
  u32 sequence, first, count;
};

// `recurrent.rs` has the same layout.
struct StateSlots {
  const u32 *positions, *starts, *slots;
  // The first `decodes` sequences have one token each. The rest are prompts.
  u32 sequences, decodes;

  __device__ TokenRun tokens_of(u32 sequence) const {
    return {sequence, starts[sequence], starts[sequence + 1] - starts[sequence]};
  }

  // Leaves room for the last chunk of each earlier prompt to be partial, so that no list of chunks is needed.
  __device__ u32 first_chunk(u32 sequence) const {
    return (starts[sequence] - decodes) / SCAN_CHUNK + sequence - decodes;
  }

  // One of the prompts' chunks. Some numbers are unused, and have no tokens.
  __device__ TokenRun chunk(u32 number) const {
    u32 low = decodes;
    for (u32 high = sequences; high - low > 1;) {
      u32 middle = (low + high) / 2;
      if (first_chunk(middle) <= number) low = middle;
      else high = middle;
    }
    TokenRun all = tokens_of(low);
    u32 before = min((number - first_chunk(low)) * SCAN_CHUNK, all.count);
    return {low, all.first + before, min(all.count - before, SCAN_CHUNK)};
  }

  // Whether it is a draft token, which goes on from the state of the token before it. That token's block computes it.
  __device__ bool continues(u32 sequence) const {
    return sequence < decodes && slots[sequence] != NO_SLOT && slots[sequence] >= CONTINUES;
  }

  // Null for a sequence that only pads the batch.
  __device__ float* state(u32 sequence, float* states, u64 state_size) const {
    u32 slot = slots[sequence];
    return slot == NO_SLOT ? nullptr : states + slot % CONTINUES * state_size;
  }
};

#endif
