// Conversions, bit counts and the special function unit.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

MOEJIT_DEVICE u32 float_bits(float value) { return __float_as_uint(value); }
MOEJIT_DEVICE float bits_float(u32 bits) { return __uint_as_float(bits); }
MOEJIT_DEVICE int count_bits(u32 bits) { return __popc(bits); }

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

// Two 16-bit floats at a time, each rounded once, with subnormals kept. sm_80 has only the fused form for bf16.
#define MOEJIT_PAIR_OPERATION(instruction, ...) \
  u32 result;                                   \
  if constexpr (T == Type::bf16) {              \
    asm(instruction ".bf16x2 " __VA_ARGS__);    \
  } else {                                      \
    asm(instruction ".f16x2 " __VA_ARGS__);     \
  }                                             \
  return result

/// a x b + c
template <Type T>
MOEJIT_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  MOEJIT_PAIR_OPERATION("fma.rn", "%0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
}
/// The value of `a` that is nearest to it in [-limit, limit], for each half; a NaN stays.
template <Type T>
MOEJIT_DEVICE u32 clamp_pairs(u32 a, u32 limit) {
  const auto at_most = [](u32 x, u32 y) {
    MOEJIT_PAIR_OPERATION("min.NaN", "%0, %1, %2;" : "=r"(result) : "r"(x), "r"(y));
  };
  MOEJIT_PAIR_OPERATION("max.NaN", "%0, %1, %2;" : "=r"(result) : "r"(at_most(a, limit)), "r"(limit ^ 0x80008000));
}
#undef MOEJIT_PAIR_OPERATION

/// (a & mask) | b as one instruction; the compiler makes two when both are constants.
MOEJIT_DEVICE u32 mask_or(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

/// For each unsigned half, the smaller of `a` and the wrapped sum `a + b`. It is one instruction on sm_90.
MOEJIT_DEVICE u32 smaller_of_halves_and_sums(u32 a, u32 b) {
  u32 result;
  asm("{\n.reg .b32 sums;\nadd.u16x2 sums, %1, %2;\nmin.u16x2 %0, sums, %1;\n}" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

/// Byte i of the result is the byte of b:a that nibble i of `selector` numbers, from 0 to 7. Adding 8 to a nibble gives
/// that byte's sign in all 8 bits.
MOEJIT_DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
  return result;
}

/// One half of a pair, twice. In this form ptxas folds it into the instruction that uses it.
template <int Half>
MOEJIT_DEVICE u32 both_halves(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[Half]));
  return pair;
}

/// Rounds two floats to nearest even, saturating, as e4m3 (sm_89) or int8. A NaN stays one in e4m3 and is 0 in int8.
template <Type T>
MOEJIT_DEVICE u32 pack_bytes(float low, float high) {
  if constexpr (T == Type::e4m3) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    u32 pair;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return pair;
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
