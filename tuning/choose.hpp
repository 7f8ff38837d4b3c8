// The config for each of a plan's token ranges: the stored record, else the winner of a search, else the default.
#pragma once

#include <vector>

#include "runtime/compiler.hpp"
#include "runtime/device.hpp"
#include "tuning/record.hpp"

namespace moejit::tuning {

inline constexpr double max_budget_seconds = 86400;

enum class Search : int {
  never,
  if_unrecorded,  ///< A search that cannot run, for want of memory or of a compiler, is a warning and stores nothing
  always,         ///< Replaces the records of ranges that get time; a search that cannot run is a Failure
};

/// Both vectors have one entry for each of `codegen::token_ranges(max_tokens)`.
struct Choices {
  std::vector<codegen::Config> configs;
  std::vector<Record> records;  ///< What is known about each config
  int searched = 0;             ///< How many of the ranges were searched just now
};

/// The device's context must be current. The winners' cubins stay in `compiler`, and reach the disk when a plan asks
/// for them. The budget is for all ranges together; compiles that are under way when it ends are waited for.
/// A range in which every tried candidate fails is a Failure in any search, and then nothing is stored.
[[nodiscard]] Choices choose_configs(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                                     int max_tokens, Search search, double budget_seconds);

/// Needs no GPU. Every list of configs that `choose_configs` could give without a search: first the defaults, then one
/// for each kind of hardware that has records for the compiler's target.
[[nodiscard]] std::vector<std::vector<codegen::Config>> known_configs(const runtime::Compiler& compiler,
                                                                      const Spec& spec, int max_tokens);

}  // namespace moejit::tuning
