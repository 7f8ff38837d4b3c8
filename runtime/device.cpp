#include "runtime/device.hpp"

#include <array>

#include "codegen/error.hpp"

namespace moejit::runtime {
namespace {

CUcontext current_context() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "finding the current context");
  return context;
}

int attribute(CUdevice gpu, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, gpu), "reading the GPU's attributes");
  return value;
}

std::shared_ptr<CUctx_st> retain_primary_context(CUdevice gpu) {
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, gpu), "creating the GPU's context");
  return {context, [gpu](CUcontext /*context*/) { driver().cuDevicePrimaryCtxRelease(gpu); }};
}

int multiprocessors_of(CUcontext context, CUdevice gpu) {
  CUdevResource resource{};
  const bool context_knows = driver().cuCtxGetDevResource != nullptr &&
                             driver().cuCtxGetDevResource(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS;
  if (context_knows && resource.sm.smCount > 0) return static_cast<int>(resource.sm.smCount);
  return attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

}  // namespace

Device open_device(int ordinal, bool portable) {
  const Driver& cuda = driver();
  CUcontext current = current_context();
  CUdevice current_gpu = 0;  // A CUdevice is the ordinal
  if (current != nullptr) check(cuda.cuCtxGetDevice(&current_gpu), "finding the current GPU");
  if (ordinal == current_device) ordinal = current_gpu;

  int count = 0;
  check(cuda.cuDeviceGetCount(&count), "counting the GPUs");
  if (ordinal < 0 || ordinal >= count) {
    throw Failure(Fault::invalid_argument, "device is {}, but this process sees {} GPUs, numbered from 0", ordinal,
                  count);
  }
  CUdevice gpu = 0;
  check(cuda.cuDeviceGet(&gpu, ordinal), "opening the GPU");

  Device device;
  device.ordinal = ordinal;
  device.target = codegen::target_for(attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                                      attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), portable);
  std::array<char, 256> name{};
  check(cuda.cuDeviceGetName(name.data(), name.size() - 1, gpu), "reading the GPU's name");
  device.name = name.data();
  device.l2_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  device.bus_bits = attribute(gpu, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  // The caller's context is only borrowed.
  const bool use_current = current != nullptr && gpu == current_gpu;
  device.context =
      use_current ? std::shared_ptr<CUctx_st>(current, [](CUcontext /*context*/) {}) : retain_primary_context(gpu);
  device.multiprocessors = multiprocessors_of(device.context.get(), gpu);
  return device;
}

double highest_megahertz(const Device& device) {
  return attribute(device.ordinal, CU_DEVICE_ATTRIBUTE_CLOCK_RATE) / 1000.0;
}

ContextScope::ContextScope(CUcontext context) : pushed_(current_context() != context) {
  if (pushed_) check(driver().cuCtxPushCurrent(context), "making the plan's context current");
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  check(driver().cuThreadExchangeStreamCaptureMode(&other_mode_), "relaxing the capture mode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { driver().cuThreadExchangeStreamCaptureMode(&other_mode_); }

}  // namespace moejit::runtime
