#include "cli/gpu.hpp"

#include <fmt/format.h>

namespace moejit::cli {

void print_warning(LogLevel /*level*/, std::string_view message) {
  fmt::print(stderr, "moejit: warning: {}\n", message);
}

Gpu::Gpu(const KernelOptions& kernels, const FirstUseOptions& first_use)
    : settings(settings_of(kernels)),
      device(runtime::open_device(runtime::current_device, kernels.portable)),
      scope(device) {
  settings.tune = first_use.tune.value_or(settings.tune);
  settings.tune_seconds = first_use.budget.value_or(settings.tune_seconds);
  settings.log = [other = settings.log](LogLevel level, std::string_view message) {
    if (level == LogLevel::warning) {
      print_warning(level, message);
    } else {
      other(level, message);
    }
  };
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
