// From a call's described tensors to launches. Nothing here touches a GPU.
#pragma once

#include <vector>

#include "importing/tensors.hpp"

namespace moejit::importing {

struct Setup {
  Spec spec;
  Checkpoint checkpoint = Checkpoint::gptq;
  int device = 0;
  device::DefectReport* report = nullptr;  ///< On the device, and zeros at first
};

struct Launch {
  int kernel;  ///< An index into `kernel_sources`
  unsigned blocks;
  device::ImportJob job;
};

/// To be launched in order on one stream. Throws a Failure for any tensor that is not as the checkpoint's kind has it.
[[nodiscard]] std::vector<Launch> launches_for(const Setup& setup, const moejit_source& source,
                                               const moejit_args& layer);

/// Throws a Failure that explains the defect, if there is one.
void check_report(const Setup& setup, const device::DefectReport& report);

}  // namespace moejit::importing
