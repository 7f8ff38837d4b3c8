// The benchmark's results as a table, as CSV or as JSON.
#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench_suite.hpp"

namespace moejit::cli {

/// One config on one row.
struct Measurement {
  std::string config{};
  std::string status = "ok";  ///< Or "wrong: ...", "failed: ..." or "unsupported: ..."
  std::optional<double> time_us{};
  std::optional<double> error{};
  std::optional<double> read_us{};
  std::optional<double> distinct_experts{};
  std::optional<double> over_plain{};  ///< A variant's time over the plain layer's
  std::string steps{};                 ///< What each launch adds to the time
};

/// Prints each line as it comes. With CSV or JSON on standard output, the table goes to standard error.
class BenchReport {
 public:
  enum class Format { table, csv, json };

  BenchReport(Format format, std::string gpu);

  /// The lines of one row come one after another, and the row outlives the report.
  void add(const SuiteRow& row, const Measurement& measurement);
  /// Prints geometric means over each row's fastest right config.
  void finish() const;

 private:
  struct Line {
    const SuiteRow* row;
    Measurement measurement;
  };

  Format format_;
  std::string gpu_;
  std::FILE* table_;
  std::vector<Line> lines_;
};

}  // namespace moejit::cli
