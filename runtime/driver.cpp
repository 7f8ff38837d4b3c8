#include "runtime/driver.hpp"

#include "codegen/error.hpp"
#include "runtime/symbols.hpp"

static_assert(CUDA_VERSION >= 12040, "moejit needs the headers of CUDA 12.4 or newer; set CUDA_HOME to such a toolkit");

namespace moejit::runtime {
namespace {

std::string describe(const Driver& cuda, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (cuda.cuGetErrorName(result, &name) != CUDA_SUCCESS || cuda.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

[[noreturn]] void fail_without_gpu(std::string_view reason) {
  throw Failure(Fault::no_driver,
                "{}; running a layer needs an NVIDIA GPU and driver 525 or newer, but building a cache does not",
                reason);
}

Driver open_driver() {
  void* library = open_library("libcuda.so.1");
  if (library == nullptr) fail_without_gpu(fmt::format("there is no CUDA driver ({})", ::dlerror()));
  Driver cuda;
  const auto require = [&](const char* name, auto& function) {
    if (!resolve(library, name, function)) fail_without_gpu(fmt::format("the CUDA driver has no {}", name));
  };
#define MOEJIT_REQUIRE(name) require(MOEJIT_SYMBOL_NAME(name), cuda.name);
#define MOEJIT_TRY(name) resolve(library, MOEJIT_SYMBOL_NAME(name), cuda.name);
  MOEJIT_DRIVER_FUNCTIONS(MOEJIT_REQUIRE)
  MOEJIT_OPTIONAL_DRIVER_FUNCTIONS(MOEJIT_TRY)
#undef MOEJIT_REQUIRE
#undef MOEJIT_TRY
  require("cuEventElapsedTime", cuda.event_milliseconds);

  CUresult result = cuda.cuInit(0);
  if (result == CUDA_SUCCESS) result = cuda.cuDriverGetVersion(&cuda.version);
  if (result != CUDA_SUCCESS) fail_without_gpu("the CUDA driver did not start: " + describe(cuda, result));
  return cuda;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

bool has_gpu() {
  try {
    int count = 0;
    return driver().cuDeviceGetCount(&count) == CUDA_SUCCESS && count > 0;
  } catch (const Failure&) {
    return false;
  }
}

void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) throw Failure(Fault::cuda, "{} failed: {}", action, describe(driver(), result));
}

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

}  // namespace moejit::runtime
