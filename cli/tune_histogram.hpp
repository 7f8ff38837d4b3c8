// How often a served model chose each expert, from a CSV file.
#pragma once

#include <string>
#include <vector>

#include "cli/model_set.hpp"

namespace moejit::cli {

class Histogram {
 public:
  /// The columns are `expert` and `count`; others are ignored, and an expert's rows add up. Throws a Failure that
  /// names the line.
  explicit Histogram(std::string path);

  /// One for each expert. Throws a Failure if the file cannot be this layer's.
  [[nodiscard]] std::vector<double> shares_of_layer(const NamedSpec& layer) const;
  /// A rank's grouped GEMM has only some of the experts, and takes the busiest rank's.
  [[nodiscard]] std::vector<double> shares_of_gemm(const Spec& gemm) const;

 private:
  std::string path_;
  std::vector<double> counts_;
};

}  // namespace moejit::cli
