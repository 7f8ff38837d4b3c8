// ptx/number.hpp. It shares no rounding with reference/, so that a fault in either shows.
#include "tests/sim/number.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "ptx/number.hpp"

namespace moejit::sim {
namespace {

using device::Type;
using device::u32;
using device::u64;

struct FloatFormat {
  int fraction_bits;
  int bias;
  u32 overflow;  ///< The code that a value too large gets: infinity, or e4m3's largest. Those above it are NaN
  u32 sign;

  [[nodiscard]] float value_of(u32 code) const {
    const u32 magnitude = code & ~sign;
    if (magnitude > overflow) return NAN;
    const int exponent = std::max(static_cast<int>(magnitude >> fraction_bits), 1);
    const bool infinite = magnitude == overflow && magnitude % (1 << fraction_bits) == 0;
    const auto significand = static_cast<float>(magnitude - ((exponent - 1) << fraction_bits));
    const float value = infinite ? INFINITY : std::ldexp(significand, exponent - bias - fraction_bits);
    return (code & sign) != 0 ? -value : value;
  }

  /// Adding a power of two whose last place is the format's makes the processor round to nearest even.
  [[nodiscard]] u32 code_of(double value) const {
    if (std::isnan(value)) return sign - 1;
    const double magnitude = std::min(std::abs(value), 0x1p128);
    const int exponent = std::max(static_cast<int>(std::bit_cast<u64>(magnitude) >> 52) - 1023 + bias, 1);
    const auto rounder = std::bit_cast<double>(static_cast<u64>(exponent - bias + 1023 + 52 - fraction_bits) << 52);
    const auto significand = static_cast<u32>(std::bit_cast<u64>(magnitude + rounder));
    return std::min(((exponent - 1) << fraction_bits) + significand, overflow) | (std::signbit(value) ? sign : 0);
  }
};

constexpr FloatFormat format_of(Type type) {
  if (type == Type::e4m3) return {3, 7, 0x7E, 0x80};
  return type == Type::bf16 ? FloatFormat{7, 127, 0x7F80, 0x8000} : FloatFormat{10, 15, 0x7C00, 0x8000};
}

std::vector<float> table_of(Type type) {
  std::vector<float> values(1 << 16, NAN);
  for (u32 code = 0; code < (type == Type::bf16 || type == Type::fp16 ? values.size() : 256); ++code) {
    values[code] = type == Type::int8 ? static_cast<signed char>(code) : format_of(type).value_of(code);
  }
  return values;
}

const std::array tables{table_of(Type::bf16), table_of(Type::fp16), table_of(Type::e4m3), table_of(Type::int8)};

/// An inexact sum gets an odd last bit, so that a later rounding to fewer bits is the exact sum's.
double sum_rounded_to_odd(double a, double b) {
  const double sum = a + b;
  const double lost = std::abs(a) > std::abs(b) ? a - sum + b : b - sum + a;
  if (lost == 0 || !std::isfinite(sum) || std::bit_cast<u64>(sum) % 2 == 1) return sum;
  return std::nextafter(sum, std::copysign(INFINITY, lost));
}

/// `operation` gets the values of the low halves, then of the high ones.
template <class Operation, class... Pairs>
u32 on_halves(Type type, Operation operation, Pairs... pairs) {
  const float* values = values_of(type);
  const FloatFormat format = format_of(type);
  return format.code_of(operation(values[pairs & 0xFFFF]...)) | format.code_of(operation(values[pairs >> 16]...)) << 16;
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x; }

}  // namespace

const float* values_of(Type type) {
  return tables[type == Type::int8 ? 3 : type == Type::e4m3 ? 2 : static_cast<int>(type)].data();
}

}  // namespace moejit::sim

namespace moejit::device::ptx {

using sim::flushed;
using sim::format_of;

u32 pack_as(Type type, float low, float high) {
  return format_of(type).code_of(low) | format_of(type).code_of(high) << 16;
}
float widen_from(Type type, u16 bits) { return sim::values_of(type)[bits]; }

/// Every quantised weight comes through here, so it is compiled in one piece for each type.
[[gnu::flatten]] u32 fma_pairs_of(Type type, u32 a, u32 b, u32 c) {
  const auto fma = [](double x, double y, double z) { return sim::sum_rounded_to_odd(x * y, z); };
  return type == Type::bf16 ? sim::on_halves(Type::bf16, fma, a, b, c) : sim::on_halves(Type::fp16, fma, a, b, c);
}

u32 clamp_pairs_of(Type type, u32 a, u32 limit) {
  return sim::on_halves(
      type, [](float x, float most) { return -min_or_nan(-min_or_nan(x, most), most); }, a, limit);
}

u32 permute_bytes(u32 a, u32 b, u32 selector) {
  const u64 bytes = u64{b} << 32 | a;
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<signed char>(bytes >> 8 * (selector & 7));
    result |= (static_cast<u32>(byte >> ((selector & 8) != 0 ? 7 : 0)) & 0xFF) << 8 * i;
  }
  return result;
}

u32 pack_bytes_as(Type type, float low, float high) {
  const auto code_of = [type](float value) -> u32 {
    if (type == Type::e4m3) return format_of(type).code_of(value);
    return std::isnan(value) ? 0 : std::lrint(std::clamp(value, -128.0F, 127.0F)) & 0xFF;
  };
  return code_of(low) | code_of(high) << 8;
}

float fast_exp2(float x) { return flushed(std::exp2(flushed(x))); }
float fast_log2(float x) { return std::log2(flushed(x)); }
float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
float fast_sqrt(float x) { return std::sqrt(flushed(x)); }
/// Rounded to the eleven bits that the instruction promises.
float fast_tanh(float x) { return bits_float((float_bits(std::tanh(x)) + (std::isnan(x) ? 0 : 0x1000)) & ~0x1FFFU); }

}  // namespace moejit::device::ptx
