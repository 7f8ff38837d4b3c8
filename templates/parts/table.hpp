// Reads and writes the small tensors whose element type is known only at run time.
#pragma once

#include "parts/team.hpp"

namespace moejit::device {

/// Loading is apart from decoding so that several loads can be in flight before the first use.
MOEJIT_DEVICE u32 load_float_bits(const Table& table, i64 row, int column) {
  const i64 index = row * table.stride + column;
  if (table.type == Type::fp32) return static_cast<const u32*>(table.data)[index];
  return static_cast<const u16*>(table.data)[index];
}

MOEJIT_DEVICE float decode_float(u32 bits, Type type) {
  const float wide = ptx::bits_float(bits << (type == Type::bf16 ? 16 : 0));
  return type == Type::fp16 ? ptx::widen<Type::fp16>(static_cast<u16>(bits)) : wide;
}

MOEJIT_DEVICE float load_float(const Table& table, i64 row, int column) {
  return decode_float(load_float_bits(table, row, column), table.type);
}

/// A value that does not fit an int becomes -1, which indexes nothing.
MOEJIT_DEVICE int load_index(const Table& table, i64 row, int column) {
  const i64 index = row * table.stride + column;
  if (table.type == Type::int32) return static_cast<const int*>(table.data)[index];
  const i64 wide = static_cast<const i64*>(table.data)[index];
  return wide == static_cast<int>(wide) ? static_cast<int>(wide) : -1;
}

MOEJIT_DEVICE void store_index(const Table& table, i64 row, int column, int value) {
  const i64 index = row * table.stride + column;
  if (table.type == Type::int32) {
    static_cast<int*>(table.data)[index] = value;
  } else {
    static_cast<i64*>(table.data)[index] = value;
  }
}

MOEJIT_DEVICE bool is_index(int value, int count) { return static_cast<u32>(value) < static_cast<u32>(count); }

/// One row of `Count` floats spread over a team: lane l holds columns l, l + Lanes, ...
template <int Count, int Lanes>
struct TeamRow {
  static constexpr int per_lane = ceil_div(Count, Lanes);
  u32 bits[per_lane];
  Type type;

  static MOEJIT_DEVICE int column(int i) { return Lanes * i + Team<Lanes>::lane(); }
  static MOEJIT_DEVICE bool exists(int i) { return Lanes * (i + 1) <= Count || column(i) < Count; }

  MOEJIT_DEVICE void load(const Table& table, i64 row) {
    type = table.type;
    if (type == Type::fp32) {
      load_as(static_cast<const u32*>(table.data) + row * table.stride);
    } else {
      load_as(static_cast<const u16*>(table.data) + row * table.stride);
    }
  }

  [[nodiscard]] MOEJIT_DEVICE float operator[](int i) const { return decode_float(bits[i], type); }

  /// Adds `term(i)` over the row, in a whole warp's order, so that the bits do not depend on the team's size.
  template <class Term>
  static MOEJIT_DEVICE float sum(Term term) {
    constexpr int ways = 32 / Lanes;
    float sums[ways] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) sums[i % ways] += exists(i) ? term(i) : 0.0F;
    MOEJIT_UNROLL
    for (int i = ways - 1, distance = ways / 2; i > 0; --i) {
      sums[i - distance] += sums[i];
      if (i == distance) distance /= 2;
    }
    return Team<Lanes>::sum(sums[0]);
  }

 private:
  template <class Element>
  MOEJIT_DEVICE void load_as(const Element* row) {
    MOEJIT_UNROLL
    for (int i = 0; i < per_lane; ++i) bits[i] = exists(i) ? row[column(i)] : 0;
  }
};

}  // namespace moejit::device
