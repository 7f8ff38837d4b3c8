#include "cli/gpu.hpp"

#include <fmt/format.h>

#include "cli/cache_files.hpp"

namespace moejit::cli {

Gpu::Gpu(const KernelOptions& kernels, const FirstUseOptions& first_use)
    : settings(cache_settings(kernels)),
      device(runtime::open_device(runtime::current_device, kernels.portable)),
      scope(device) {
  settings.tune = first_use.tune.value_or(settings.tune);
  settings.tune_seconds = first_use.budget.value_or(settings.tune_seconds);
}

runtime::Compiler Gpu::make_compiler() const { return {settings, device.target, runtime::driver().version}; }

tuning::Probe Gpu::make_probe() const {
  runtime::Settings compiling = settings;
  compiling.no_compile = false;
  runtime::Compiler compiler(compiling, device.target, runtime::driver().version);
  return {device, compiler};
}

std::string layer_name(const models::Model& model, std::size_t layer) {
  return model.layers.size() == 1 ? model.name : fmt::format("{}#{}", model.name, layer + 1);
}

}  // namespace moejit::cli
