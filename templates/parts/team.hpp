#pragma once

#include "parts/basics.hpp"

namespace moejit::device {

/// A run of `Size` lanes, a power of two, that work on one row. All the teams of a warp make each call together.
template <int Size>
struct Team {
  static MOEJIT_DEVICE int lane() { return static_cast<int>(static_cast<u32>(ptx::thread_index()) % Size); }

  template <class T>
  static MOEJIT_DEVICE T shuffle(T value, int source) {
    return ptx::shuffle(value, lane_index() - lane() + source);
  }

  static MOEJIT_DEVICE u32 ballot(bool vote) {
    return ptx::ballot(vote) >> (lane_index() - lane()) & ~0U >> (32 - Size);
  }

  static MOEJIT_DEVICE u32 max(u32 value) {
    if constexpr (Size == 32) {
      value = ptx::warp_max(value);
    } else {
      MOEJIT_UNROLL
      for (int distance = Size / 2; distance > 0; distance /= 2) {
        value = larger(value, ptx::shuffle(value, lane_index() ^ distance));
      }
    }
    return value;
  }

  /// For the first `Count` lanes, where the others hold zeros.
  template <int Count = Size>
  static MOEJIT_DEVICE float sum(float value) {
    MOEJIT_UNROLL
    for (int distance = Size / 2; distance > 0; distance /= 2) {
      if (distance < Count) value += ptx::shuffle(value, lane_index() ^ distance);
    }
    return value;
  }
};

}  // namespace moejit::device
