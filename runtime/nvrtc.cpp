#include "runtime/nvrtc.hpp"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <algorithm>
#include <vector>

#include "codegen/error.hpp"
#include "codegen/source.hpp"
#include "runtime/driver.hpp"
#include "runtime/symbols.hpp"

#define MOEJIT_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion)                 \
  X(nvrtcGetErrorString)          \
  X(nvrtcGetNumSupportedArchs)    \
  X(nvrtcGetSupportedArchs)       \
  X(nvrtcCreateProgram)           \
  X(nvrtcDestroyProgram)          \
  X(nvrtcCompileProgram)          \
  X(nvrtcGetProgramLogSize)       \
  X(nvrtcGetProgramLog)           \
  X(nvrtcGetCUBINSize)            \
  X(nvrtcGetCUBIN)

namespace moejit::runtime {
namespace {

namespace fs = std::filesystem;

/// The newest first. A bare name is left to the dynamic loader, which also knows what the process has already loaded.
std::vector<fs::path> library_files(const Settings& settings) {
  if (!settings.nvrtc.empty()) return {settings.nvrtc};
  std::vector<fs::path> files;
  for (const std::string major : {"13", "12"}) {
    const std::string name = "libnvrtc.so." + major;
    files.emplace_back(name);
    for (const fs::path& root : {settings.cuda_home, fs::path("/usr/local/cuda"), fs::path("/usr/local/cuda-" + major),
                                 fs::path("/opt/cuda")}) {
      for (const char* folder : {"lib64", "lib"}) {
        std::error_code ignored;
        if (!root.empty() && fs::exists(root / folder / name, ignored)) files.push_back(root / folder / name);
      }
    }
  }
  return files;
}

}  // namespace

struct Nvrtc::Functions {
#define MOEJIT_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  MOEJIT_NVRTC_FUNCTIONS(MOEJIT_DECLARE)
  int version = 0;

  explicit Functions(const fs::path& file) {
    void* library = open_library(file.c_str());
    if (library == nullptr) throw Failure(Fault::no_compiler, "{}", ::dlerror());
#define MOEJIT_REQUIRE(name) \
  if (!resolve(library, #name, name)) throw Failure(Fault::no_compiler, "{} has no " #name, file.native());
    MOEJIT_NVRTC_FUNCTIONS(MOEJIT_REQUIRE)
    int major = 0;
    int minor = 0;
    check(nvrtcVersion(&major, &minor));
    version = 1000 * major + 10 * minor;
    // NVRTC opens its other half by bare name, which fails outside the loader's path unless that is loaded already.
    const fs::path builtins = file.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
    if (file.has_parent_path()) static_cast<void>(open_library(builtins.c_str()));
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) throw Failure(Fault::compile, "NVRTC failed: {}", nvrtcGetErrorString(result));
  }

  void check_suits(const codegen::Target& target, int driver_version) const {
    if (!driver_accepts(driver_version, version)) {
      throw Failure(Fault::no_compiler, "NVRTC {} is a major version ahead of the driver, which is for CUDA {}",
                    version_text(version), version_text(driver_version));
    }
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    std::vector<int> architectures(count);
    check(nvrtcGetSupportedArchs(architectures.data()));
    if (std::ranges::find(architectures, target.sm) == architectures.end()) {
      throw Failure(Fault::no_compiler, "NVRTC {} cannot compile for sm_{}, only for sm_{}", version_text(version),
                    target.sm, fmt::join(architectures, ", sm_"));
    }
  }
};

Nvrtc::Nvrtc(const Settings& settings, const codegen::Target& target, int driver_version) {
  std::vector<std::string> reasons;
  for (const fs::path& file : library_files(settings)) {
    try {
      auto functions = std::make_shared<const Functions>(file);
      functions->check_suits(target, driver_version);
      functions_ = std::move(functions);
      return;
    } catch (const Failure& failure) {
      if (std::ranges::find(reasons, failure.what()) == reasons.end()) reasons.emplace_back(failure.what());
    }
  }
  throw Failure(Fault::no_compiler,
                "there is no usable NVRTC ({}); install a CUDA toolkit that suits the driver and the GPU, and set "
                "CUDA_HOME to its folder or MOEJIT_NVRTC to its libnvrtc",
                fmt::join(reasons, "; "));
}

int Nvrtc::version() const { return functions_->version; }

Cubin Nvrtc::compile(const Source& source, std::span<const std::string> options) const {
  const Functions& nvrtc = *functions_;
  std::vector<const char*> header_names;
  std::vector<const char*> header_texts;
  for (const codegen::Header& header : codegen::template_headers()) {
    header_names.push_back(header.name.data());
    header_texts.push_back(header.text.data());
  }
  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.nvrtcCreateProgram(&program, source.text.c_str(), (source.name + ".cu").c_str(),
                                       static_cast<int>(header_names.size()), header_texts.data(),
                                       header_names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(&program, nvrtc.nvrtcDestroyProgram);

  std::vector<const char*> arguments;
  for (const std::string& option : options) arguments.push_back(option.c_str());
  // From 12.9 NVRTC has a cache of its own, for which it starts the driver: that breaks a process that later forks.
  if (nvrtc.version >= 12090) arguments.push_back("--no-cache");
  // Leaves out textures and the runtime API. The cubin is the same, and parsing, which threads do in turn, is shorter.
  if (nvrtc.version >= 12040) arguments.push_back("--minimal");
  const nvrtcResult result = nvrtc.nvrtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());

  const auto fetch = [&](auto get_size, auto get_bytes) {
    std::size_t size = 0;
    nvrtc.check(get_size(program, &size));
    std::string bytes(size, '\0');
    nvrtc.check(get_bytes(program, bytes.data()));
    return bytes;
  };
  std::string log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
  std::erase(log, '\0');
  if (result != NVRTC_SUCCESS) {
    throw Failure(Fault::compile, "NVRTC {} could not compile kernel {} ({}):\n{}", version_text(nvrtc.version),
                  source.name, nvrtc.nvrtcGetErrorString(result), log);
  }
  return {.bytes = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
          .compiler_version = nvrtc.version,
          .log = std::move(log)};
}

}  // namespace moejit::runtime
