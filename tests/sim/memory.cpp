#include "tests/sim/memory.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace moejit::sim {
namespace {

constexpr std::size_t margin = 1 << 20;

}  // namespace

void* Memory::allocate(std::string name, std::size_t bytes, bool writable) {
  auto storage = std::make_unique_for_overwrite<unsigned char[]>(bytes + 2 * margin);
  unsigned char* data = storage.get() + margin;
  buffers_[data] = {std::move(name), data, bytes, std::vector<Buffer::History>(writable ? (bytes + 1) / 2 : 0),
                    std::move(storage)};
  return data;
}

void Memory::forget_history() {
  for (auto& [data, buffer] : buffers_) std::ranges::fill(buffer.history, Buffer::History{});
}

Buffer* Memory::find(const void* address, std::size_t bytes) {
  const auto below = buffers_.lower_bound(address);
  return below != buffers_.end() && below->second.holds(address, bytes) ? &below->second : nullptr;
}

std::string Memory::describe(const void* address) const {
  for (const auto& [data, buffer] : buffers_) {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data);
    if (offset + margin < buffer.bytes + 2 * margin) {
      return fmt::format("byte {} of {} ({} bytes)", static_cast<std::intptr_t>(offset), buffer.name, buffer.bytes);
    }
  }
  return fmt::format("the wild address {}", address);
}

}  // namespace moejit::sim
