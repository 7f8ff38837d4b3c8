#include "runtime/kernel.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace moejit::runtime {
namespace {

/// The module keeps its context alive. Unloading ignores errors: at exit the driver may have shut down first.
std::shared_ptr<CUmod_st> load_module(const Device& device, const Cubin& cubin, std::string_view action) {
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, cubin.bytes.data()), action);
  return {module, [context = device.context](CUmodule loaded) {
            if (driver().cuCtxPushCurrent(context.get()) != CUDA_SUCCESS) return;
            CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            driver().cuThreadExchangeStreamCaptureMode(&mode);
            driver().cuModuleUnload(loaded);
            driver().cuThreadExchangeStreamCaptureMode(&mode);
            CUcontext popped = nullptr;
            driver().cuCtxPopCurrent(&popped);
          }};
}

}  // namespace

Kernel::Kernel(const Device& device, const Cubin& cubin, const std::string& name, int threads, int shared_bytes)
    : threads_(threads), shared_bytes_(shared_bytes) {
  const Driver& cuda = driver();
  const ContextScope scope(device);
  const std::string action =
      fmt::format("loading kernel {} (NVRTC {}, {} bytes of shared memory) on a driver for CUDA {}", name,
                  version_text(cubin.compiler_version), shared_bytes, version_text(cuda.version));
  module_ = load_module(device, cubin, action);
  check(cuda.cuModuleGetFunction(&function_, module_.get(), name.c_str()), action);
  // Lazy loading would leave this to the first launch, where it may synchronise the context.
  if (cuda.cuFuncLoad != nullptr) check(cuda.cuFuncLoad(function_), action);
  check(cuda.cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                std::max(shared_bytes, device.target.shared_bytes_to_limit(1))),
        action);
  // Kernels whose carveouts differ cannot share a multiprocessor, so a dependent launch would not overlap.
  check(cuda.cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
        action);
}

void Kernel::launch(unsigned blocks, void** parameters, CUstream stream, bool dependent, int least_shared_bytes) const {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(threads_),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(std::max(shared_bytes_, least_shared_bytes)),
                              .hStream = stream,
                              .attrs = &attribute,
                              .numAttrs = dependent ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, function_, parameters, nullptr), "launching a kernel");
}

}  // namespace moejit::runtime
