#pragma once

#include <memory>
#include <string>

#include "runtime/device.hpp"
#include "runtime/nvrtc.hpp"

namespace moejit::runtime {

/// One entry point, wholly loaded into a device's context. Copies share it.
class Kernel {
 public:
  Kernel(const Device& device, const Cubin& cubin, const std::string& name, int threads, int shared_bytes = 0);

  /// The device's context must be current. A `dependent` launch may start before the stream's previous kernel ends.
  void launch(unsigned blocks, void** parameters, CUstream stream, bool dependent, int least_shared_bytes = 0) const;

  /// An ordinary launch. Each value must have its parameter's exact type.
  template <class... Values>
  void operator()(unsigned blocks, CUstream stream, Values... values) const {
    void* parameters[] = {&values..., nullptr};
    launch(blocks, parameters, stream, false);
  }

  [[nodiscard]] CUfunction function() const { return function_; }

 private:
  std::shared_ptr<CUmod_st> module_;
  CUfunction function_ = nullptr;
  int threads_;
  int shared_bytes_;
};

}  // namespace moejit::runtime
