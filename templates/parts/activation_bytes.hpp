// Quantises a tile's activations on their way out. A scale's 128 columns are with several warps, so the warps pool a
// few tokens at a time in shared memory, and read them back by rows.
#pragma once

#include "parts/epilogue.hpp"
#include "parts/job_queue.hpp"
#include "parts/quantize.hpp"

namespace moejit::device {

/// Lives in shared memory. All the multiplying warps call `store` together.
template <class Layer, class Shape>
class ActivationBytes {
 public:
  MOEJIT_DEVICE void init() { ptx::init_barrier(&turn_, warps); }

  template <int Sums>
  MOEJIT_DEVICE void store(const Params& params, const Epilogue<Gemm<Layer, true>, false>& epilogue,
                           const float (&sums)[2][Sums], const SortedRow* rows, const RowTile& tile, int first_column,
                           int warp) {
    constexpr int written = 0;
    constexpr int read = 1;
    MOEJIT_UNROLL
    for (int first = 0; first < Shape::tokens; first += lines) {
      if (first >= tile.rows) break;
      u32 results[lines / 16][2][4];
      const auto for_each_unit = [&](auto work) {
        MOEJIT_UNROLL
        for (int line = 0; line < smaller(lines, Shape::tokens - first); line += 16) work(results[line / 16], line);
      };
      for_each_unit([&](auto& unit, int line) { epilogue.finish_unit(unit, sums[0], sums[1], rows, first + line); });
      ptx::wait_for_phase(&turn_, read);
      for_each_unit([&](auto& unit, int line) { epilogue.turn_into(pool_, line, first_column, unit); });
      arrive_as_warp(&turn_);
      ptx::wait_for_phase(&turn_, written);
      quantize_pool(params, tile.first_row + first, tile.rows - first, first_column, warp);
    }
  }

 private:
  using Up = Gemm<Layer, true>;
  using Down = Gemm<Layer, false>;
  static constexpr int warps = Shape::rows / 32;
  static constexpr int chunks = Shape::rows / Up::halves / 8;
  static constexpr int lines = smaller(16 * Up::halves, Shape::tokens);
  static constexpr int lines_at_once = 32 * warps / chunks;
  static_assert(chunks % 16 == 0);

  MOEJIT_DEVICE void quantize_pool(const Params& params, int first_row, int count, int first_column, int warp) {
    const int chunk = lane_index() % chunks;
    const int column = first_column + 8 * chunk;
    const bool inside = Up::columns % (8 * chunks) == 0 || column < Up::columns;
    const int first_line = (32 * warp + lane_index()) / chunks;
    Chunk loaded[lines / lines_at_once];
    MOEJIT_UNROLL
    for (int line = 0; line < lines; line += lines_at_once) {
      loaded[line / lines_at_once] = inside ? *pool_.at(first_line + line, chunk) : Chunk{};
    }
    arrive_as_warp(&turn_);
    Quantized values[lines / lines_at_once];
    MOEJIT_UNROLL
    for (int i = 0; i < lines / lines_at_once; ++i) values[i] = quantize<Down>(params.args, loaded[i]);
    MOEJIT_UNROLL
    for (int line = 0; line < lines; line += lines_at_once) {
      const i64 row = i64{first_row + first_line} + line;
      if (inside && first_line + line < count) {
        store_quantized<Down>(params.scratch, params.scratch.activation_bytes + row * Up::columns, row, column,
                              values[line / lines_at_once]);
      }
    }
  }

  SharedTile<lines, 8 * chunks> pool_;
  ptx::Barrier turn_;  // Its phases say by turns that the pool has been written and that it has been read
};

}  // namespace moejit::device
