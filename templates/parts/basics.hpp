// Small helpers that every part uses.
#pragma once

#include "ptx/copy.hpp"
#include "ptx/number.hpp"

namespace moejit::device {

/// The widest load or store: eight 16-bit elements.
struct alignas(16) Chunk {
  u32 pairs[4];
};

/// Carries a number into a generic lambda as a type.
template <int N>
struct Constant {
  static constexpr int value = N;
};

template <bool First, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
/// std::conditional_t
template <bool First, class A, class B>
using OneOf = typename Choice<First, A, B>::Type;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

template <class T>
constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Unlike fminf and fmaxf these keep a NaN, so that a bad row does not pass for a good one.
MOEJIT_DEVICE float smaller_or_nan(float a, float b) { return ptx::min_or_nan(a, b); }
MOEJIT_DEVICE float larger_or_nan(float a, float b) { return -ptx::min_or_nan(-a, -b); }

MOEJIT_DEVICE int lane_index() { return static_cast<int>(static_cast<u32>(ptx::thread_index()) % 32); }
/// The same, but ptxas can neither work out what follows from it before a loop, nor read it again in each round.
MOEJIT_DEVICE u32 fresh_lane_index() { return ptx::shuffle(static_cast<u32>(lane_index()), lane_index()) % 32; }
MOEJIT_DEVICE int warp_index() { return static_cast<int>(static_cast<u32>(ptx::thread_index()) / 32); }

/// A launch's parameters come through the constant cache, cold. Touching each line before the wait for the previous
/// kernel takes those misses off the critical path.
MOEJIT_DEVICE void warm_parameters(const Params& params) {
  u32 sum = 0;
  MOEJIT_UNROLL
  for (u32 word = 0; word < sizeof params / 4; word += 16) sum += reinterpret_cast<const u32*>(&params)[word];
  ptx::keep_alive(sum);
}

/// The generator says how many bytes it launches with.
template <class Shared, int LaunchedBytes>
MOEJIT_DEVICE Shared& shared_as() {
  static_assert(sizeof(Shared) <= LaunchedBytes);
  return *reinterpret_cast<Shared*>(ptx::shared_memory());
}

template <Type T>
MOEJIT_DEVICE float element_of(u32 pair, int index) {
  return ptx::widen<T>(static_cast<u16>(pair >> (16 * index)));
}

template <Type T>
MOEJIT_DEVICE float element_of(const Chunk& chunk, int index) {
  return element_of<T>(chunk.pairs[index / 2], index % 2);
}

constexpr float log2_e = 1.4426950408889634F;

MOEJIT_DEVICE float exponential(float x) { return ptx::fast_exp2(x * log2_e); }

/// sigmoid(slope * x)
MOEJIT_DEVICE float sigmoid(float x, float slope = 1.0F) {
  return ptx::fast_reciprocal(1.0F + ptx::fast_exp2(x * (-slope * log2_e)));
}

}  // namespace moejit::device
