#include "importing/importer.hpp"

namespace moejit::importing {

Importer::Importer(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec, Checkpoint checkpoint)
    : device_(device),
      kernels_(runtime::load_kernels(device, {spec, device.target, {}, kernel_sources(spec, checkpoint)}, compiler)),
      setup_{.spec = spec, .checkpoint = checkpoint, .device = device.ordinal} {
  const runtime::ContextScope scope(device);
  for (const runtime::Kernel& kernel : kernels_) {
    // Readers load each word once for every weight in it, and count on L1.
    runtime::check(
        runtime::driver().cuFuncSetAttribute(kernel.function(), CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                             CU_SHAREDMEM_CARVEOUT_DEFAULT),
        "setting up an import kernel");
  }
  runtime::DeviceBuffer report(sizeof(device::DefectReport));
  const runtime::Stream stream;
  stream.fill(report.data(), 0, report.size());
  stream.synchronize();
  setup_.report = report.data<device::DefectReport>();
  report_ = std::move(report);
}

Importer::~Importer() {
  try {
    const runtime::RelaxedCaptureScope relaxed;
    const runtime::ContextScope scope(device_);
    report_ = runtime::DeviceBuffer();
  } catch (const Failure&) {
    // At exit the driver may have shut down first.
  }
}

void Importer::run(const moejit_source& source, const moejit_args& layer, CUstream stream) const {
  const std::vector<Launch> launches = launches_for(setup_, source, layer);
  const runtime::ContextScope scope(device_);
  for (const Launch& launch : launches) kernels_[launch.kernel](launch.blocks, stream, launch.job);
}

void Importer::finish(CUstream stream) const {
  const runtime::RelaxedCaptureScope relaxed;
  const runtime::ContextScope scope(device_);
  device::DefectReport report{};
  constexpr std::string_view action = "waiting for the import";
  runtime::check(runtime::driver().cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&report),
                                                 reinterpret_cast<CUdeviceptr>(setup_.report), sizeof report, stream),
                 action);
  runtime::check(runtime::driver().cuStreamSynchronize(stream), action);
  check_report(setup_, report);
}

}  // namespace moejit::importing
