// Programmatic dependent launch (PDL). From sm_90, a kernel can start while earlier ones still run. That hides the gaps
// between a decode step's short kernels, and lets the next weights load meanwhile.
//
// Every kernel must call `pdl_wait`. Before that it may read only memory that no kernel writes, with `ld.global.nc`.
#pragma once

// Lets the next kernel in the stream start.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has finished. That covers all earlier ones only because each of them waited too.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The first line of a kernel that has nothing to load before its wait.
__device__ inline void pdl_launch_and_wait() {
  pdl_launch_dependents();
  pdl_wait();
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(__cvta_generic_to_global(address)));
}
