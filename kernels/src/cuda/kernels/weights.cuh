// How the GEMM kernels read weights. Each format is a struct with the same methods:
//
//   fetch        loads 4 rows x 8 columns into a thread's registers; the first row is a multiple of 4
//   fetch_next   the same, but without the scales that the thread has already fetched 32 columns earlier
//   joined       adds those scales to what `fetch_next` loaded
//   stage        starts copying the same as `fetch` into shared memory
//   read         takes what was staged into registers
//   decode       gives one of the 4 rows as eight 16-bit floats
//
// 16-bit weights are here, and quantised ones in `packed.cuh`.
#pragma once
#include "tensor_core.cuh"

// `launch.rs` has the same layout.
struct Weights {
  const void* start;
  u32 rows, depth;
  // log2 of the columns that share a scale. It is 0 for 16-bit weights.
  u32 group_shift;
};

// Bypasses the L1 cache, since each weight is read only once.
__device__ inline uint4 load_once(const void* address) {
  uint4 bits;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(__cvta_generic_to_global(address)));
  return bits;
}

struct HalfWeights : Weights {
  struct Fetched {
    uint4 rows[4];
  };

  struct Staged {
    uint4 rows[4][WARP];
  };
  static constexpr u32 STAGES = MANY_HALF_STAGES;

  // A `row` past the end is clamped to the last.
  __device__ const half* at(u32 row, u32 column) const {
    return (const half*)start + (u64)min(row, rows - 1) * depth + column;
  }

  __device__ Fetched fetch(u32 row, u32 column) const {
    Fetched fetched;
#pragma unroll
    for (u32 i = 0; i < 4; i++) fetched.rows[i] = load_once(at(row + i, column));
    return fetched;
  }

  __device__ void fetch_next(Fetched& fetched, u32 row, u32 column) const { fetched = fetch(row, column); }

  __device__ Fetched joined(const Fetched&, const Fetched& fetched, u32) const { return fetched; }

  // Columns past the last are zeros.
  __device__ void stage(Staged& staged, u32 row, u32 column) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      cp_async(&staged.rows[i][threadIdx.x % WARP], at(row + i, min(column, depth - 8)), column < depth);
  }

  __device__ static Fetched read(const Staged& staged) {
    u32 lane = threadIdx.x % WARP;
    return {staged.rows[0][lane], staged.rows[1][lane], staged.rows[2][lane], staged.rows[3][lane]};
  }

  __device__ static uint4 decode(const Fetched& fetched, u32 row) { return fetched.rows[row]; }
};
