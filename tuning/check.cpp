#include "tuning/check.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "codegen/launch.hpp"
#include "codegen/source.hpp"
#include "codegen/spec.hpp"
#include "reference/matrix.hpp"
#include "tuning/sample.hpp"

namespace moejit::tuning {
namespace {

constexpr double fewest_rows = 4;
constexpr double most_rows = 4096;
constexpr int trusted_rows = 32;

/// Among the rows that the layer writes.
std::vector<int> sample_live_rows(const std::vector<bool>& live, int count) {
  std::vector<int> live_rows;
  for (int row = 0; row < std::ssize(live); ++row) {
    if (live[row]) live_rows.push_back(row);
  }
  std::vector<int> sample = sample_rows(static_cast<int>(live_rows.size()), count);
  for (int& row : sample) row = live_rows[row];
  return sample;
}

}  // namespace

reference::Tolerance tolerance_of(const Spec& spec, const codegen::Config& config) {
  return codegen::quantizes_activations(spec, config) ? reference::quantized_tolerance : reference::exact_tolerance;
}

std::pair<int, int> Checker::key(int tokens, int row) const {
  return {problem_.spec().layout == Layout::tokens ? 0 : tokens, row};
}

Checker::Checker(Problem& problem, std::span<const int> token_counts, double multiplications) : problem_(problem) {
  const Spec& spec = problem.spec();
  const auto row_cost = static_cast<double>(
      spec.gemm_only ? std::int64_t{codegen::is_gated(spec) ? 2 : 1} * spec.hidden * spec.intermediate
                     : codegen::expert_elements(spec, spec.top_k * spec.intermediate + spec.shared_intermediate));
  const auto count = static_cast<int>(std::clamp(multiplications / row_cost, fewest_rows, most_rows));

  // The reference fetches every weight that it needs once a pass, so the tokens layout gets a single pass.
  const int most_tokens = std::ranges::max(token_counts);
  std::map<int, std::set<int>> passes;
  for (const int tokens : token_counts) {
    const std::vector<int>& sample = samples_[tokens] = sample_live_rows(problem.live_rows(tokens), count);
    passes[spec.layout == Layout::tokens ? most_tokens : tokens].insert(sample.begin(), sample.end());
  }
  for (const auto& [tokens, row_set] : passes) {
    const std::vector<int> rows(row_set.begin(), row_set.end());
    problem.avoid_near_ties(rows);
    auto outputs = reference::output_rows(spec, problem.calls(tokens).front(), rows, problem.probe().fetch());
    for (std::size_t i = 0; i < rows.size(); ++i) expected_[key(tokens, rows[i])] = std::move(outputs[i]);
  }
  not_finite_ = runtime::DeviceBuffer((reference::output_height(spec, most_tokens) + 1) * sizeof(int));
}

Checker::Checker(Problem& problem, int tokens, const Launch& trusted)
    : problem_(problem), not_finite_((reference::output_height(problem.spec(), tokens) + 1) * sizeof(int)) {
  const std::vector<int>& sample = samples_[tokens] = sample_live_rows(problem.live_rows(tokens), trusted_rows);
  problem.avoid_near_ties(sample);
  const device::Args args = problem.calls(tokens).front();
  trusted(args, problem.workspace().data(), problem.probe().stream().get());
  for (const int row : sample) {
    std::vector<double>& values = expected_[key(tokens, row)];
    for (const device::u16 bits : read_output_row(args, row)) {
      values.push_back(reference::to_double(bits, problem.spec().dtype));
    }
  }
}

std::vector<device::u16> Checker::read_output_row(const device::Args& args, int row) const {
  return reference::read(args.output.data + row * args.output.stride, reference::output_width(problem_.spec()),
                         problem_.probe().fetch());
}

CheckResult Checker::check(int tokens, const Launch& launch, const reference::Tolerance& tolerance) const {
  const Spec& spec = problem_.spec();
  const runtime::Stream& stream = problem_.probe().stream();
  const device::Args args = problem_.calls(tokens).front();
  const std::vector<int>& sample = samples_.at(tokens);
  std::vector<bool> live = problem_.live_rows(tokens);
  live.push_back(false);
  const auto rows = static_cast<int>(live.size());
  const int width = reference::output_width(spec);

  stream.fill(args.output.data, poison, sizeof(device::u16) * rows * width);
  stream.fill(problem_.workspace().data(), poison, codegen::workspace_bytes(spec, tokens));
  launch(args, problem_.workspace().data(), stream.get());
  problem_.probe().count_not_finite(args.output.data, rows, width, spec.dtype, not_finite_.data<int>());
  std::vector<int> not_finite(rows);
  stream.copy(not_finite.data(), not_finite_.data(), not_finite.size() * sizeof(int));

  CheckResult result{.error = 0, .compared_rows = static_cast<int>(sample.size()), .fault = {}};
  double missed_squares = 0;
  double squares = 0;
  for (const int row : sample) {
    const std::vector<double>& expected = expected_.at(key(tokens, row));
    const double error = reference::relative_error(read_output_row(args, row), spec.dtype, expected);
    if (error > std::max(result.error, tolerance.row)) {
      result.fault = fmt::format("row {} has relative error {:.3g}; the limit is {}", row, error, tolerance.row);
    }
    result.error = std::max(result.error, error);
    const double row_squares = std::transform_reduce(expected.begin(), expected.end(), expected.begin(), 0.0);
    missed_squares += error * error * row_squares;
    squares += row_squares;
  }
  if (const double error = std::sqrt(missed_squares / squares); result.passed() && error > tolerance.output) {
    result.fault = fmt::format("{} rows together have relative error {:.3g}; the limit is {}", sample.size(), error,
                               tolerance.output);
  }
  for (int row = 0; row < rows; ++row) {
    if (not_finite[row] == (live[row] ? 0 : width)) continue;
    result.fault = live[row]
                       ? fmt::format("row {} has {} of {} values unwritten or not finite", row, not_finite[row], width)
                       : fmt::format("row {} was written, but is not the layer's", row);
    break;
  }
  return result;
}

}  // namespace moejit::tuning
