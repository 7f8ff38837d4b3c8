// Turns one warp's sums into rows of 16-bit output, from weight-major fragments to token-major stores.
// In 16-bit products mma.sync and wgmma leave a warp the same fragments, so both end here.
#pragma once

#include "parts/column_terms.hpp"
#include "parts/shared_tile.hpp"
#include "ptx/mma.hpp"

namespace moejit::device {

/// Room to turn 16 tokens by 32 columns.
using Staging = SharedTile<16, 32>;

/// A warp finishes two blocks of 16 weight rows at a time: four groups of 8 rows. These are the groups' first columns.
/// In a gated GEMM block 1 holds the up rows of block 0's columns; mixed storage has 8 whole columns in each block.
struct ColumnGroups {
  int first;
  int block_step;
  int half_step;

  /// For 32 adjacent rows of a tile.
  template <class G, class S>
  static MOEJIT_DEVICE ColumnGroups of_adjacent_blocks(int first) {
    return {first, S::parted ? 0 : 16 / G::halves, 8};
  }

  [[nodiscard]] MOEJIT_DEVICE int of(int group) const { return first + group / 2 * block_step + group % 2 * half_step; }
};

template <class G, bool Mixed>
class Epilogue {
 public:
  /// Where registers allow, this comes before the main loop, which then hides its loads.
  MOEJIT_DEVICE void prepare(const Args& args, int expert, ColumnGroups groups) {
    expert_ = expert;
    groups_ = Mixed ? ColumnGroups{groups.first, 0, groups.block_step} : groups;
    MOEJIT_UNROLL
    for (int group = 0; group < groups_out; ++group)
      terms_[group].load(args, expert, groups_.of(group) + lane_index() / 4);
  }

  /// `rows` describes the `count` tokens, and `first_row` is the first one's place in expert order.
  template <int Sums>
  MOEJIT_DEVICE void store(const Params& params, const float (&block0)[Sums], const float (&block1)[Sums],
                           const SortedRow* rows, int first_row, int count, Staging& staging) const {
    const int lane = lane_index();
    const int column = groups_.of(lane % groups_out);
    const i64 stride = destination(params).stride;
    const int first_line = (G::gated ? lane % 4 / 2 * 8 : 0) + lane / 4;
    u16* const output = destination(params).data + (Layer::gemm_only ? 0 : first_row + first_line) * stride + column;
    const int lines_left = column < G::columns ? count - first_line : 0;
    MOEJIT_UNROLL
    for (int token = 0; token < 2 * Sums; token += 16) {
      if (token >= count) break;
      u32 pairs[2][4];
      finish(pairs[0], &block0[token / 2], &block1[token / 2], rows + token);
      finish(pairs[1], &block0[token / 2 + 4], &block1[token / 2 + 4], rows + token + 8);
      if constexpr (G::gated) {
        pairs[0][2] = pairs[1][0];
        pairs[0][3] = pairs[1][1];
      }
      ptx::sync_warp();
      MOEJIT_UNROLL
      for (int i = 0; i < groups_out / 2; ++i) {
        ptx::store_matrices<true>(staging.at(8 * i + lane % 8, lane / 8), pairs[i]);
      }
      ptx::sync_warp();
      MOEJIT_UNROLL
      for (int i = 0; i < groups_out / 2; ++i) {
        const Chunk chunk = *staging.at(8 * i + lane / 4, lane % 4);
        if (token + 8 * i >= lines_left) continue;
        const int line = Layer::gemm_only ? rows[first_line + token + 8 * i].slot : token + 8 * i;
        if constexpr (!G::up && keeps_slot_rows_in_l2<Layer>) {
          ptx::store_kept_in_l2(output + line * stride, chunk.pairs);
        } else if (line >= 0) {
          *reinterpret_cast<Chunk*>(output + line * stride) = chunk;
        }
      }
    }
  }

  /// Puts the tokens from `first` to `end`, or to `count`, in a block-wide tile that starts at `first_column`, a token
  /// to a line.
  template <class Tile, int Sums>
  MOEJIT_DEVICE void fill(Tile& tile, int first, int end, int first_column, const float (&sums)[2][Sums],
                          const SortedRow* rows, int count) const {
    static_assert(!G::gated);
    const u32 chunk = static_cast<u32>(groups_.of(lane_index() / 8) - first_column) / 8;
    MOEJIT_UNROLL
    for (int token = first; token < end; token += 8) {
      if ((token - first) % 32 == 0 && token >= count) break;
      u32 pairs[4];
      finish(pairs, &sums[0][token / 2], &sums[1][token / 2], rows + token);
      ptx::store_matrices<true>(tile.at(token - first + lane_index() % 8, chunk), pairs);
    }
  }

  static MOEJIT_DEVICE Rows destination(const Params& params) {
    if constexpr (Layer::gemm_only) return params.args.output;
    if constexpr (G::up) return {params.scratch.activations, G::columns};
    return Layer::layout == Layout::tokens ? Rows{params.scratch.slot_rows, G::columns} : params.args.output;
  }

 private:
  using Layer = typename G::Layer;
  static constexpr int groups_out = G::gated ? 2 : 4;

  /// Eight tokens. A lane holds two of them for one row of each group.
  MOEJIT_DEVICE void finish(u32 (&pairs)[4], const float* block0, const float* block1, const SortedRow* rows) const {
    float results[4][2];
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      float sums[4] = {block0[i], block0[2 + i], block1[i], block1[2 + i]};
      if constexpr (Mixed) part_gate_from_up(sums);
      const float weight = rows[2 * (lane_index() % 4) + i].weight;
      MOEJIT_UNROLL
      for (int group = 0; group < groups_out; ++group)
        results[group][i] = terms_[group].finish(expert_, weight, sums[group], sums[(group + 2) % 4]);
    }
    MOEJIT_UNROLL
    for (int group = 0; group < groups_out; ++group) {
      pairs[group] = ptx::pack<Layer::dtype>(results[group][0], results[group][1]);
    }
  }

  /// Before, even rows are gate and odd rows up. After, sums[b] and sums[2 + b] are block b's gate and up for column
  /// lane / 4. A lane's two values go to different lanes, so each of two shuffles carries half gate and half up.
  static MOEJIT_DEVICE void part_gate_from_up(float (&sums)[4]) {
    const int row = lane_index() / 4;
    const int source = row % 4 * 8 + row / 4 * 4 + lane_index() % 4;
    float parted[4];
    MOEJIT_UNROLL
    for (int block = 0; block < 2; ++block) {
      const float first = ptx::shuffle(row % 2 == 0 ? sums[2 * block] : sums[2 * block + 1], source);
      const float second = ptx::shuffle(row % 2 == 0 ? sums[2 * block + 1] : sums[2 * block], source ^ 4);
      parted[block] = row < 4 ? first : second;
      parted[2 + block] = row < 4 ? second : first;
    }
    MOEJIT_UNROLL
    for (int group = 0; group < 4; ++group) sums[group] = parted[group];
  }

  int expert_;
  ColumnGroups groups_;
  ColumnTerms<G> terms_[groups_out];
};

}  // namespace moejit::device
