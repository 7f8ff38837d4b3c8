// The two forms in which slot outputs travel from the down GEMM to the sum. A thread of the sum reads one part of each
// of a token's slots, and `sharers` adjacent threads read `lines` whole lines of 128 bytes.
#pragma once

#include "parts/piece.hpp"

namespace moejit::device {

/// In the layer's dtype. A part is eight adjacent columns.
template <class Layer>
struct WideSlots {
  using Result = Piece<Layer::dtype, 8>;
  static constexpr int sharers = 8;
  static constexpr int lines = 1;

  static constexpr int bytes_of(int columns) { return 2 * columns; }

  /// What loads this part of a row, given the row's number.
  static MOEJIT_DEVICE auto loader(const u16* rows, int part) {
    const auto* first = reinterpret_cast<const Result*>(rows + 8 * part);
    return [first](u64 row) { return first[row * (Layer::hidden / 8)]; };
  }

  /// A part's columns in a row of the caller's.
  static MOEJIT_DEVICE Result read(const u16* row, int part) { return reinterpret_cast<const Result*>(row)[part]; }
  static MOEJIT_DEVICE void write(u16* row, int part, const Result& result) {
    reinterpret_cast<Result*>(row)[part] = result;
  }
};

/// In 10 bits a value: a float with 3 bits of exponent and 5 of mantissa, times a power of two that eight values share.
/// Its rounding is small beside FP8 products'. A part is what a lane has of them: two of every eight of 64 columns.
template <class Layer>
struct CompactSlots {
  using Result = Piece<Layer::dtype, 16>;
  static constexpr int sharers = 32;
  static constexpr int lines = 5;

  static constexpr int bytes_of(int columns) { return columns / 128 * int{sizeof(Block)}; }

  class Part {
   public:
    static constexpr int count = 16;

    Part() = default;
    MOEJIT_DEVICE Part(const Chunk& magnitudes, u32 rest) : magnitudes_(magnitudes), rest_(rest) {}

    /// `factor` times the values. They are scaled to where an fp16's exponent needs only three bits.
    MOEJIT_DEVICE Part(const float (&values)[count], float factor) : magnitudes_{}, rest_(0) {
      float scaled[count];
      MOEJIT_UNROLL
      for (int parity = 0; parity < 2; ++parity) {
        // A sum bounds the largest well enough, keeps a NaN, and issues twice as fast as a maximum.
        float bound = fabsf(values[parity]);
        MOEJIT_UNROLL
        for (int i = parity + 2; i < count; i += 2) bound += fabsf(values[i]);
        const u32 scale = ptx::float_bits(bound * (264 * fabsf(factor))) & exponent;
        rest_ |= scale >> (19 - 16 * parity);
        const float multiplier = 0.5F * factor * ptx::bits_float(exponent - scale);
        MOEJIT_UNROLL
        for (int i = parity; i < count; i += 2) scaled[i] = values[i] * multiplier;
      }
      MOEJIT_UNROLL
      for (int word = 0; word < 4; ++word) {
        const u32 first = ptx::pack<Type::fp16>(scaled[4 * word], scaled[4 * word + 1]);
        const u32 second = ptx::pack<Type::fp16>(scaled[4 * word + 2], scaled[4 * word + 3]);
        magnitudes_.pairs[word] = ptx::permute_bytes(8 * first + 0x800080, 8 * second + 0x800080, 0x7531);
        rest_ = ptx::mask_or(ptx::permute_bytes(first, second, 0xFBD9), 0x10011001 << word, rest_);
      }
    }

    [[nodiscard]] MOEJIT_DEVICE float operator[](int i) const {
      const int word = i / 4;
      const bool second = i / 2 % 2 != 0;
      const u32 bytes = ptx::permute_bytes(magnitudes_.pairs[word], 0, second ? 0x4342 : 0x4140);
      const u32 pair = ptx::mask_or(rest_ << ((second ? 3 : 15) - word), 0x80008000, 32 * bytes);
      return element_of<Type::fp16>(pair, i % 2) * ptx::bits_float(rest_ << (19 - 16 * (i % 2)) & exponent);
    }

    MOEJIT_DEVICE void store(void* row, int part) const {
      Block& block = static_cast<Block*>(row)[part / 8];
      block.magnitudes[part % 8] = magnitudes_;
      block.rests[part % 8] = rest_;
    }

   private:
    static constexpr u32 exponent = 0x7F800000;

    Chunk magnitudes_;
    /// For the even columns and then the odd ones: four signs, the shared exponent, and four more signs.
    u32 rest_;
  };

  /// Rows lie as far apart as wide ones, so that each overwrites only its own copy of the input.
  static MOEJIT_DEVICE auto loader(const u16* rows, u32 part) {
    const Block& block = reinterpret_cast<const Block*>(rows)[part / 8];
    return [magnitudes = block.magnitudes + part % 8, rests = block.rests + part % 8](u64 row) {
      return Part(magnitudes[row * (Layer::hidden / 8)], rests[row * (Layer::hidden / 2)]);
    };
  }

  static MOEJIT_DEVICE Result read(const u16* row, u32 part) {
    Result result;
    MOEJIT_UNROLL
    for (int i = 0; i < 8; ++i) result.bits.words[i] = reinterpret_cast<const u32*>(row + first_column(part))[4 * i];
    return result;
  }
  /// The whole warp calls it. Neighbours swap pairs of columns, so that each store of a quad fills a sector.
  static MOEJIT_DEVICE void write(u16* row, u32 part, const Result& result) {
    const bool odd = part % 2 != 0;
    MOEJIT_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const u32 first = result.bits.words[i];
      const u32 second = result.bits.words[i + 1];
      const u32 theirs = ptx::shuffle(odd ? first : second, lane_index() ^ 1);
      *reinterpret_cast<Bits<8>*>(row + first_column(part & ~1U) +
                                  8 * (i + odd)) = {{odd ? theirs : first, odd ? second : theirs}};
    }
  }

 private:
  /// 128 columns
  struct Block {
    Chunk magnitudes[8];
    u32 rests[8];
  };

  static constexpr u32 first_column(u32 part) { return part / 4 * 64 + part % 4 * 2; }
};

template <class Layer, class Shape>
using SlotsOf = OneOf<Shape::compact, CompactSlots<Layer>, WideSlots<Layer>>;

}  // namespace moejit::device
