// Whether a kernel gives the reference's result on a Problem's first call.
#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "codegen/config.hpp"
#include "reference/number.hpp"
#include "tuning/problem.hpp"

namespace moejit::tuning {

/// Multiplications that the reference may spend on each token count. They decide how many rows are compared.
inline constexpr double quick_check = 5e8;
inline constexpr double thorough_check = 1e10;

/// A byte that makes NaN in every float type, and -1 in every integer one.
inline constexpr unsigned char poison = 0xFF;

[[nodiscard]] reference::Tolerance tolerance_of(const Spec& spec, const codegen::Config& config);

struct CheckResult {
  double error = 0;  ///< The largest relative L2 error of a compared row
  int compared_rows = 0;
  std::string fault;  ///< Empty for a right result

  [[nodiscard]] bool passed() const { return fault.empty(); }
};

/// Runs the reference once, when it is made, and then checks any number of kernels.
class Checker {
 public:
  Checker(Problem& problem, std::span<const int> token_counts, double multiplications = thorough_check);
  /// Expects what `trusted` writes, for a layer whose reference would take too long.
  Checker(Problem& problem, int tokens, const Launch& trusted);

  /// Poisons the output and the workspace, launches, and waits. Every row must be written, and no other; a sample of
  /// them, or all in a small case, must match the reference. `tokens` is one of the counts above.
  [[nodiscard]] CheckResult check(int tokens, const Launch& launch,
                                  const reference::Tolerance& tolerance = reference::exact_tolerance) const;

 private:
  /// In the tokens layout all token counts share their rows.
  [[nodiscard]] std::pair<int, int> key(int tokens, int row) const;

  [[nodiscard]] std::vector<device::u16> read_output_row(const device::Args& args, int row) const;

  Problem& problem_;
  runtime::DeviceBuffer not_finite_;
  std::map<int, std::vector<int>> samples_;
  std::map<std::pair<int, int>, std::vector<double>> expected_;
};

}  // namespace moejit::tuning
