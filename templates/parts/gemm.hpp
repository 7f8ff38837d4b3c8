// Where each GEMM finds its operands. Weights always take the MMA's wide side and tokens the side that steps by 8, so
// an expert with few rows wastes little.
#pragma once

#include "parts/layer.hpp"
#include "parts/table.hpp"

namespace moejit::device {

/// `columns` outputs for each token, each a sum over `depth` inputs; a gated GEMM has two weight rows for each column.
template <class LayerT, bool Up>
struct Gemm {
  using Layer = LayerT;
  static constexpr bool up = Up;
  static constexpr bool gated = Up && Layer::gated;
  static constexpr int halves = gated ? 2 : 1;
  static constexpr int columns = Up ? Layer::intermediate : Layer::hidden;
  static constexpr int depth = Up ? Layer::hidden : Layer::intermediate;
  static constexpr bool biased = Up ? Layer::gate_up_bias : Layer::down_bias;
  static constexpr bool weighted = Up == weighs_input<Layer>;

  static constexpr int weight_tiles(int tile_rows) { return ceil_div(columns * halves, tile_rows); }

  static MOEJIT_DEVICE bool has_bias(int expert, int column) {
    return biased && !is_shared_slice<Layer>(expert) && column < columns;
  }
  static MOEJIT_DEVICE const u16* bias_address(const Args& args, int expert, int half, int column) {
    const int index = gated && Layer::interleaved ? 2 * column + half : half * columns + column;
    return (Up ? args.gate_up_bias : args.down_bias) + (expert * columns * halves + index);
  }
  static MOEJIT_DEVICE float bias(const Args& args, int expert, int half, int column) {
    return has_bias(expert, column) ? ptx::widen<Layer::dtype>(*bias_address(args, expert, half, column)) : 0.0F;
  }

  /// What multiplies a slot's sums in this GEMM. A shared expert's gate always acts on its output.
  static MOEJIT_DEVICE float factor(int expert, float weight) {
    return (is_shared_slice<Layer>(expert) ? !Up : weighted) ? weight : 1.0F;
  }
};

/// How an expert's weights lie in memory. Gate and up that alternate along the contiguous dimension cannot be parted by
/// a copy: they stay `mixed` until they are in registers.
template <class G, bool Transposed>
struct Storage {
  static constexpr bool transposed = Transposed;
  static constexpr bool mixed = Transposed && G::gated && G::Layer::interleaved;
  static constexpr bool parted = G::gated && !mixed;
};

/// Calls `work` with the expert's Storage. A shared expert is never transposed.
template <class G, class Work>
MOEJIT_DEVICE void with_storage(int expert, Work work) {
  if constexpr (G::Layer::transposed) {
    if (!is_shared_slice<typename G::Layer>(expert)) return work(Storage<G, true>{});
  }
  if constexpr (!G::Layer::transposed || G::Layer::shared_slices > 0) work(Storage<G, false>{});
}

/// One expert's weights. A line is a run of contiguous elements: along K, or along the columns when transposed.
struct ExpertWeights {
  const u16* data;
  int line_stride;
  i64 half_stride;
  int columns;
  int depth;
};

template <class G, class S>
MOEJIT_DEVICE ExpertWeights expert_weights(const Args& args, int expert) {
  using Layer = typename G::Layer;
  constexpr i64 half_elements = i64{G::columns} * G::depth;
  if (!S::transposed && is_shared_slice<Layer>(expert)) {
    constexpr int width = Layer::shared_intermediate;
    const int first = (expert - Layer::local_experts) * Layer::intermediate;
    const int count =
        width % Layer::intermediate == 0 ? Layer::intermediate : smaller(width - first, Layer::intermediate);
    if (G::up) return {args.shared_gate_up + i64{first} * G::depth, G::depth, i64{width} * G::depth, count, G::depth};
    return {args.shared_down + first, width, 0, G::columns, count};
  }
  const u16* data = (G::up ? args.gate_up : args.down) + expert * half_elements * G::halves;
  if (S::transposed) return {data, G::columns * G::halves, G::columns, G::columns * (S::mixed ? 2 : 1), G::depth};
  if (G::gated && Layer::interleaved) return {data, 2 * G::depth, G::depth, G::columns, G::depth};
  return {data, G::depth, half_elements, G::columns, G::depth};
}

/// Rows that arrive in expert order are their own slots, so nothing is stored for them.
template <class Layer>
MOEJIT_DEVICE SortedRow sorted_row(const Params& params, int row) {
  if constexpr (Layer::layout == Layout::tokens) return params.scratch.rows[row];
  return {row, params.args.weights.data != nullptr ? load_float(params.args.weights, row, 0) : 1.0F};
}

template <class Layer>
MOEJIT_DEVICE int token_of(int slot) {
  return static_cast<int>(static_cast<u32>(slot) / Layer::slots_per_token);
}

struct TilePosition {
  int row_tile;
  int weight_tile;
};

/// Numbers the tiles so that those which run together form a rectangle, whose rows and weights are shared through L2.
template <int Band>
MOEJIT_DEVICE TilePosition tile_position(int index, int row_tiles, int weight_tiles) {
  const int first = index / (Band * weight_tiles) * Band;
  const int height = smaller(Band, row_tiles - first);
  const int in_band = index - first * weight_tiles;
  return {first + in_band % height, in_band / height};
}

}  // namespace moejit::device
