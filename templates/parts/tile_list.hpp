// Cuts each expert's rows into tiles, and lists those in the order in which the GEMMs take them.
//
// An expert with several tiles is busy. Its tiles are listed two by two for paired blocks, which then share one read of
// the weights. Any other tile is alone, and a pair takes two of those. Busy tiles keep the tensor cores working and
// lone ones the memory, so the two kinds are mixed.
#pragma once

#include "parts/prefix_sum.hpp"

namespace moejit::device {

/// Lives in shared memory. Without `Mixes` there are no pairs and every tile counts as lone, which shortens a small
/// call's sort.
template <int Experts, bool Mixes>
class TileList {
 public:
  /// For one warp. `rows_of(expert)` is called for each expert, and no more than `most_rows` are in all.
  template <class RowsOf>
  MOEJIT_DEVICE void count(const Params& params, int most_rows, RowsOf rows_of) {
    int tiles = 0;
    int busy = 0;
    MOEJIT_NO_UNROLL
    for (bool busy_only = false;; busy_only = true) {
      bool has_busy = false;
      const int total = prefix_sum<Experts>(busy_only ? busy_before_ : tiles_before_, most_rows, [&](int expert) {
        const int own = ceil_div(rows_of(expert), params.tile_rows);
        has_busy |= own > 1;
        return busy_only ? busy_among(params, own) : own;
      });
      (busy_only ? busy : tiles) = total;
      if (!Mixes || busy_only || ptx::ballot(has_busy) == 0) break;
    }
    if (lane_index() != 0) return;
    busy_ = busy;
    lone_ = tiles - busy;
    if (ptx::block_index() == 0) *params.scratch.queue = {tiles + (tiles & pairing(params)), 0, 0};
  }

  /// The blocks share this. The rows are shared evenly: a nearly empty tile would cost a full one's weights.
  MOEJIT_DEVICE void write(const Params& params, int expert, int first_row, int count) const {
    const int tiles = ceil_div(count, params.tile_rows);
    const int paired = pairing(params);
    const int busy = busy_among(params, tiles);
    const int busy_before = Mixes && busy_ > 0 ? busy_before_[expert] : 0;
    const int unit = params.tile_unit;
    const int units = ceil_div(count, unit);
    MOEJIT_NO_UNROLL
    for (int tile = ptx::block_index(); tile < tiles; tile += ptx::block_count()) {
      const int first = unit * (units / tiles * tile + smaller(tile, units % tiles));
      const int rows = smaller(unit * (units / tiles + (tile < units % tiles ? 1 : 0)), count - first);
      const bool is_busy = tile < busy;
      const int index = is_busy ? busy_before + tile : tiles_before_[expert] - busy_before + tile - busy;
      RowTile* place = params.scratch.tiles + (Mixes ? place_of(index, is_busy, paired) : index);
      // The last lone tile may have no partner, and then both blocks take half of it. The second half may be empty.
      const bool is_halved = !is_busy && index == lone_ - 1 && (lone_ & paired) != 0;
      const int own_rows = is_halved ? smaller(unit * ceil_div(rows, 2 * unit), rows) : rows;
      RowTile entry{expert, first_row + first, static_cast<short>(own_rows), tiles <= 1 << paired, is_busy || is_halved,
                    0};
      place[0] = entry;
      entry.first_row += own_rows < rows ? own_rows : 0;
      entry.rows = static_cast<short>(rows - own_rows);
      if (is_halved) place[1] = entry;
    }
  }

 private:
  /// Further apart, a busy expert's tiles would not find its weights in L2.
  static constexpr int most_spacing = 3;
  /// An expert has at most one lone tile, so below this many busy ones the product of the two counts fits an int.
  static constexpr int most_mixed = 1 << 19;

  static MOEJIT_DEVICE int pairing(const Params& params) { return Mixes ? params.paired : 0; }
  static MOEJIT_DEVICE int busy_among(const Params& params, int tiles) {
    return Mixes && tiles > 1 ? tiles & ~params.paired : 0;
  }

  /// `index` counts the tiles of one kind. Busy ones, or pairs of them, lie at even distances, and lone ones between.
  [[nodiscard]] MOEJIT_DEVICE int place_of(int index, bool is_busy, int paired) const {
    const int busy = busy_ >> paired;
    const int between = busy < most_mixed ? smaller((lone_ + paired) >> paired, (most_spacing - 1) * busy) : 0;
    const int turn = index >> paired;
    int others_before = busy;
    if (is_busy || turn < between)
      others_before = (is_busy ? turn * between : (turn + 1) * busy + between - 1) / (is_busy ? busy : between);
    return ((turn + others_before) << paired) + (index & paired);
  }

  int tiles_before_[Experts];
  int busy_before_[Experts];
  int busy_;
  int lone_;
};

}  // namespace moejit::device
