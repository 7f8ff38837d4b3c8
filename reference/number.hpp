// 16-bit floats on the host, and the measure by which a result is compared with the reference.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "moejit/spec.hpp"

namespace moejit::reference {

/// The largest `relative_error` that a correct kernel may have in any row.
inline constexpr double row_tolerance = 0.006;

/// `dtype` is bf16 or fp16.
[[nodiscard]] inline double to_double(std::uint16_t bits, DType dtype) {
  if (dtype == DType::bf16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  const std::uint32_t exponent = bits >> 10 & 31U;
  const std::uint32_t fraction = bits & 1023U;
  const std::uint32_t float_exponent = exponent == 31 ? 255 : exponent - 15 + 127;
  const double magnitude =
      exponent == 0 ? fraction * 0x1p-24 : std::bit_cast<float>(float_exponent << 23 | fraction << 13);
  return std::copysign(magnitude, static_cast<std::int16_t>(bits));
}

/// Rounds once, to nearest even. `dtype` is bf16 or fp16.
[[nodiscard]] inline std::uint16_t to_bits(double value, DType dtype) {
  if (std::isnan(value)) return 0x7FFF;
  const int fraction_bits = dtype == DType::bf16 ? 7 : 10;
  const int least_exponent = dtype == DType::bf16 ? -126 : -14;
  const int infinity = dtype == DType::bf16 ? 0x7F80 : 0x7C00;
  const double magnitude = std::min(std::abs(value), 0x1p128);
  const int exponent = std::max(std::ilogb(magnitude), least_exponent);
  // The significand's leading one, and any carry from rounding, add themselves to the exponent field.
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
  const int bits = std::min(((exponent - least_exponent) << fraction_bits) + significand, infinity);
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

/// |actual - expected| / |expected| in the L2 norm, for one row. It is never NaN: it is infinite if the sizes differ,
/// a value is not finite, or only `expected` is all zeros.
[[nodiscard]] inline double relative_error(std::span<const std::uint16_t> actual, DType dtype,
                                           std::span<const double> expected) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return infinity;
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double miss = to_double(actual[i], dtype) - expected[i];
    difference += miss * miss;
    norm += expected[i] * expected[i];
  }
  if (!std::isfinite(difference)) return infinity;
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace moejit::reference
