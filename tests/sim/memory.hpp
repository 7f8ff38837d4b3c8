// The simulated GPU's global memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace moejit::sim {

struct Buffer {
  /// The last launches that used two bytes. Launch 0 is the caller's preceding kernel, which may have used anything.
  struct History {
    std::uint8_t writer = 0;
    std::uint8_t reader = 0;
  };

  std::string name;
  unsigned char* data = nullptr;
  std::size_t bytes = 0;
  std::vector<History> history;  ///< Empty for a buffer that kernels may only read
  std::unique_ptr<unsigned char[]> storage;

  [[nodiscard]] bool holds(const void* address, std::size_t length) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data);
    return offset < bytes && length <= bytes - offset;
  }
};

class Memory {
 public:
  /// 16-byte aligned, and far enough from other buffers that an overrun lands in none.
  void* allocate(std::string name, std::size_t bytes, bool writable);
  void free(void* data) { buffers_.erase(data); }
  void forget_history();

  /// Null unless one buffer holds all of these bytes.
  [[nodiscard]] Buffer* find(const void* address, std::size_t bytes);
  /// Names an address by the nearest buffer.
  [[nodiscard]] std::string describe(const void* address) const;

 private:
  std::map<const void*, Buffer, std::greater<>> buffers_;
};

}  // namespace moejit::sim
