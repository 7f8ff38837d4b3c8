#pragma once

#include "importing/jobs.hpp"
#include "runtime/program.hpp"
#include "runtime/resources.hpp"

namespace moejit::importing {

/// The loaded import kernels for one spec and kind of checkpoint. Threads may share it.
class Importer {
 public:
  Importer(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec, Checkpoint checkpoint);
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  void describe(moejit_args& layer) const { describe_outputs(setup_.spec, setup_.device, layer); }
  void run(const moejit_source& source, const moejit_args& layer, CUstream stream) const;
  /// Waits for the stream, and throws a Failure if any run so far met a defect.
  void finish(CUstream stream) const;

 private:
  runtime::Device device_;
  std::vector<runtime::Kernel> kernels_;
  runtime::DeviceBuffer report_;
  Setup setup_;
};

}  // namespace moejit::importing
