// The weight formats, and the one layout of those that are packed at load. Host and device code both include this file.
#pragma once

#include "args.hpp"

namespace moejit::device {

constexpr bool is_fp8(WeightFormat format) {
  return format >= WeightFormat::fp8_tensor && format <= WeightFormat::fp8_block;
}
/// One byte a weight, read where the engine keeps it. The activations may then be 8-bit too.
constexpr bool is_bytewise(WeightFormat format) { return is_fp8(format) || format == WeightFormat::int8_w8a8; }
constexpr bool is_integer(WeightFormat format) { return format == WeightFormat::int4 || format == WeightFormat::int8; }
constexpr bool is_packed(WeightFormat format) { return format != WeightFormat::native && !is_bytewise(format); }

/// The elements of K that share an 8-bit activation scale, and the side of an fp8_block scale's square.
constexpr int scale_block = 128;

/// A packed matrix is a grid of units. A unit is 16 rows by 64 of K with its own scales, and each lane finds its MMA
/// fragments in 16 adjacent bytes. Rows and K are padded to whole units with zero bytes.
///
///   int4   (code - zero) x scale; codes and zeros are 0 to 15, and without stored zeros the zero is 8
///   int8   (code - zero) x scale; codes and zeros are signed, and without stored zeros the zero is 0
///   mxfp4  e2m1 code x 2^(scale - 127)
///   nvfp4  e2m1 code x e4m3 scale, and x the matrix's own fp32 scale, which is kept apart
struct Packing {
  static constexpr int rows = 16;
  static constexpr int depth = 64;

  WeightFormat format;
  int group_size;  // int4 and int8; a scale that covers more than a unit is repeated in each
  bool zero_points;

  [[nodiscard]] constexpr bool is_integer() const { return device::is_integer(format); }
  [[nodiscard]] constexpr int code_bits() const {
    return format == WeightFormat::int8 || format == WeightFormat::fp8_group ? 8 : 4;
  }
  /// The weights of a row that share a scale; 0 for all.
  [[nodiscard]] constexpr int group_depth() const {
    return format == WeightFormat::nvfp4 ? 16 : format == WeightFormat::mxfp4 ? 32 : group_size;
  }
  /// Scales in one row of a unit.
  [[nodiscard]] constexpr int groups() const {
    return group_depth() > 0 && group_depth() < depth ? depth / group_depth() : 1;
  }
  [[nodiscard]] constexpr int scale_bytes() const {
    return format == WeightFormat::mxfp4 || format == WeightFormat::nvfp4 ? 1 : 2;
  }
  [[nodiscard]] constexpr int code_bytes() const { return rows * depth * code_bits() / 8; }
  [[nodiscard]] constexpr int unit_bytes() const {
    return code_bytes() + rows * groups() * (scale_bytes() + (zero_points ? 1 : 0));
  }

  /// Units run along K, then gate before up, then down the columns. Without a gate `halves` is 1.
  [[nodiscard]] constexpr i64 unit_offset(int halves, int matrix_depth, int half, int column, int k) const {
    return (i64{column / rows * halves + half} * ((matrix_depth + depth - 1) / depth) + k / depth) * unit_bytes();
  }
  [[nodiscard]] constexpr i64 matrix_bytes(int halves, int columns, int matrix_depth) const {
    return unit_offset(halves, matrix_depth, 0, columns + rows - 1, 0);
  }

  // From here on, rows, K and offsets count from the start of a unit.

  /// Where bit `bit` of a code lies, in bits. The places are those that decode in the fewest shifts and masks.
  [[nodiscard]] constexpr int code_bit(int row, int k, int bit) const {
    const int lane = 4 * (row % 8) + k % 8 / 2;
    const int step = k / 16;
    const int fragment = row / 8 + 2 * (k % 16 / 8);
    if (code_bits() == 8) {
      return 8 * (step / 2 * 512 + lane * 16 + step % 2 * 8 + fragment / 2 * 4 + k % 2 * 2 + fragment % 2) + bit;
    }
    constexpr int e2m1_bits[4][4] = {{6, 7, 8, 15}, {3, 4, 5, 12}, {0, 1, 2, 9}, {10, 11, 13, 14}};
    return 128 * lane + 32 * step + 16 * (k % 2) + (is_integer() ? 4 * fragment + bit : e2m1_bits[fragment][bit]);
  }
  [[nodiscard]] constexpr int scale_offset(int row, int k) const {
    return code_bytes() + group_index(row, k) * scale_bytes();
  }
  [[nodiscard]] constexpr int zero_offset(int row, int k) const {
    return code_bytes() + rows * groups() * scale_bytes() + group_index(row, k);
  }

 private:
  [[nodiscard]] constexpr int group_index(int row, int k) const {
    return (row % 8 * groups() + k * groups() / depth) * 2 + row / 8;
  }
};

/// The most words that `count` terms can touch, from a multiple of `count` in any of the lines of `line_terms` each.
constexpr int words_of_run(int count, int line_terms, int per_word) {
  const bool aligned = count % per_word == 0 && line_terms % per_word == 0;
  return (count + (aligned ? 0 : 2 * per_word - 2)) / per_word;
}

}  // namespace moejit::device
