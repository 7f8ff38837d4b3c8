// The checks on every load and store that a kernel makes.
#include "tests/sim/grid.hpp"

namespace moejit::sim {
namespace {

std::uintptr_t distance(const void* from, const void* to) {
  return reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
}

bool is_aligned(const void* address, std::size_t alignment) {
  return (distance(nullptr, address) & (alignment - 1)) == 0;
}

}  // namespace

void Grid::check_beyond_stack(const void* address, std::size_t bytes, std::size_t alignment, Access access) {
  if (accesses_since_switch_ > most_accesses_between_switches) fail("it spins without waiting for anything");
  if (distance(block().storage.data(), address) < block().storage.size())
    return check_shared(address, bytes, alignment);
  if (access == Access::read && setup_.kernel.holds(address)) return;
  check_global(address, bytes, alignment, access);
}

void Grid::check_shared(const void* address, std::size_t bytes, std::size_t alignment) const {
  const std::span shared = block().shared;
  const std::uintptr_t offset = distance(shared.data(), address);
  if (offset < shared.size() && bytes <= shared.size() - offset && is_aligned(address, alignment)) return;
  fail(fmt::format("it uses {} bytes at shared byte {}, which is outside the block's {} or not a multiple of {}", bytes,
                   static_cast<std::intptr_t>(offset), shared.size(), alignment));
}

void Grid::check_global(const void* address, std::size_t bytes, std::size_t alignment, Access access) {
  const bool writes = access == Access::write;
  const auto refuse = [&](std::string_view reason) {
    fail(fmt::format("it {} {} bytes at {}, {}", writes ? "writes" : "reads", bytes, setup_.memory.describe(address),
                     reason));
  };
  Buffer* buffer = setup_.memory.find(address, bytes);
  if (buffer == nullptr) return refuse("which is out of bounds");
  if (!is_aligned(address, alignment)) refuse("which is misaligned");
  if (writes && buffer->history.empty()) refuse("which is read-only");

  const auto require_over = [&](int launch) {
    if (launch == setup_.launch || launch <= thread().finished_launch) return;
    refuse(fmt::format("while {} may still use them: it has not waited for the previous kernel",
                       launch == 0 ? "the caller's preceding kernel" : fmt::format("launch {}", launch)));
  };
  require_over(0);
  if (buffer->history.empty()) return;
  const std::size_t offset = distance(buffer->data, address);
  for (Buffer::History& history : std::span(buffer->history).subspan(offset / 2, (bytes + 1) / 2)) {
    require_over(history.writer);
    if (writes) require_over(history.reader);
    (writes ? history.writer : history.reader) = setup_.launch;
  }
}

// The hooks that module.cpp has the compiler call.
#define MOEJIT_HOOK(name) extern "C" MOEJIT_SIMULATED void __wrap___tsan_##name
#define MOEJIT_SIZED_HOOKS(bytes)                                                                      \
  MOEJIT_HOOK(read##bytes)(const void* address) { grid().check(address, bytes, bytes, Access::read); } \
  MOEJIT_HOOK(write##bytes)(const void* address) { grid().check(address, bytes, bytes, Access::write); }
MOEJIT_SIZED_HOOKS(1)
MOEJIT_SIZED_HOOKS(2)
MOEJIT_SIZED_HOOKS(4)
MOEJIT_SIZED_HOOKS(8)
MOEJIT_SIZED_HOOKS(16)
MOEJIT_HOOK(read_range)(const void* address, std::size_t bytes) { grid().check(address, bytes, 1, Access::read); }
MOEJIT_HOOK(write_range)(const void* address, std::size_t bytes) { grid().check(address, bytes, 1, Access::write); }
MOEJIT_HOOK(init)() {}
MOEJIT_HOOK(func_entry)() {}
MOEJIT_HOOK(func_exit)() {}

}  // namespace moejit::sim
