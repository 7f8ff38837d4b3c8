#pragma GCC visibility push(default)
#include <cuda.h>
#include <nvrtc.h>
#pragma GCC visibility pop

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "runtime/symbols.hpp"
#include "tests/runtime/stand_in.hpp"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's

struct CUfunc_st {
  CUcontext context;
  std::string image;
  bool loaded = false;
  int shared_limit = 48 * 1024;
  int carveout = CU_SHAREDMEM_CARVEOUT_DEFAULT;
};
struct CUmod_st : CUfunc_st {};
struct CUstream_st {};
struct _nvrtcProgram {
  std::string cubin;
};

namespace {

moejit::stand_in::State world;
std::mutex mutex;
CUctx_st primary_contexts[] = {{0, 132}, {1, 132}};
thread_local std::array<CUcontext, 8> context_stack{};  // The bottom one stays null
thread_local std::size_t context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext current() { return context_stack.at(context_depth); }

template <class To, class Value>
CUresult answer(To* to, Value value) {
  *to = value;
  return CUDA_SUCCESS;
}

/// Records an effect. It counts as one of the calls that a capture forbids.
template <class Effect>
CUresult unsafe_call(Effect effect) {
  const std::scoped_lock lock(mutex);
  world.capture_spoiled |= world.capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  effect();
  return CUDA_SUCCESS;
}

template <class Effect>
CUresult memory_call(Effect effect) {
  if (!world.allocates) return CUDA_ERROR_NOT_SUPPORTED;
  return current() == nullptr ? CUDA_ERROR_INVALID_CONTEXT : unsafe_call(effect);
}

void* host_address(CUdeviceptr address) { return std::bit_cast<void*>(address); }

}  // namespace

moejit::stand_in::State& moejit::stand_in::state() { return world; }

std::string moejit::stand_in::library_path() {
  Dl_info library{};
  dladdr(&world, &library);
  return library.dli_fname;
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, world.driver_version); }
CUresult cuGetErrorName(CUresult /*error*/, const char** name) { return answer(name, "STAND_IN_ERROR"); }
CUresult cuGetErrorString(CUresult /*error*/, const char** text) { return answer(text, "refused"); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 2); }
CUresult cuDeviceGet(CUdevice* gpu, int ordinal) { return answer(gpu, ordinal); }
CUresult cuDeviceGetName(char* name, int /*size*/, CUdevice /*gpu*/) { return answer(name, 'X'); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = 0); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*gpu*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, world.sm / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, world.sm % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return answer(value, 132);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return answer(value, 50 << 20);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return answer(value, 5120);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  const std::scoped_lock lock(mutex);
  ++world.primary_references;
  return answer(context, &primary_contexts[gpu]);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*gpu*/) {
  const std::scoped_lock lock(mutex);
  return answer(&world.primary_references, world.primary_references - 1);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current()); }
CUresult cuCtxGetDevice(CUdevice* gpu) { return answer(gpu, current()->gpu); }
CUresult cuCtxPushCurrent(CUcontext context) { return answer(&context_stack.at(++context_depth), context); }
CUresult cuCtxPopCurrent(CUcontext* context) { return answer(context, context_stack.at(context_depth--)); }

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType /*type*/) {
  return answer(&resource->sm.smCount, context->multiprocessors);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return memory_call([&] {
    *address = std::bit_cast<CUdeviceptr>(std::malloc(bytes));
    ++world.live_allocations;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return memory_call([&] {
    std::free(host_address(address));
    --world.live_allocations;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  return memory_call([&] { std::memcpy(host_address(to), host_address(from), bytes); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream /*stream*/) {
  return memory_call([&] { std::memset(host_address(to), byte, bytes); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return memory_call([&] { *stream = new CUstream_st; });
}

CUresult cuStreamDestroy(CUstream stream) {
  return memory_call([&] { delete stream; });
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
  return memory_call([] {});
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *module = new CUmod_st{{current(), static_cast<const char*>(image)}};
  return unsafe_call([&] {
    world.loaded_images.push_back((*module)->image);
    ++world.live_modules;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  if (current() != module->context) return CUDA_ERROR_INVALID_CONTEXT;
  delete module;
  return unsafe_call([] { --world.live_modules; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return module->image.find(name) == std::string::npos ? CUDA_ERROR_NOT_FOUND : answer(function, module);
}

CUresult cuFuncLoad(CUfunction function) { return answer(&function->loaded, true); }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return answer(&function->carveout, value);
  const int most = (world.sm == 90 ? 227 : world.sm == 80 ? 163 : 99) * 1024;
  return value > most ? CUDA_ERROR_INVALID_VALUE : answer(&function->shared_limit, value);
}

/// Stricter than the driver: the kernel must be loaded already, and a dependent one have the largest carveout.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** /*parameters*/, void** /*extra*/) {
  if (current() != function->context) return CUDA_ERROR_INVALID_HANDLE;
  const bool dependent = config->numAttrs == 1 &&
                         config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                         config->attrs->value.programmaticStreamSerializationAllowed == 1;
  if (!function->loaded || (dependent && function->carveout != CU_SHAREDMEM_CARVEOUT_MAX_SHARED) ||
      config->gridDimX == 0 || config->blockDimX > 1024 ||
      static_cast<int>(config->sharedMemBytes) > function->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const std::scoped_lock lock(mutex);
  ++world.launches;
  world.last_launch = {current(), config->hStream, dependent};
  world.blocks += config->gridDimX;
  return CUDA_SUCCESS;
}

/// Applies the limits that cuda.h documents, for elements of 2 or 8 bytes.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* /*element_strides*/, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  const cuuint32_t inner_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_UINT64 ? 8 : 2);
  const bool legal = reinterpret_cast<std::uintptr_t>(map) % 64 == 0 &&
                     reinterpret_cast<std::uintptr_t>(base) % 16 == 0 &&
                     std::all_of(sizes, sizes + rank, [](cuuint64_t size) { return size > 0 && size <= 1ULL << 32; }) &&
                     std::all_of(strides, strides + rank - 1,
                                 [](cuuint64_t bytes) { return bytes % 16 == 0 && bytes < 1ULL << 40; }) &&
                     std::all_of(box, box + rank, [](cuuint32_t size) { return size > 0 && size <= 256; }) &&
                     inner_bytes % 16 == 0 && (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || inner_bytes <= 16U << swizzle);
  const std::scoped_lock lock(mutex);
  return legal ? answer(&world.tensor_maps, world.tensor_maps + 1) : CUDA_ERROR_INVALID_VALUE;
}

// The rest of what the runtime looks up.
#define MOEJIT_REFUSE_AS(name, symbol)                                \
  __attribute__((visibility("default"))) CUresult name() asm(symbol); \
  CUresult name() { return CUDA_ERROR_NOT_SUPPORTED; }
#define MOEJIT_REFUSE(name) MOEJIT_REFUSE_AS(refuse_##name, MOEJIT_SYMBOL_NAME(name))
MOEJIT_REFUSE(cuStreamQuery)
MOEJIT_REFUSE(cuStreamBeginCapture)
MOEJIT_REFUSE(cuStreamEndCapture)
MOEJIT_REFUSE(cuEventCreate)
MOEJIT_REFUSE(cuEventDestroy)
MOEJIT_REFUSE(cuEventRecord)
MOEJIT_REFUSE(cuEventSynchronize)
MOEJIT_REFUSE(cuGraphInstantiateWithFlags)
MOEJIT_REFUSE(cuGraphLaunch)
MOEJIT_REFUSE(cuGraphDestroy)
MOEJIT_REFUSE(cuGraphExecDestroy)
MOEJIT_REFUSE_AS(refuse_elapsed_time, "cuEventElapsedTime")

// NVRTC's "cubin" is the source itself.

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = world.nvrtc_version / 1000;
  *minor = world.nvrtc_version % 1000 / 10;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "STAND_IN_ERROR"; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  return *count = static_cast<int>(world.architectures.size()), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetSupportedArchs(int* list) { return std::ranges::copy(world.architectures, list), NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int /*headers*/,
                               const char* const* /*texts*/, const char* const* /*names*/) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram /*program*/, int count, const char* const* options) {
  world.while_compiling();
  const std::scoped_lock lock(mutex);
  ++world.compiles;
  world.last_options.assign(options, options + count);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram /*program*/, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram /*program*/, char* log) { return *log = '\0', NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return *size = program->cubin.size(), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* bytes) {
  return std::ranges::copy(program->cubin, bytes), NVRTC_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
