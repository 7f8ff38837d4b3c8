// A thread's place in the one-dimensional grid, and the ways to meet other threads. Warp calls need all 32 lanes.
#pragma once

#include "args.hpp"

#define MOEJIT_DEVICE __device__ __forceinline__
#define MOEJIT_UNROLL _Pragma("unroll")
#define MOEJIT_NO_UNROLL _Pragma("unroll 1")
#define MOEJIT_PRAGMA(text) _Pragma(#text)
#define MOEJIT_UNROLL_BY(count) MOEJIT_PRAGMA(unroll count)

namespace moejit::device::ptx {

MOEJIT_DEVICE int thread_index() { return threadIdx.x; }
MOEJIT_DEVICE int block_index() { return blockIdx.x; }
MOEJIT_DEVICE int block_count() { return gridDim.x; }

/// The block's dynamic shared memory, aligned for the 128-byte swizzle.
MOEJIT_DEVICE unsigned char* shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return bytes;
}
MOEJIT_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

MOEJIT_DEVICE void sync_block() { __syncthreads(); }
MOEJIT_DEVICE void sync_warp() { __syncwarp(); }

/// T is int, u32 or float.
template <class T>
MOEJIT_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0U, value, source_lane);
}
MOEJIT_DEVICE u32 ballot(bool vote) { return __ballot_sync(~0U, vote); }
MOEJIT_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0U, value); }

/// Relaxed; on shared or global memory. Returns the old value.
MOEJIT_DEVICE int atomic_add(int* counter, int amount) { return atomicAdd(counter, amount); }
MOEJIT_DEVICE int atomic_max(int* largest, int value) { return atomicMax(largest, value); }

MOEJIT_DEVICE void add_release(int* global_counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(global_counter), "r"(amount) : "memory");
}

/// Spins until another blocks' additions reach `count`, and acquires what was written before them.
MOEJIT_DEVICE void wait_for_count(const int* global_counter, int count) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(global_counter) : "memory");
  } while (seen < count);
}

/// Returns once the stream's previous kernel has finished and its writes are visible.
MOEJIT_DEVICE void wait_for_previous_kernel() {
#if MOEJIT_SM90_PTX
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The stream's next kernel may start once every block has called this or has exited.
MOEJIT_DEVICE void let_next_kernel_start() {
#if MOEJIT_SM90_PTX
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace moejit::device::ptx
