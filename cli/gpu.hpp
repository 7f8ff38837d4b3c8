// What the commands that need a GPU set up alike.
#pragma once

#include "cli/commands.hpp"
#include "runtime/compiler.hpp"
#include "runtime/device.hpp"
#include "tuning/problem.hpp"

namespace moejit::cli {

/// The current GPU, whose context is current for as long as this lives.
struct Gpu {
  Gpu(const KernelOptions& kernels, const FirstUseOptions& first_use);

  [[nodiscard]] runtime::Compiler make_compiler() const;
  /// Its kernels are no part of any plan, so they are compiled even under `--no-compile`.
  [[nodiscard]] tuning::Probe make_probe() const;

  runtime::Settings settings;
  runtime::Device device;
  runtime::ContextScope scope;
};

[[nodiscard]] tuning::ProblemOptions problem_options(const RoutingOptions& routing, int max_tokens, bool timed);

}  // namespace moejit::cli
