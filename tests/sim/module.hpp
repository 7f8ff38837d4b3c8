// A generated kernel, compiled for the host and loaded.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/source.hpp"

namespace moejit::sim {

class Module {
 public:
  /// Compiles the unchanged source, unless an earlier run left the result in the build folder. It stays loaded.
  explicit Module(codegen::KernelSource source);

  [[nodiscard]] const codegen::KernelSource& source() const { return source_; }
  [[nodiscard]] void* entry() const { return entry_; }
  /// Whether this is the address of one of the kernel's own constants.
  [[nodiscard]] bool holds(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - start_ < bytes_;
  }
  /// The kernel's source lines on the calling stack, innermost first.
  [[nodiscard]] std::string stack_trace() const;

 private:
  codegen::KernelSource source_;
  std::string path_;
  void* entry_ = nullptr;
  std::uintptr_t start_ = 0;
  std::uintptr_t bytes_ = 0;
};

}  // namespace moejit::sim
