// The rows that `moejit bench` times, from a CSV file.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "moejit/spec.hpp"

namespace moejit::cli {

inline constexpr int max_suite_rows = 10000;

struct SuiteRow {
  std::string layer;
  Spec spec;
  int tokens = 0;
  std::optional<double> distinct_experts{};
  std::optional<double> best_peer_us{};
  /// Every column but `layer`, `tokens` and the Spec's, by its name in lower case, to be passed on to the report.
  std::vector<std::pair<std::string, std::string>> other_cells{};
};

/// Throws a Failure that names the line and the column. Never empty.
[[nodiscard]] std::vector<SuiteRow> read_suite(const std::string& path);

/// `name` is a format, or the dtype of 16-bit weights. An error names `field`.
void set_weights(Spec& spec, std::string_view field, const std::string& name);

}  // namespace moejit::cli
