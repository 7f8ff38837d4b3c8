// Which column of which half each row of a weight tile is.
#pragma once

#include "parts/gemm.hpp"

namespace moejit::device {

/// Which of K a lane's fragments have. Any order serves, if the tokens' fragments follow it.
enum class KOrder {
  natural,
  nibbles,  ///< Of every 32 its own eight in a row, as pairs that are four apart
  bytes,    ///< Of every 64 its own 16 in a row
};

/// A tile's `Rows` by `Depth`. Parted gate and up rows alternate in runs of `Run`.
template <class G, int Rows, int Depth, int Run>
struct TileRows {
  static constexpr KOrder k_order = KOrder::natural;
  static constexpr bool ragged_slice = G::Layer::shared_intermediate % G::Layer::intermediate != 0;
  static constexpr bool ragged_columns = G::columns * G::halves % Rows != 0 || (G::up && ragged_slice);
  static constexpr bool ragged_depth = G::depth % Depth != 0 || (!G::up && ragged_slice);

  template <class S>
  static constexpr u32 row_of(u32 half, u32 column) {
    return S::parted ? (column / Run * 2 + half) * Run + column % Run : column * G::halves + half;
  }
  /// In mixed storage every row counts as a column of its own.
  template <class S>
  static constexpr int column_of(u32 row) {
    return static_cast<int>(S::parted ? row / (2 * Run) * Run + row % Run : row);
  }
  template <class S>
  static constexpr int half_of(u32 row) {
    return S::parted ? static_cast<int>(row / Run % 2) : 0;
  }
};

}  // namespace moejit::device
