// ptx/thread.hpp.
#include "tests/sim/grid.hpp"

namespace moejit::device::ptx {

using sim::Access;
using sim::grid;
using sim::warp_size;

namespace {

template <class Combine>
u32 reduce_over_warp(const char* instruction, u32 value, Combine combine) {
  grid().meet(instruction, value, [&](auto lane) {
    u32 result = lane(0);
    for (int i = 1; i < warp_size; ++i) result = combine(result, lane(i));
    for (int i = 0; i < warp_size; ++i) lane(i) = result;
  });
  return value;
}

}  // namespace

int thread_index() { return grid().thread().index; }
int block_index() { return grid().block().index; }
int block_count() { return grid().setup().blocks; }

unsigned char* shared_memory() { return grid().block().shared.data(); }
u32 shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - shared_memory() + sim::shared_origin;
}

void sync_block() { grid().sync_block(); }
void sync_warp() { reduce_over_warp("sync_warp", 0, std::bit_or{}); }

u32 shuffle_bits(u32 bits, int source_lane) {
  struct {
    u32 given, source, taken;
  } mine{bits, static_cast<u32>(source_lane) % warp_size, 0};
  grid().meet("shuffle", mine, [](auto lane) {
    for (int i = 0; i < warp_size; ++i) lane(i).taken = lane(lane(i).source).given;
  });
  return mine.taken;
}

u32 ballot(bool vote) { return reduce_over_warp("ballot", u32{vote} << thread_index() % warp_size, std::bit_or{}); }
u32 warp_max(u32 value) { return reduce_over_warp("warp_max", value, std::ranges::max); }

int atomic_add(int* counter, int amount) {
  grid().yield();
  grid().check(counter, sizeof(int), sizeof(int), Access::write);
  return std::exchange(*counter, static_cast<int>(i64{*counter} + amount));
}

int atomic_max(int* largest, int value) {
  const int before = atomic_add(largest, 0);
  return std::exchange(*largest, std::max(before, value));
}

void add_release(int* global_counter, int amount) {
  atomic_add(global_counter, amount);
  grid().wake(grid().sleepers_on(global_counter));
  grid().yield();
}

void wait_for_count(const int* global_counter, int count) {
  grid().check_global(global_counter, sizeof(int), sizeof(int), Access::read);
  while (*global_counter < count) grid().sleep(grid().sleepers_on(global_counter), "wait_for_count");
}

void wait_for_previous_kernel() { grid().thread().finished_launch = grid().setup().launch - 1; }
void let_next_kernel_start() { grid().signal_dependents(); }

}  // namespace moejit::device::ptx
