#include "cli/gpu.hpp"

namespace moejit::cli {

Gpu::Gpu(const KernelOptions& kernels, const FirstUseOptions& first_use)
    : settings(settings_of(kernels)),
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

tuning::ProblemOptions problem_options(const RoutingOptions& routing, int max_tokens, bool timed) {
  const auto [skewed, block_rows, choices] = routing;
  return {.max_tokens = max_tokens, .timed = timed, .skewed = skewed, .block_rows = block_rows, .choices = choices};
}

}  // namespace moejit::cli
