// What the commands that need a GPU set up alike.
#pragma once

#include "cli/gpu_commands.hpp"
#include "runtime/compiler.hpp"
#include "runtime/device.hpp"
#include "tuning/probe.hpp"

namespace moejit::cli {

/// The current GPU, whose context is current for as long as this lives.
struct Gpu {
  /// Warnings go to standard error.
  Gpu(const KernelOptions& kernels, const FirstUseOptions& first_use);

  [[nodiscard]] runtime::Compiler make_compiler() const;
  /// Its kernels are no part of any plan, so they are compiled even under `--no-compile`.
  [[nodiscard]] tuning::Probe make_probe() const;

  runtime::Settings settings;
  runtime::Device device;
  runtime::ContextScope scope;
};

/// The model's name, with a number after it where the model has several distinct layers.
[[nodiscard]] std::string layer_name(const models::Model& model, std::size_t layer);

}  // namespace moejit::cli
