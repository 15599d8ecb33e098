// Wrappers of the PTX instructions that the tensor-core kernels use. The PTX ISA manual draws the fragment layouts.
//
// Below, `quad` is lane / 4 and `pair` is lane % 4. A register holds two 16-bit values.
#pragma once
#include "common.cuh"

// sums (16 x 8) += a (16 x 16) * b (16 x 8).
//   a[0], a[1]: rows quad and quad + 8 at depths 2 * pair and the next; a[2], a[3]: the same, 8 deeper.
//   b0: column quad at depths 2 * pair and the next; b1: the same, 8 deeper.
//   sums[i]: row quad + 8 * (i / 2), column 2 * pair + i % 2.
__device__ inline void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
#if BF16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
#endif
  asm volatile(MMA "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#undef MMA
}

__device__ inline u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices from shared memory. Lane l points at row l % 8 of matrix l / 8,
// and gets row quad, columns 2 * pair and the next, of each.
__device__ inline uint4 ldmatrix_x4(const half* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
  return m;
}

__device__ inline uint4 ldmatrix_x4_trans(const half* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
  return m;
}

// Two matrices whose elements are pairs of bytes. Only the first 16 lanes give addresses.
__device__ inline uint2 ldmatrix_x2(const void* row, bool transposed) {
  uint2 m;
  if (transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m.x), "=r"(m.y) : "r"(shared_address(row)) : "memory");
  return m;
}

// Starts a copy of 16 bytes into shared memory, or of zeros if not `wanted`.
__device__ inline void cp_async(void* target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0) : "memory");
}

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `NEWEST` of this thread's groups are pending. Seeing other threads' copies takes a barrier too.
template <u32 NEWEST>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(NEWEST) : "memory");
}

__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}
