// Narrow floats on the host, and the measure by which a result is compared with the reference.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "moejit/spec.hpp"

namespace moejit::reference {

/// The largest relative L2 errors that a correct kernel may have.
struct Tolerance {
  double row;     ///< In any one row
  double output;  ///< Over all rows together
};

inline constexpr double row_tolerance = 0.006;
/// 16-bit activations, with weights of any format.
inline constexpr Tolerance exact_tolerance{row_tolerance, row_tolerance};
/// 8-bit activations, against `Activations::exact`. Nearly all of this is the quantising itself.
inline constexpr Tolerance quantized_tolerance{0.10, 0.05};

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

inline constexpr float largest_e4m3 = 448;

[[nodiscard]] inline double from_e4m3(std::uint8_t code) {
  if ((code & 0x7FU) == 0x7F) return NAN;
  // With these bits in an fp16's places, subnormals included, only the exponent's bias differs.
  return 256 * to_double((code & 0x80U) << 8 | (code & 0x7FU) << 7, DType::fp16);
}

/// Rounds to nearest even, and saturates.
[[nodiscard]] inline std::uint8_t to_e4m3(double value) {
  if (std::isnan(value)) return 0x7F;
  const double magnitude = std::min<double>(std::abs(value), largest_e4m3);
  const int exponent = std::max(std::ilogb(magnitude), -6);
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 3 - exponent)));
  return static_cast<std::uint8_t>((((exponent + 6) << 3) + significand) | (std::signbit(value) ? 0x80 : 0));
}

/// Reads the low four bits.
[[nodiscard]] inline double from_e2m1(std::uint8_t code) {
  constexpr double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8U) != 0 ? -magnitudes[code & 7U] : magnitudes[code & 7U];
}

[[nodiscard]] inline double from_e8m0(std::uint8_t code) { return code == 255 ? NAN : std::ldexp(1.0, code - 127); }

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
