// Conversions, bit counts and the special function unit.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

MOEJIT_DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
MOEJIT_DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }
MOEJIT_DEVICE int count_bits(u32 bits) { return __popc(bits); }
/// -1 when no bit is set.
MOEJIT_DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

/// Rounds two floats to nearest even.
template <Type T>
MOEJIT_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (T == Type::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Type T>
MOEJIT_DEVICE float widen(u16 bits) {
  if constexpr (T == Type::bf16) {
    return bits_float(u32{bits} << 16);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

/// NaN if either is.
MOEJIT_DEVICE float min_or_nan(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

// One instruction each. All but tanh are good to about 2^-22 and flush subnormals; tanh is good to 2^-11.
#define MOEJIT_APPROXIMATE(name, instruction)           \
  MOEJIT_DEVICE float name(float x) {                   \
    float y;                                            \
    asm(instruction ".f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                           \
  }
MOEJIT_APPROXIMATE(fast_exp2, "ex2.approx.ftz")
MOEJIT_APPROXIMATE(fast_log2, "lg2.approx.ftz")
MOEJIT_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
MOEJIT_APPROXIMATE(fast_sqrt, "sqrt.approx.ftz")
MOEJIT_APPROXIMATE(fast_tanh, "tanh.approx")
#undef MOEJIT_APPROXIMATE

}  // namespace moejit::device::ptx
