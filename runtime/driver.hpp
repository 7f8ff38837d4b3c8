// The CUDA driver, opened at first need so that the library loads where there is none.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>

#define MOEJIT_DRIVER_FUNCTIONS(X)     \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuGetErrorName)                    \
  X(cuGetErrorString)                  \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetAttribute)              \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxRelease)         \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuMemAlloc)                        \
  X(cuMemFree)                         \
  X(cuMemGetInfo)                      \
  X(cuMemcpyAsync)                     \
  X(cuMemsetD8Async)                   \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamSynchronize)               \
  X(cuStreamQuery)                     \
  X(cuStreamBeginCapture)              \
  X(cuStreamEndCapture)                \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventSynchronize)                \
  X(cuGraphInstantiateWithFlags)       \
  X(cuGraphLaunch)                     \
  X(cuGraphDestroy)                    \
  X(cuGraphExecDestroy)                \
  X(cuModuleLoadData)                  \
  X(cuModuleGetFunction)               \
  X(cuModuleUnload)                    \
  X(cuFuncSetAttribute)                \
  X(cuLaunchKernelEx)                  \
  X(cuTensorMapEncodeTiled)

// Null on a driver older than 12.4.
#define MOEJIT_OPTIONAL_DRIVER_FUNCTIONS(X) \
  X(cuFuncLoad)                             \
  X(cuCtxGetDevResource)                    \
  X(cuDeviceGetDevResource)                 \
  X(cuDevSmResourceSplitByCount)            \
  X(cuDevResourceGenerateDesc)              \
  X(cuGreenCtxCreate)                       \
  X(cuGreenCtxDestroy)                      \
  X(cuCtxFromGreenCtx)

namespace moejit::runtime {

/// Called as `check(driver().cuMemGetInfo(&free, &total), "reading the free memory")`. The members go through cuda.h's
/// renaming macros, so each is the exported symbol that has the declared signature.
///
/// It leaves out whatever waits for the whole context or uses the default stream: a plan may be made, and tuned, while
/// the caller captures a graph, and either would spoil that capture.
struct Driver {
#define MOEJIT_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  MOEJIT_DRIVER_FUNCTIONS(MOEJIT_DECLARE)
  MOEJIT_OPTIONAL_DRIVER_FUNCTIONS(MOEJIT_DECLARE)
#undef MOEJIT_DECLARE
  /// cuEventElapsedTime's first version: newer headers rename it to one that only 12.8 and later export.
  CUresult (*event_milliseconds)(float*, CUevent, CUevent) = nullptr;
  int version = 0;  ///< 1000 x major + 10 x minor
};

/// Throws a Failure with Fault::no_driver where there is no driver or no GPU.
[[nodiscard]] const Driver& driver();
[[nodiscard]] bool has_gpu();

/// Throws a Failure with Fault::cuda, "ACTION failed: ...", for anything but success.
void check(CUresult result, std::string_view action);

/// "13.0" for 13000.
[[nodiscard]] std::string version_text(int version);

}  // namespace moejit::runtime
