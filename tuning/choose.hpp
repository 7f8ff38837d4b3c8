// The config for each of a plan's token ranges: the record, else the winner of a search, else the default.
#pragma once

#include <vector>

#include "tuning/record.hpp"

namespace moejit::tuning {

inline constexpr double max_budget_seconds = 86400;

/// Throws a Failure unless it is above 0 and at most `max_budget_seconds`.
void check_budget(double seconds);

struct Choices {
  runtime::Configs configs;
  std::vector<Record> records;  ///< One for each of `codegen::token_ranges(max_tokens)`
  int searched = 0;             ///< How many of those ranges were searched just now
};

/// The compiler's settings say whether to search, and for how long in all; compiles that are under way by then are
/// waited for. The winners' cubins stay in `compiler`, and reach the disk when a plan asks for them.
/// A search that cannot run, for want of memory or of a compiler, is a warning, and a range in which every tried config
/// fails is a Failure. Neither stores anything. The device's context must be current.
[[nodiscard]] Choices choose_configs(const runtime::Device& device, runtime::Compiler& compiler, const Spec& spec,
                                     int max_tokens);

/// Needs no GPU. Every list of configs that `choose_configs` could give without a search: first the defaults, then one
/// for each kind of hardware that has records, stored or built in, for the compiler's target.
[[nodiscard]] std::vector<runtime::Configs> known_configs(const runtime::Compiler& compiler, const Spec& spec,
                                                          int max_tokens);

}  // namespace moejit::tuning
