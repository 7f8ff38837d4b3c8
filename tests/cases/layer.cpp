#include "tests/cases/layer.hpp"

#include <gtest/gtest.h>

#include <cstring>

#include "codegen/launch.hpp"
#include "codegen/spec.hpp"

namespace moejit::cases {
namespace {

constexpr int most_reported_rows = 4;
constexpr double weight_tolerance = 1e-4;

bool expect_choice(const Call& result, int row, const std::vector<reference::Choice>& choices) {
  std::vector<double> ids;
  std::vector<double> weights;
  bool right = true;
  for (int slot = 0; slot < result.spec.top_k; ++slot) {
    const auto [id, weight] = choices[slot];
    const double chosen = result.chosen_ids.get(row, slot);
    const bool both_skipped = (id < 0 || id >= result.spec.experts) && (chosen < 0 || chosen >= result.spec.experts);
    const double miss = std::abs(result.chosen_weights.get(row, slot) - weight);
    ids.push_back(static_cast<double>(id));
    weights.push_back(weight);
    right = right && (chosen == ids.back() || both_skipped) && miss <= weight_tolerance * std::abs(weight) + 1e-30;
  }
  EXPECT_TRUE(right) << fmt::format("row {} chose {} with {}, not {} with {}", row, result.chosen_ids.row(row),
                                    result.chosen_weights.row(row), ids, weights);
  return right;
}

/// The bytes between rows, and the rows that `is_written` leaves out, must be as they were.
void expect_rest_untouched(const Tensor& after, Tensor before, const std::function<bool(int)>& is_written) {
  for (int row = 0; row < after.rows; ++row) {
    const std::span written = after.row_bytes(row);
    if (is_written(row)) std::ranges::copy(written, before.bytes.begin() + (written.data() - after.bytes.data()));
  }
  const auto changed = std::ranges::mismatch(after.bytes, before.bytes).in1 - after.bytes.begin();
  EXPECT_EQ(changed, std::ssize(after.bytes)) << "this byte of an output should have been left alone";
}

std::string far_columns(const std::vector<double>& actual, const std::vector<double>& expected, double limit) {
  std::vector<std::size_t> far;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= limit)) far.push_back(i);
  }
  if (far.empty()) return "";
  return fmt::format("; {} of {} columns are far off, from {} ({:.4g}, not {:.4g}) to {}", far.size(), expected.size(),
                     far.front(), actual[far.front()], expected[far.front()], far.back());
}

}  // namespace

void expect_output_near(const Tensor& actual, const std::vector<std::vector<double>>& expected,
                        const reference::Tolerance& tolerance) {
  double all_misses = 0;
  double all_squares = 0;
  int wrong_rows = 0;
  for (int row = 0; row < actual.rows && wrong_rows < most_reported_rows; ++row) {
    const std::vector<double> values = actual.row(row);
    double misses = 0;
    double squares = 0;
    for (std::size_t i = 0; const double right : expected[row]) {
      misses += std::pow(values[i++] - right, 2);
      squares += right * right;
    }
    all_misses += misses;
    all_squares += squares;
    if (std::sqrt(misses) <= tolerance.row * std::sqrt(squares)) continue;
    ++wrong_rows;
    ADD_FAILURE() << fmt::format(
        "row {} has relative error {:.3g}{}", row, std::sqrt(misses / squares),
        far_columns(values, expected[row], 4 * tolerance.row * std::sqrt(squares / actual.columns)));
  }
  EXPECT_TRUE(wrong_rows > 0 || std::sqrt(all_misses) <= tolerance.output * std::sqrt(all_squares))
      << "the whole output has relative error " << std::sqrt(all_misses / all_squares);
}

void expect_same_bits(const Tensor& actual, const Tensor& expected, int rows) {
  for (int row = 0; row < rows; ++row) {
    ASSERT_TRUE(std::ranges::equal(actual.row_bytes(row), expected.row_bytes(row)))
        << "row " << row << " has other bits";
  }
}

Call Layer::call(int tokens, const Form& form) const {
  const int unit = program.spec.layout == Layout::batched ? codegen::local_experts(program.spec) : 1;
  return {program.spec, std::min(tokens, max_tokens) / unit * unit, form};
}

reference::Tolerance Layer::tolerance() const {
  return codegen::quantizes_activations(program.spec, program.config) ? reference::quantized_tolerance
                                                                      : reference::exact_tolerance;
}

Call Layer::run(Call call) const {
  std::vector<std::shared_ptr<void>> buffers;
  std::vector<std::pair<Tensor*, void*>> outputs;
  const device::Args args = call.args([&](const char* name, Tensor& tensor, bool is_output) {
    void* data = buffers.emplace_back(machine->allocate(name, tensor.bytes.size(), is_output)).get();
    machine->copy(data, tensor.bytes.data(), tensor.bytes.size());
    if (is_output) outputs.emplace_back(&tensor, data);
    return data;
  });
  std::shared_ptr<void> workspace;
  if (const std::size_t bytes = codegen::workspace_bytes(call.spec, args.tokens); bytes > 0) {
    workspace = machine->allocate("workspace", bytes, true);
    machine->fill(workspace.get(), call.workspace_byte, bytes);
  }
  machine->run(program, args, workspace.get());
  for (const auto& [tensor, data] : outputs) machine->copy(tensor->bytes.data(), data, tensor->bytes.size());
  return call;
}

Call Layer::check(Call call, const std::set<int>& unchecked_rows) const {
  SCOPED_TRACE(fmt::format("{} tokens with {}", call.input.rows, codegen::to_string(program.config)));
  Call result = run(call);
  std::vector<std::vector<double>> expected = call.expected();
  expect_rest_untouched(result.output, call.output, [&](int row) { return !expected[row].empty(); });
  expect_rest_untouched(result.chosen_ids, call.chosen_ids, [](int) { return true; });
  expect_rest_untouched(result.chosen_weights, call.chosen_weights, [](int) { return true; });

  const device::Args args = call.host_args();
  for (int row = 0, wrong_rows = 0; row < call.chosen_ids.rows && wrong_rows < most_reported_rows; ++row) {
    if (unchecked_rows.contains(row)) continue;
    if (!expect_choice(result, row, reference::route(call.spec, args, row, std::memcpy))) ++wrong_rows;
  }
  for (const int row : unchecked_rows) {
    if (row < call.output.rows) expected[row].clear();
  }
  expect_output_near(result.output, expected, tolerance());
  return result;
}

}  // namespace moejit::cases
