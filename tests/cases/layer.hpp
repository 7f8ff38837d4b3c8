// A generated layer on whichever machine runs the cases, and the comparison of its results with the reference.
#pragma once

#include <memory>
#include <set>

#include "codegen/source.hpp"
#include "reference/number.hpp"
#include "tests/cases/call.hpp"

namespace moejit::cases {

/// The simulator or a GPU.
class Machine {
 public:
  virtual ~Machine() = default;
  [[nodiscard]] virtual std::shared_ptr<void> allocate(const char* name, std::size_t bytes, bool writable) = 0;
  /// Either way between host and machine, after all earlier runs.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual void fill(void* to, unsigned char byte, std::size_t bytes) = 0;
  virtual void run(const codegen::Program& program, const device::Args& args, void* workspace) = 0;
};

struct Layer {
  codegen::Program program;
  int max_tokens = 0;
  Machine* machine = nullptr;

  /// A random call, of no more than `max_tokens`.
  [[nodiscard]] Call call(int tokens, const Form& form = {}) const;
  /// Against the reference with exact activations.
  [[nodiscard]] reference::Tolerance tolerance() const;
  /// Returns the call with its outputs as the kernels left them.
  [[nodiscard]] Call run(Call call) const;
  /// Runs it and compares the outputs with the reference in all rows but `unchecked_rows`.
  Call check(Call call, const std::set<int>& unchecked_rows = {}) const;
};

/// Compares the rows of `expected` that are not empty, and says which columns are wrong.
void expect_output_near(const Tensor& actual, const std::vector<std::vector<double>>& expected,
                        const reference::Tolerance& tolerance);
/// Compares the first `rows` rows.
void expect_same_bits(const Tensor& actual, const Tensor& expected, int rows);

}  // namespace moejit::cases
