// The simulator's templates/ptx/number.hpp.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

inline u32 float_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float bits_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }

MOEJIT_SIMULATED u32 pack_as(Type type, float low, float high);
template <Type T>
u32 pack(float low, float high) {
  return pack_as(T, low, high);
}

MOEJIT_SIMULATED float widen_from(Type type, u16 bits);
template <Type T>
float widen(u16 bits) {
  return widen_from(T, bits);
}

MOEJIT_SIMULATED u32 fma_pairs_of(Type type, u32 a, u32 b, u32 c);
template <Type T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  return fma_pairs_of(T, a, b, c);
}

MOEJIT_SIMULATED u32 clamp_pairs_of(Type type, u32 a, u32 limit);
template <Type T>
u32 clamp_pairs(u32 a, u32 limit) {
  return clamp_pairs_of(T, a, limit);
}

inline u32 mask_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }
inline u32 smaller_of_halves_and_sums(u32 a, u32 b) {
  const auto half = [](u16 x, u16 y) -> u32 { return static_cast<u16>(x + y) < x ? static_cast<u16>(x + y) : x; };
  return half(a, b) | half(a >> 16, b >> 16) << 16;
}
MOEJIT_SIMULATED u32 permute_bytes(u32 a, u32 b, u32 selector);
template <int Half>
u32 both_halves(u32 pair) {
  return permute_bytes(pair, 0, Half == 0 ? 0x1010 : 0x3232);
}

MOEJIT_SIMULATED u32 pack_bytes_as(Type type, float low, float high);
template <Type T>
u32 pack_bytes(float low, float high) {
  return pack_bytes_as(T, low, high);
}

inline float min_or_nan(float a, float b) { return __builtin_isnan(a) || a < b ? a : b; }

MOEJIT_SIMULATED float fast_exp2(float x);
MOEJIT_SIMULATED float fast_log2(float x);
MOEJIT_SIMULATED float fast_reciprocal(float x);
MOEJIT_SIMULATED float fast_sqrt(float x);
MOEJIT_SIMULATED float fast_tanh(float x);

}  // namespace moejit::device::ptx
