// What the router chose. A choice is a pair of a token and one of its experts, numbered token * chosen + rank. The
// grouped GEMMs have a row for each choice, sorted by expert. A tile is some adjacent rows of one expert. Only this
// rank's experts have rows and tiles, and the lists number them from zero.
#pragma once
#include "common.cuh"

// The expert of a choice that is another rank's, and its row. Also the token of a row that no choice has.
constexpr u32 NOT_LOCAL = 0xffffffff;

// `experts.rs` has the same layout.
struct Routing {
  float* topk_weights;  // [tokens][chosen]
  u32* lists;           // [6][choices]
  u32 choices;
  u32 chosen;  // The experts per token: the k of top-k.

  __device__ u32& expert_of(u32 choice) const { return list(0)[choice]; }
  __device__ u32& row_of(u32 choice) const { return list(1)[choice]; }
  __device__ u32& token_of(u32 row) const { return list(2)[row]; }
  __device__ u32& tile_expert(u32 tile) const { return list(3)[tile]; }
  __device__ u32& tile_start(u32 tile) const { return list(4)[tile]; }
  // Zero for a tile that is not needed.
  __device__ u32& tile_rows(u32 tile) const { return list(5)[tile]; }

  __device__ u32* list(u64 index) const { return lists + index * choices; }
};
