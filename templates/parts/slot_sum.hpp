#pragma once

#include "parts/piece.hpp"

namespace moejit::device {

/// One thread's piece of the weighted sum of a token's slots, in fp32 and in slot order.
template <class Piece>
class SlotSum {
 public:
  /// `load(row)` gives a piece of as many values. A slot whose row is negative reads as zeros.
  template <int Slots, class Load, class WeightOf>
  MOEJIT_DEVICE SlotSum(const int (&rows)[Slots], Load load, WeightOf weight_of) {
    constexpr int in_flight = ceil_div(Slots, ceil_div(Slots, 12));
    MOEJIT_UNROLL
    for (int first = 0; first < Slots; first += in_flight) {
      decltype(load(0U)) loaded[in_flight] = {};
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        if (first + i < Slots && rows[first + i] >= 0) loaded[i] = load(static_cast<u32>(rows[first + i]));
      }
      MOEJIT_UNROLL
      for (int i = 0; i < smaller(in_flight, Slots - first); ++i) {
        const float weight = weight_of(first + i);
        MOEJIT_UNROLL
        for (int j = 0; j < Piece::count; ++j) totals_[j] += weight * loaded[i][j];
      }
    }
  }

  [[nodiscard]] MOEJIT_DEVICE Piece finish(const Piece& residual, float scale = 1.0F) const {
    float values[Piece::count];
    MOEJIT_UNROLL
    for (int j = 0; j < Piece::count; ++j) values[j] = totals_[j] * scale + residual[j];
    return Piece::rounded(values);
  }

 private:
  float totals_[Piece::count] = {};
};

}  // namespace moejit::device
