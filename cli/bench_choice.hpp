// Which rows and configs the options of `moejit bench` ask for. Nothing here needs a GPU.
#pragma once

#include <optional>
#include <vector>

#include "cli/bench_suite.hpp"
#include "cli/commands.hpp"
#include "codegen/source.hpp"

namespace moejit::cli {

/// The suite's or the model's rows, which are never none: first as they are, and then for each `--variant`.
[[nodiscard]] std::vector<std::vector<SuiteRow>> choose_rows(const BenchOptions& options);

/// The values of `--config`, with each @FILE read. An empty one stands for a row's default.
using NamedConfigs = std::vector<std::optional<codegen::Config>>;
[[nodiscard]] NamedConfigs read_configs(const std::vector<std::string>& arguments);

/// The distinct configs that are legal for the row, generated as a plan would for the row's token range if they can be.
[[nodiscard]] std::vector<codegen::Program> programs_for(const SuiteRow& row, const codegen::Target& target,
                                                         NamedConfigs configs, bool with_candidates);

}  // namespace moejit::cli
