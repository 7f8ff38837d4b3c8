// Where each kind of checkpoint keeps the code of row n and column k, and the scale and zero of row n and group g.
// Integer codes and zeros come back unsigned.
#pragma once

#include "import/job.hpp"

namespace moejit::device {

struct CheckpointTensors {
  Stack weights, scales, zeros;
};

template <int Bits>
constexpr u32 field_of(u32 word, u32 index) {
  return word >> (index * Bits % 32) & ((1U << Bits) - 1);
}

template <int Bits, int ZeroOffset>
struct GptqReader : CheckpointTensors {
  static constexpr u32 per_word = 32 / Bits;

  [[nodiscard]] constexpr u32 code(u32 n, u32 k) const { return field_of<Bits>(weights.at<u32>(k / per_word, n), k); }
  [[nodiscard]] constexpr u16 scale(u32 n, u32 g) const { return scales.at<u16>(g, n); }
  [[nodiscard]] constexpr u32 zero(u32 n, u32 g) const {
    return field_of<Bits>(zeros.at<u32>(g, n / per_word), n) + ZeroOffset;
  }
};

struct AwqReader : CheckpointTensors {
  /// A word holds its even rows first.
  static constexpr u32 nibble(const Stack& words, u32 n, u32 line) {
    return field_of<4>(words.at<u32>(line, n / 8), n % 8 / 2 + n % 2 * 4);
  }

  [[nodiscard]] constexpr u32 code(u32 n, u32 k) const { return nibble(weights, n, k); }
  [[nodiscard]] constexpr u16 scale(u32 n, u32 g) const { return scales.at<u16>(g, n); }
  [[nodiscard]] constexpr u32 zero(u32 n, u32 g) const { return nibble(zeros, n, g); }
};

template <int Bits>
struct PackQuantizedReader : CheckpointTensors {
  static constexpr u32 per_word = 32 / Bits;

  [[nodiscard]] constexpr u32 code(u32 n, u32 k) const { return field_of<Bits>(weights.at<u32>(n, k / per_word), k); }
  [[nodiscard]] constexpr u16 scale(u32 n, u32 g) const { return scales.at<u16>(n, g); }
  [[nodiscard]] constexpr u32 zero(u32 n, u32 g) const { return field_of<Bits>(zeros.at<u32>(n / per_word, g), n); }
};

/// MXFP4 and NVFP4, from every source.
struct Fp4Reader : CheckpointTensors {
  [[nodiscard]] constexpr u32 code(u32 n, u32 k) const { return field_of<4>(weights.at<u8>(n, k / 2), k % 2); }
  [[nodiscard]] constexpr u8 scale(u32 n, u32 g) const { return scales.at<u8>(n, g); }
};

template <class Format>
constexpr auto reader_of(const CheckpointTensors& tensors) {
  constexpr int bits = Format::packing.code_bits();
  if constexpr (!Format::packing.is_integer()) {
    return Fp4Reader{tensors};
  } else if constexpr (Format::checkpoint == Checkpoint::awq) {
    return AwqReader{tensors};
  } else if constexpr (Format::checkpoint == Checkpoint::compressed_tensors) {
    return PackQuantizedReader<bits>{tensors};
  } else {
    return GptqReader < bits, Format::checkpoint == Checkpoint::gptq ? 1 : 0 > {tensors};
  }
}

}  // namespace moejit::device
