// Where each GEMM finds its operands.
#pragma once

#include "parts/layer.hpp"
#include "parts/table.hpp"

namespace moejit::device {

/// Where Marlin keeps a column's bias, or its scale if it has only one.
constexpr u32 marlin_channel_place(u32 column) {
  return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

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

  static constexpr bool block_scaled = Layer::weights == WeightFormat::fp8_block;
  static constexpr bool row_scaled =
      (is_bytewise(Layer::weights) && !block_scaled) || Layer::weights == WeightFormat::nvfp4;
  /// The nvfp4 decoders leave this factor for the fp32 scale to make up.
  static constexpr float scale_gain = Layer::weights != WeightFormat::nvfp4       ? 1.0F
                                      : Layer::weight_layout == WeightLayout::own ? 128.0F
                                      : Layer::dtype == Type::bf16                ? 0x1p-112F
                                                                                  : 1.0F;
  static constexpr float sum_gain = static_cast<float>(u64{1} << decoding_shift<Layer>);
  static constexpr i64 expert_bytes = is_packed(Layer::weights)
                                          ? packing_of<Layer>.matrix_bytes(halves, columns, depth)
                                          : i64{halves} * columns * depth * (is_bytewise(Layer::weights) ? 1 : 2);

  /// The part of a stored matrix that is one expert's: all of it, or a slice of the shared expert's.
  struct Window {
    bool shared;
    int matrix;
    int all_columns, all_depth;
    int first_column, first_k;
    int columns, depth;
  };
  static MOEJIT_DEVICE Window window(int expert) {
    if (!is_shared_slice<Layer>(expert)) return {false, expert, columns, depth, 0, 0, columns, depth};
    constexpr int all = Layer::shared_intermediate;
    const int first = (expert - Layer::local_experts) * Layer::intermediate;
    const int count = all % Layer::intermediate == 0 ? Layer::intermediate : smaller(all - first, Layer::intermediate);
    return Up ? Window{true, 0, all, depth, first, 0, count, depth}
              : Window{true, 0, columns, all, 0, first, columns, count};
  }

  static MOEJIT_DEVICE const u8* matrix_of(const Args& args, const Window& window) {
    if (window.shared) return static_cast<const u8*>(Up ? args.shared_gate_up : args.shared_down);
    return static_cast<const u8*>(Up ? args.gate_up : args.down) + window.matrix * expert_bytes;
  }

  /// The fp32 scale of one weight; null past the expert's edges.
  static MOEJIT_DEVICE const float* scale_address(const Args& args, int expert, int half, int column, int k) {
    const Window part = window(expert);
    if (column >= part.columns || k >= part.depth) return nullptr;
    const WeightScales& both = part.shared ? args.shared_scales : args.scales;
    const float* scales = Up ? both.gate_up : both.down;
    const int matrix_half = part.matrix * halves + half;
    column += part.first_column;
    if constexpr (block_scaled) {
      const int row = matrix_half * ceil_div(part.all_columns, scale_block) + column / scale_block;
      return scales + i64{row} * ceil_div(part.all_depth, scale_block) + (part.first_k + k) / scale_block;
    }
    if (Layer::weights == WeightFormat::fp8_tensor || Layer::weights == WeightFormat::nvfp4)
      return scales + matrix_half;
    if (gated && Layer::interleaved && !part.shared) return scales + ((part.matrix * columns + column) * 2 + half);
    return scales + (matrix_half * part.all_columns + column);
  }

  static MOEJIT_DEVICE float smoothing(const Args& args, int expert, int column) {
    const bool applies = Up && Layer::smoothing && !is_shared_slice<Layer>(expert) && column < columns;
    return applies ? args.smoothing[expert * columns + column] : 1.0F;
  }

  static MOEJIT_DEVICE float static_scale(const Args& args) { return *(Up ? args.input_scale : args.activation_scale); }

  static constexpr int weight_tiles(int tile_rows) { return ceil_div(columns * halves, tile_rows); }

  static MOEJIT_DEVICE bool has_bias(int expert, int column) {
    return biased && !is_shared_slice<Layer>(expert) && column < columns;
  }
  static MOEJIT_DEVICE const u16* bias_address(const Args& args, int expert, int half, int column) {
    if (Layer::weight_layout == WeightLayout::marlin) column = static_cast<int>(marlin_channel_place(column));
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

/// The 16-bit rows that a GEMM multiplies.
template <class G>
MOEJIT_DEVICE Rows source_rows(const Params& params, bool input_is_copied) {
  if (!G::up) return {params.scratch.activations, G::depth};
  return input_is_copied ? Rows{params.scratch.slot_rows, G::depth} : params.args.input;
}

/// Rows that arrive in expert order are their own slots, so nothing is stored for them. A GEMM alone may send them
/// elsewhere, or to slot -1, which is nowhere.
template <class Layer>
MOEJIT_DEVICE SortedRow sorted_row(const Params& params, int row) {
  if constexpr (Layer::layout == Layout::tokens) return params.scratch.rows[row];
  const Args& args = params.args;
  int slot = row;
  if (Layer::gemm_only && args.output_rows != nullptr) {
    slot = is_index(args.output_rows[row], args.output_height) ? args.output_rows[row] : -1;
  }
  return {slot, args.weights.data != nullptr ? load_float(args.weights, row, 0) : 1.0F};
}

template <class Layer>
MOEJIT_DEVICE int token_of(int slot) {
  return static_cast<int>(static_cast<u32>(slot) / Layer::slots_per_token);
}

/// The row of the caller's input behind a row in expert order.
template <class Layer>
MOEJIT_DEVICE int input_row(const Params& params, int row) {
  return Layer::layout == Layout::tokens ? token_of<Layer>(params.scratch.rows[row].slot) : row;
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
