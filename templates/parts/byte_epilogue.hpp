// The end of a tile of 8-bit products. Those have the tokens as their rows: in each block of 64, a warp has 16 tokens
// by its warpgroup's 128 weight rows, and a lane has two of the tokens by two of every eight columns.
#pragma once

#include "parts/epilogue.hpp"
#include "parts/job_queue.hpp"
#include "parts/quantize.hpp"
#include "parts/slot_formats.hpp"

namespace moejit::device {

/// Lives in shared memory. A gated warpgroup has only half of the 128 columns that share a scale, so two warps meet.
struct HalfMaxima {
  float of_half[2][16];
  ptx::Barrier turn;  // Its phases say by turns that both have written and that both have read

  MOEJIT_DEVICE void init() { ptx::init_barrier(&turn, 64); }

  MOEJIT_DEVICE void exchange(int half, u32 lane, float (&largest)[2]) {
    ptx::wait_for_phase(&turn, 1);
    if (lane % 4 < 2) of_half[half][lane / 4 + lane % 2 * 8] = lane % 2 == 0 ? largest[0] : largest[1];
    ptx::arrive(&turn);
    ptx::wait_for_phase(&turn, 0);
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) largest[i] = larger_or_nan(largest[i], of_half[1 - half][lane / 4 + 8 * i]);
    ptx::arrive(&turn);
  }
};

template <class G, int Blocks>
class ByteEpilogue {
 public:
  using Sums = float[Blocks][64];

  MOEJIT_DEVICE ByteEpilogue(const Args& args, const RowTile& tile, const SortedRow* rows, int tile_column, int warp)
      : tile_(tile),
        rows_(rows),
        warp_(warp),
        lane_(fresh_lane_index()),
        first_column_(tile_column + warp / 4 * columns) {
    ColumnTerms<G> loaded[columns / 32] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < columns / 32; ++i) loaded[i].load(args, tile.expert, first_column_ + 32 * i + lane_);
    MOEJIT_UNROLL
    for (int i = 0; i < 2 * groups; ++i)
      terms_[i / 2][i % 2] = loaded[i / 8].shuffled(i / 2 % 4 * 8 + lane_ % 4 * 2 + i % 2);
  }

  /// Puts the tokens from `first` to `end` in a block-wide tile, a token to a line.
  template <bool Compact, class Tile>
  MOEJIT_DEVICE void fill(Tile& tile, int first, int end, const Sums& sums) const {
    for_each_block<!Compact>(first, end, sums, [&](const Results& results, int token) {
      if constexpr (Compact) {
        put_compact(tile, token - first, rows_ + token, results);
      } else {
        put<groups>(tile, token - first, warp_ / 4 * groups, results);
      }
    });
  }

  /// A GEMM alone.
  MOEJIT_DEVICE void store(const Params& params, const Sums& sums, Staging& staging) const {
    const Rows& output = params.args.output;
    for_each_block(0, 64 * Blocks, sums, [&](const Results& results, int token) {
      MOEJIT_UNROLL
      for (int group = 0; group < groups; group += 4) {
        put<4>(staging, 0, 0, results + group);
        copy_out(staging, token, first_column_ + 8 * group, output.data, output.stride,
                 [&](int line) { return rows_[line].slot; });
      }
    });
  }

  /// The activations in 8 bits, and their scales.
  MOEJIT_DEVICE void store_quantized(const Params& params, const Sums& sums, Staging& staging,
                                     HalfMaxima& maxima) const {
    using Down = Gemm<Layer, false>;
    for_each_block(0, 64 * Blocks, sums, [&](const Results& results, int token) {
      float largest[2] = {};
      if constexpr (needs_largest<Layer>) {
        MOEJIT_UNROLL
        for (int i = 0; i < 4 * groups; ++i)
          largest[i / 2 % 2] = larger_or_nan(largest[i / 2 % 2], fabsf(results[i / 4][i % 4]));
        MOEJIT_UNROLL
        for (float& value : largest) value = largest_among<4>(value);
        if constexpr (G::gated) maxima.exchange(warp_ / 4, lane_, largest);
      }
      const ByteScale<Down> scales[2] = {{params.args, largest[0]}, {params.args, largest[1]}};
      MOEJIT_UNROLL
      for (int first = 0; first < groups; first += 8) {
        MOEJIT_UNROLL
        for (int i = 0; i < 16; ++i) {
          const float* pair = &results[first + i / 2][i % 2 * 2];
          reinterpret_cast<u16*>(staging.at(i % 2 * 8 + lane_ / 4, i / 4))[i / 2 % 2 * 4 + lane_ % 4] =
              static_cast<u16>(scales[i % 2].two_bytes(pair[0], pair[1]));
        }
        copy_out(staging, token, first_column_ + 8 * first, params.scratch.activation_bytes, G::columns,
                 [&](int line) { return tile_.first_row + line; });
      }
      const int line = token + lane_ / 4 + lane_ % 2 * 8;
      if (lane_ % 4 < 2 && line < tile_.rows && first_column_ % scale_block == 0 && first_column_ < G::columns) {
        row_scales<Down>(params.scratch, tile_.first_row + line)[first_column_ / scale_block] =
            lane_ % 2 == 0 ? scales[0].scale : scales[1].scale;
      }
    });
  }

 private:
  using Layer = typename G::Layer;
  static constexpr int columns = 128 / G::halves;
  static constexpr int groups = columns / 8;
  /// For each 8 columns, two of the lane's first token and two of its second.
  using Results = float[groups][4];

  /// Calls `take(results, first of 16 tokens)` for this warp's tokens in that range.
  template <bool Weighted = true, class Take>
  MOEJIT_DEVICE void for_each_block(int first, int end, const Sums& sums, Take take) const {
    MOEJIT_UNROLL
    for (int block = first / 64; block < ceil_div(end, 64); ++block) {
      const int token = 64 * block + warp_ % 4 * 16;
      if (token >= tile_.rows) break;
      const float weights[2] = {rows_[token + lane_ / 4].weight, rows_[token + lane_ / 4 + 8].weight};
      Results results;
      MOEJIT_UNROLL
      for (int i = 0; i < 4 * groups; ++i) {
        results[i / 4][i % 4] = terms_[i / 4][i % 2].finish(tile_.expert, Weighted ? weights[i / 2 % 2] : 1.0F,
                                                            sums[block][i], sums[block][(i + 32) % 64]);
      }
      take(results, token);
      ptx::sync_warp();
    }
  }

  /// So many groups, in 16 bits.
  template <int Count, class Tile>
  MOEJIT_DEVICE void put(Tile& tile, int first_line, int first_chunk, const float (*results)[4]) const {
    MOEJIT_UNROLL
    for (int group = 0; group < Count; group += 2) {
      u32 pairs[4];
      MOEJIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &results[group + i / 2][i % 2 * 2];
        pairs[i] = ptx::pack<Layer::dtype>(pair[0], pair[1]);
      }
      ptx::store_matrices<false>(tile.at(first_line + lane_ % 16, first_chunk + group + lane_ / 16), pairs);
    }
  }

  /// The results lack their routing weights, which the scaling applies at no cost.
  template <class Tile>
  MOEJIT_DEVICE void put_compact(Tile& tile, int first_line, const SortedRow* rows, const Results& results) const {
    using Part = typename CompactSlots<Layer>::Part;
    MOEJIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int line = i % 2 * 8 + lane_ / 4;
      float values[Part::count];
      MOEJIT_UNROLL
      for (int j = 0; j < Part::count; ++j) values[j] = results[i / 2 * 8 + j / 2][i % 2 * 2 + j % 2];
      Part(values, G::factor(tile_.expert, rows[line].weight))
          .store(tile.at(first_line + line, 0), warp_ / 4 * 8 + i / 2 * 4 + lane_ % 4);
    }
  }

  /// The staged 64 bytes of 16 tokens go to `row_of(token)`, unless that is negative.
  template <class T, class RowOf>
  MOEJIT_DEVICE void copy_out(Staging& staging, int first_token, int first_column, T* output, i64 stride,
                              RowOf row_of) const {
    const int column = first_column + lane_ % 4 * int{sizeof(Chunk) / sizeof(T)};
    ptx::sync_warp();
    MOEJIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = 8 * i + lane_ / 4;
      const int row = row_of(first_token + line);
      if (first_token + line < tile_.rows && column < G::columns && row >= 0)
        *reinterpret_cast<Chunk*>(output + row * stride + column) = *staging.at(line, lane_ % 4);
    }
    ptx::sync_warp();
  }

  RowTile tile_;
  const SortedRow* rows_;
  int warp_;
  u32 lane_;
  int first_column_;
  ColumnTerms<G> terms_[groups][2];
};

}  // namespace moejit::device
