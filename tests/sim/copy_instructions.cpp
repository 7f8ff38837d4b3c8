// ptx/copy.hpp, ptx/barrier.hpp and ptx/pair.hpp.
#include <cstring>

#include "ptx/copy.hpp"
#include "ptx/pair.hpp"
#include "tests/sim/grid.hpp"
#include "tests/sim/swizzle.hpp"

namespace moejit::sim {

Copy::Copy(void* to, const void* from, std::size_t bytes, std::size_t size)
    : to_(to), from_(from), bytes_(bytes), size_(size) {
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

BarrierState& state_of(sim::Block& block, const Barrier* barrier) {
  const auto found = block.barriers.find(shared_address(barrier));
  if (found == block.barriers.end()) grid().fail("it uses a barrier that may not have been initialised");
  return found->second;
}

/// The barrier of an arrival, which passes on what the arriving thread knows.
BarrierState& state_to_signal(sim::Block& block, const Barrier* barrier) {
  BarrierState& state = state_of(block, barrier);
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

unsigned char* same_place_in(sim::Block& block, const void* shared) {
  return block.shared.data() + (shared_address(shared) - sim::shared_origin);
}

i64 element_bytes(const codegen::TensorMapShape& shape) { return shape.packed ? 8 : 2; }

/// Issues one row of a box, which starts at `at`.
void copy_box_row(sim::Block& block, u32 address, const codegen::TensorMapShape& shape, const std::array<i64, 4>& at,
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
    copies.emplace_back(shape.packed ? block.shared.data() + (address - sim::shared_origin)
                                     : sim::swizzled(block, address, 2 * shape.box[0]),
                        static_cast<const char*>(shape.base) + offset + byte, bytes);
  }
}

/// `land` writes the block's shared memory, and its bytes then count on the barrier.
void land_later(sim::Block& block, const Barrier* barrier, int bytes, std::function<void()> land) {
  ++block.boxes_in_flight;
  grid().later([&block, bytes, land = std::move(land), &state = state_to_signal(block, barrier)] {
    land();
    --block.boxes_in_flight;
    count_down(state, 0, bytes);
  });
}

void copy_box_to(sim::Block& block, void* shared, const TensorMap* map, const std::array<int, 4>& corner,
                 Barrier* barrier) {
  const auto [c0, c1, c2, c3] = corner;
  codegen::TensorMapShape shape;
  std::memcpy(static_cast<void*>(&shape), map->opaque, sizeof(shape));
  if (shape.base == nullptr) grid().fail("it copies through a tensor map that the launch did not fill in");
  const i64 row_bytes = shape.box[0] * element_bytes(shape);
  if (!shape.packed && row_bytes != 32 && row_bytes != 64 && row_bytes != 128) grid().fail("no swizzle fits its box");
  if (c0 * element_bytes(shape) % 16 != 0) {
    grid().fail(fmt::format("its box starts at column {}, which is not 16-byte aligned", c0));
  }
  const i64 rows = i64{shape.box[1]} * shape.box[2] * shape.box[3];
  grid().check_shared(shared, rows * row_bytes, 128);

  std::vector<sim::Copy> copies;
  for (i64 row = 0; row < rows; ++row) {
    const i64 plane = row / shape.box[1];
    copy_box_row(block, shared_address(shared) + row * row_bytes, shape,
                 {c0, c1 + row % shape.box[1], c2 + plane % shape.box[2], c3 + plane / shape.box[2]}, copies);
  }
  const int bytes = 16 * static_cast<int>(copies.size());
  land_later(block, barrier, bytes, [copies = std::move(copies)] {
    for (const sim::Copy& copy : copies) copy.finish();
  });
}

}  // namespace

void copy_async(void* shared, u32 offset, const void* global, bool inside, u64 /*policy*/) {
  grid().check_shared(static_cast<char*>(shared) + offset, 16, 16);
  grid().thread().copies.issue({static_cast<char*>(shared) + offset, global, inside ? 16U : 0U});
}
void copy_word_async(void* shared, const void* global, bool inside) {
  grid().check_shared(shared, 4, 4);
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

void arrive(Barrier* barrier, int count) {
  count_down(state_to_signal(grid().block(), barrier), count, 0);
  grid().yield();
}

void expect_bytes(Barrier* barrier, int bytes) { count_down(state_of(grid().block(), barrier), 0, -bytes); }

void arrive_expecting(Barrier* barrier, int bytes) {
  expect_bytes(barrier, bytes);
  arrive(barrier);
}

void arrive_after_copies(Barrier* barrier) {
  auto& copies = grid().thread().copies;
  grid().later([&copies, count = copies.issued, &state = state_to_signal(grid().block(), barrier)] {
    copies.finish_first(count);
    count_down(state, 1, 0);
  });
}

void wait_for_phase(Barrier* barrier, int parity) {
  if (parity != 0 && parity != 1) grid().fail(fmt::format("it waits for parity {}", parity));
  BarrierState& state = state_of(grid().block(), barrier);
  while (state.phase % 2 == parity) grid().sleep(state.sleepers, "wait_for_phase");
  grid().thread().finished_launch = std::max(grid().thread().finished_launch, state.finished_launch);
}

void copy_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier* barrier, u64 /*policy*/) {
  copy_box_to(grid().block(), shared, map, {c0, c1, c2, c3}, barrier);
}

void store_run(void* global, const void* shared, int bytes, u64 /*policy*/) {
  if (bytes <= 0 || bytes % 16 != 0) grid().fail(fmt::format("it stores a run of {} bytes", bytes));
  grid().check_shared(shared, bytes, 16);
  grid().check_global(global, bytes, 16, sim::Access::write);
  const auto* from = static_cast<const unsigned char*>(shared);
  grid().thread().runs.push_back({global, from, {from, from + bytes}});
  std::memset(global, sim::poison, bytes);
}

void wait_until_runs_are_read() {
  grid().yield();
  sim::Thread& thread = grid().thread();
  for (const sim::Run& run : std::span(thread.runs).subspan(std::exchange(thread.runs_read, thread.runs.size()))) {
    if (!std::equal(run.seen.begin(), run.seen.end(), run.from)) grid().fail("a run changed while TMA was reading it");
  }
}

void wait_until_runs_are_stored() {
  wait_until_runs_are_read();
  for (const sim::Run& run : std::exchange(grid().thread().runs, {}))
    std::memcpy(run.to, run.seen.data(), run.seen.size());
  grid().thread().runs_read = 0;
}

void sync_pair() { grid().sync_pair(); }

void arrive_in(int rank, Barrier* barrier) {
  count_down(state_to_signal(grid().block_of_rank(rank), barrier), 1, 0);
  grid().yield();
}

void send_to(int rank, int* shared, int value, Barrier* barrier) {
  sim::Block& block = grid().block_of_rank(rank);
  land_later(block, barrier, sizeof value,
             [value, to = same_place_in(block, shared)] { std::memcpy(to, &value, sizeof value); });
}

void copy_box_to_both(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier* barrier,
                      u64 /*policy*/) {
  for (const int rank : {0, 1}) copy_box_to(grid().block_of_rank(rank), shared, map, {c0, c1, c2, c3}, barrier);
}

}  // namespace moejit::device::ptx
