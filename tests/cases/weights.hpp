// The experts' weights of a call, in any format.
#pragma once

#include "tests/cases/call.hpp"

namespace moejit::cases {

enum class Gemm : int { gate_up, down, shared_gate_up, shared_down };

/// One weight, wherever its format stores it.
struct Position {
  Gemm gemm;
  int expert;
  int half;  ///< 1 for up beside a gate, and else 0
  int column;
  int k;

  [[nodiscard]] bool is_down() const { return gemm == Gemm::down || gemm == Gemm::shared_down; }
};

/// Rounds towards zero.
[[nodiscard]] double with_significant_bits(double value, int bits);

/// Random bits that depend only on the arguments.
[[nodiscard]] std::uint64_t bits_at(const Position& at, std::uint64_t seed);

/// Quantised weights with another scale and zero point in every group. Gate and up come out with about `form.gain`.
void randomize_quantized_weights(Call& call, const Form& form);

using WeightFunction = std::function<double(const Position&)>;

/// Each weight of this GEMM becomes `value` x `scale`. The format must hold both exactly, as all do -1, 0 and 1, and
/// small powers of two as scales. `value` is asked about each row in order, and `scale` about the first weight of each
/// group. Not for transposed weights.
void set_weights(
    Call& call, Gemm gemm, const WeightFunction& value,
    const WeightFunction& scale = [](const Position&) { return 1; });

}  // namespace moejit::cases
