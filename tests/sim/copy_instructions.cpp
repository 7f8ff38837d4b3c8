// ptx/copy.hpp and ptx/barrier.hpp.
#include <cstring>

#include "ptx/barrier.hpp"
#include "ptx/copy.hpp"
#include "tests/sim/grid.hpp"
#include "tests/sim/swizzle.hpp"

namespace moejit::sim {

Copy::Copy(void* to, const void* from, std::size_t bytes, std::size_t size)
    : to_(to), from_(from), bytes_(bytes), size_(size) {
  grid().check_shared(to, size, size);
  if (bytes > 0) {
    grid().check_global(from, bytes, size, Access::read);
    std::memcpy(seen_.data(), from, bytes);
  }
  std::memset(to, poison, size);
}

void Copy::finish() const {
  if (bytes_ == 0 || std::memcmp(seen_.data(), from_, bytes_) == 0) std::memcpy(to_, seen_.data(), size_);
}

}  // namespace moejit::sim

namespace moejit::device::ptx {

using sim::BarrierState;
using sim::grid;

namespace {

BarrierState& state_of(const Barrier* barrier) {
  const auto found = grid().block().barriers.find(shared_address(barrier));
  if (found == grid().block().barriers.end()) grid().fail("it uses a barrier that may not have been initialised");
  return found->second;
}

/// The barrier of an arrival, which passes on what the arriving thread knows.
BarrierState& state_to_signal(const Barrier* barrier) {
  BarrierState& state = state_of(barrier);
  state.finished_launch = std::max(state.finished_launch, grid().thread().finished_launch);
  return state;
}

void count_down(BarrierState& state, int arrivals, int bytes) {
  state.missing_arrivals -= arrivals;
  state.missing_bytes -= bytes;
  if (state.missing_arrivals < 0) grid().fail(fmt::format("a barrier gets more than its {} arrivals", state.arrivals));
  if (state.missing_arrivals > 0 || state.missing_bytes != 0) return;
  ++state.phase;
  state.missing_arrivals = state.arrivals;
  grid().wake(state.sleepers);
}

i64 element_bytes(const codegen::TensorMapShape& shape) { return shape.packed ? 8 : 2; }

/// Issues one row of a box, which starts at `at`.
void copy_box_row(u32 address, const codegen::TensorMapShape& shape, const std::array<i64, 4>& at,
                  std::vector<sim::Copy>& copies) {
  bool inside = true;
  i64 offset = 0;
  for (int axis = 1; axis < 4; ++axis) {
    inside = inside && static_cast<u64>(at[axis]) < shape.sizes[axis];
    offset += at[axis] * static_cast<i64>(shape.stride_bytes[axis - 1]);
  }
  const i64 size = element_bytes(shape);
  for (i64 byte = at[0] * size; byte < (at[0] + shape.box[0]) * size; byte += 16, address += 16) {
    const i64 bytes = inside && byte >= 0 ? std::clamp(static_cast<i64>(shape.sizes[0]) * size - byte, 0LL, 16LL) : 0;
    copies.emplace_back(shape.packed ? shared_memory() + (address - sim::shared_origin)
                                     : sim::swizzled(grid().block(), address, 2 * shape.box[0]),
                        static_cast<const char*>(shape.base) + offset + byte, bytes);
  }
}

}  // namespace

void copy_async(void* shared, u32 offset, const void* global, bool inside, u64 /*policy*/) {
  grid().thread().copies.issue({static_cast<char*>(shared) + offset, global, inside ? 16U : 0U});
}
void copy_word_async(void* shared, const void* global, bool inside) {
  grid().thread().copies.issue({shared, global, inside ? 4U : 0U, 4});
}
void commit_copies() { grid().thread().copies.commit(); }
void wait_for_copy_groups(int pending) { grid().thread().copies.leave_groups(pending); }

void discard_line(void* global) {
  grid().check_global(global, 128, 128, sim::Access::write);
  std::memset(global, sim::poison, 128);
}

void prefetch_to_l2(const void* global) {
  sim::Memory& memory = grid().setup().memory;
  if (memory.find(global, 1) == nullptr) grid().fail("it prefetches " + memory.describe(global));
}

void init_barrier(Barrier* barrier, int arrivals) {
  grid().check_shared(barrier, sizeof(Barrier), alignof(Barrier));
  BarrierState& state = grid().block().barriers[shared_address(barrier)];
  if (!state.sleepers.empty()) grid().fail("it initialises a barrier that another thread waits on");
  state = {};
  state.arrivals = state.missing_arrivals = arrivals;
}

void arrive(Barrier* barrier) { arrive_expecting(barrier, 0); }

void arrive_expecting(Barrier* barrier, int bytes) {
  count_down(state_to_signal(barrier), 1, -bytes);
  grid().yield();
}

void arrive_after_copies(Barrier* barrier) {
  auto& copies = grid().thread().copies;
  grid().later([&copies, count = copies.issued, &state = state_to_signal(barrier)] {
    copies.finish_first(count);
    count_down(state, 1, 0);
  });
}

void wait_for_phase(Barrier* barrier, int parity) {
  if (parity != 0 && parity != 1) grid().fail(fmt::format("it waits for parity {}", parity));
  BarrierState& state = state_of(barrier);
  while (state.phase % 2 == parity) grid().sleep(state.sleepers, "wait_for_phase");
  grid().thread().finished_launch = std::max(grid().thread().finished_launch, state.finished_launch);
}

void copy_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier* barrier, u64 /*policy*/) {
  codegen::TensorMapShape shape;
  std::memcpy(static_cast<void*>(&shape), map->opaque, sizeof(shape));
  if (shape.base == nullptr) grid().fail("it copies through a tensor map that the launch did not fill in");
  const i64 row_bytes = shape.box[0] * element_bytes(shape);
  if (!shape.packed && row_bytes != 32 && row_bytes != 64 && row_bytes != 128) grid().fail("no swizzle fits its box");
  if (c0 * element_bytes(shape) % 16 != 0) {
    grid().fail(fmt::format("its box starts at column {}, which is not 16-byte aligned", c0));
  }
  grid().check_shared(shared, row_bytes, 128);

  std::vector<sim::Copy> copies;
  const i64 rows = i64{shape.box[1]} * shape.box[2] * shape.box[3];
  for (i64 row = 0; row < rows; ++row) {
    const i64 plane = row / shape.box[1];
    copy_box_row(shared_address(shared) + row * row_bytes, shape,
                 {c0, c1 + row % shape.box[1], c2 + plane % shape.box[2], c3 + plane / shape.box[2]}, copies);
  }
  sim::Block& block = grid().block();
  ++block.boxes_in_flight;
  grid().later([&block, copies = std::move(copies), &state = state_to_signal(barrier)] {
    for (const sim::Copy& copy : copies) copy.finish();
    --block.boxes_in_flight;
    count_down(state, 0, 16 * static_cast<int>(copies.size()));
  });
}

}  // namespace moejit::device::ptx
