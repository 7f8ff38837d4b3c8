#pragma once

#include "parts/basics.hpp"

namespace moejit::device {

/// What one load or store moves: a power of two of bytes, up to 16.
template <int Bytes>
struct alignas(Bytes) Bits {
  u32 words[Bytes / 4];
};
template <>
struct Bits<2> {
  u16 words[1];
};
template <>
struct Bits<1> {
  u8 words[1];
};

/// `Count` neighbours in a row of bf16, fp16 or fp32.
template <Type T, int Count>
struct Piece {
  static constexpr int count = Count;
  static constexpr int element_bytes = T == Type::fp32 ? 4 : 2;
  Bits<Count * element_bytes> bits;

  [[nodiscard]] MOEJIT_DEVICE float operator[](int i) const {
    if constexpr (T == Type::fp32) {
      return ptx::bits_float(bits.words[i]);
    } else {
      return element_of<T>(bits.words[i / 2], i % 2);
    }
  }

  static MOEJIT_DEVICE Piece rounded(const float (&values)[Count]) {
    Piece piece;
    MOEJIT_UNROLL
    for (int i = 0; i < Count; i += 4 / element_bytes) {
      if constexpr (T == Type::fp32) {
        piece.bits.words[i] = ptx::float_bits(values[i]);
      } else {
        piece.bits.words[i / 2] = ptx::pack<T>(values[i], values[(i + 1) % Count]);
      }
    }
    return piece;
  }
};

}  // namespace moejit::device
