// The simulator's templates/ptx/thread.hpp. These headers include nothing standard, so that a kernel compiles quickly;
// what they only declare is exported by the test program.
#pragma once

#include "args.hpp"

#define MOEJIT_DEVICE inline
#define MOEJIT_UNROLL
#define MOEJIT_NO_UNROLL
#define MOEJIT_UNROLL_BY(count)
#define MOEJIT_SIMULATED __attribute__((visibility("default")))

namespace moejit::device::ptx {

MOEJIT_SIMULATED int thread_index();
MOEJIT_SIMULATED int block_index();
MOEJIT_SIMULATED int block_count();

MOEJIT_SIMULATED unsigned char* shared_memory();
MOEJIT_SIMULATED u32 shared_address(const void* pointer);

MOEJIT_SIMULATED void sync_block();
MOEJIT_SIMULATED void sync_warp();

MOEJIT_SIMULATED u32 shuffle_bits(u32 bits, int source_lane);
template <class T>
T shuffle(T value, int source_lane) {
  return __builtin_bit_cast(T, shuffle_bits(__builtin_bit_cast(u32, value), source_lane));
}
MOEJIT_SIMULATED u32 ballot(bool vote);
MOEJIT_SIMULATED u32 warp_max(u32 value);

MOEJIT_SIMULATED int atomic_add(int* counter, int amount);
MOEJIT_SIMULATED int atomic_max(int* largest, int value);
MOEJIT_SIMULATED void add_release(int* global_counter, int amount);
MOEJIT_SIMULATED void wait_for_count(const int* global_counter, int count);

MOEJIT_SIMULATED void wait_for_previous_kernel();
MOEJIT_SIMULATED void let_next_kernel_start();

}  // namespace moejit::device::ptx
