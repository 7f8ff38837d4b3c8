// Where vLLM's Marlin and moe_wna16 kernels keep one expert's codes, scales and zero points.
#pragma once

#include <cstdint>

#include "moejit/spec.hpp"

namespace moejit::reference {

namespace marlin {

/// Where column n's scale lies among several groups, and its zero point always.
[[nodiscard]] constexpr int group_column(int n) { return n / 64 * 64 + n % 8 * 8 + n % 64 / 8; }
/// Where its scale lies when there is one group, and its bias.
[[nodiscard]] constexpr int channel_column(int n) { return n / 32 * 32 + n % 8 / 2 * 8 + n % 32 / 8 * 2 + n % 2; }
/// Scales of one byte also swap the middle two of every four.
[[nodiscard]] constexpr int byte_column(int n) {
  const int column = group_column(n);
  return column / 4 * 4 + column % 2 * 2 + column / 2 % 2;
}

/// Marlin shifts a small float's bits into the layer's dtype and leaves the exponent's bias wrong, so vLLM stores
/// fp8_group's scales, and nvfp4's global one, times 2 to this power.
[[nodiscard]] constexpr int folded_exponent(const Spec& spec) {
  const int bias = spec.dtype == DType::bf16 ? 127 : 15;
  if (spec.weights == WeightFormat::fp8_group) return bias - 7;
  return spec.weights == WeightFormat::nvfp4 ? bias - 1 : 0;
}

}  // namespace marlin

/// The places count scales, or fields of `bits` from the low end of the first byte.
struct ForeignLayout {
  WeightLayout layout;
  int bits;
  int columns;
  int depth;
  int groups;
  int scale_bytes = 2;

  [[nodiscard]] constexpr std::int64_t code(int n, int k) const {
    if (layout == WeightLayout::wna16) return std::int64_t{n} * depth + k;
    // A tile of 16 x 64 codes gives each lane 32: four MMA fragments of 16 columns.
    const int lane = n % 8 * 4 + k % 8 / 2;
    const int upper_n = n % 16 / 8;
    const int upper_k = k % 16 / 8;
    const int in_fragment = bits == 4 ? k % 2 * 4 + upper_n * 2 + upper_k : upper_n * 4 + k % 2 * 2 + upper_k;
    return std::int64_t{k / 16} * 16 * columns + n / 64 * 1024 + lane * 32 + n % 64 / 16 * 8 + in_fragment;
  }

  [[nodiscard]] constexpr std::int64_t scale(int n, int group) const {
    if (layout == WeightLayout::wna16) return std::int64_t{n} * groups + group;
    if (scale_bytes == 1) return std::int64_t{group} * columns + marlin::byte_column(n);
    return std::int64_t{group} * columns + (groups > 1 ? marlin::group_column(n) : marlin::channel_column(n));
  }

  [[nodiscard]] constexpr std::int64_t zero(int n, int group) const {
    if (layout == WeightLayout::wna16) {
      const int per_byte = 8 / bits;
      return (std::int64_t{n / per_byte} * groups + group) * per_byte + n % per_byte;
    }
    const int per_word = 32 / bits;
    const int column = marlin::group_column(n);
    return std::int64_t{group} * columns + column / per_word * per_word + column % per_word / 2 +
           column % 2 * (per_word / 2);
  }
};

}  // namespace moejit::reference
