// CopyBlocks: copies blocks of one layer's KV cache, for copy-on-write, or recurrent states.
//
//   blocks[pairs[p][1]] = blocks[pairs[p][0]]
//
// Shapes: blocks is [cache blocks][chunks] in chunks of 16 bytes. pairs is u32 [copies][2].
// Tiling: a column of the grid makes one copy, as a state is megabytes. A thread moves 16 bytes at a time.
#include "common.cuh"

extern "C" __global__ void copy_blocks(uint4* blocks, u32 chunks, const u32* pairs) {
  pdl_launch_and_wait();
  const uint4* source = blocks + (u64)pairs[2 * blockIdx.x] * chunks;
  uint4* target = blocks + (u64)pairs[2 * blockIdx.x + 1] * chunks;
  for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < chunks; i += gridDim.y * blockDim.x) target[i] = source[i];
}
