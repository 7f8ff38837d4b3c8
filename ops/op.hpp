#pragma once

#include "ops/calls.hpp"
#include "runtime/program.hpp"

namespace moejit::ops {

/// One op's loaded kernels. Threads may share it.
class Op {
 public:
  Op(const runtime::Device& device, runtime::Compiler& compiler, Setup setup)
      : device_(device),
        setup_(std::move(setup)),
        kernels_(runtime::load_kernels(device, program_for(setup_, device.target), compiler)) {
    setup_.device = device.ordinal;
  }

  [[nodiscard]] const Setup& setup() const { return setup_; }

  template <class Args>
  void run(const Args& args, CUstream stream) const {
    auto call = call_for(setup_, args);
    void* parameters[] = {&call.job};
    const runtime::ContextScope scope(device_);
    for (const auto& [kernel, blocks] : call.launches) {
      if (blocks > 0) kernels_[kernel].launch(blocks, parameters, stream, device_.target.has_dependent_launch());
    }
  }

 private:
  runtime::Device device_;
  Setup setup_;
  std::vector<runtime::Kernel> kernels_;
};

}  // namespace moejit::ops
