// A grouped GEMM on mma.sync and cp.async, one short-lived block for each tile. The hardware's own scheduling keeps the
// weights streaming, and nothing here is newer than sm_80.
#pragma once

#include "parts/epilogue.hpp"
#include "parts/warp_mma.hpp"

namespace moejit::device {

template <class G, class Shape>
class StreamGemm {
 public:
  static MOEJIT_DEVICE void run(const Params& params) {
    // The down GEMM starts only after the up GEMM's wait, so the sort is over and it can fetch weights early.
    if constexpr (G::up) ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    // The grid covers the most row tiles that there could be.
    const TilePosition position = tile_position<8>(ptx::block_index(), ptx::block_count() / weight_tiles, weight_tiles);
    const RowTile tile = params.scratch.tiles[position.row_tile];
    if (position.row_tile >= params.scratch.queue->tiles) {
      // If no block waited, this kernel could end before the one ahead of it.
      if (ptx::block_index() == 0) ptx::wait_for_previous_kernel();
      return;
    }
    with_storage<G>(tile.expert, [&](auto storage) { multiply(storage, params, tile, position.weight_tile); });
  }

 private:
  using Layer = typename G::Layer;
  static constexpr int threads = Shape::threads;
  static constexpr int stages = Shape::stages;
  static constexpr int steps = ceil_div(G::depth, Shape::depth);
  static constexpr int weight_tiles = G::weight_tiles(Shape::rows);
  static constexpr int warp_tokens = Shape::tokens / Shape::token_warps;
  static constexpr int warp_rows = Shape::rows / (threads / 32 / Shape::token_warps);

  struct Stage {
    WeightTile<G, Shape::rows, Shape::depth, 16, G::block_scaled> weights;
    SharedTile<Shape::tokens, Shape::depth> tokens;
  };
  struct Shared {
    union {
      Stage ring[stages];
      Staging staging[threads / 32];
    };
    SortedRow rows[Shape::tokens];
  };

  template <class S>
  static MOEJIT_DEVICE void multiply(S storage, const Params& params, const RowTile& tile, int weight_tile) {
    Shared& shared = shared_as<Shared, Shape::shared_bytes>();
    const u64 policy = ptx::l2_policy(tile.is_only_reader);
    const auto copy_weights = [&](int step, Stage& stage) {
      stage.weights.template fill<threads>(storage, params.args, tile.expert, weight_tile, step * Shape::depth, policy);
    };
    const RowGather<Shape::tokens, Shape::depth, threads, G::depth> gather(
        source_rows<G>(params, Shape::copies_input), [&](int line) {
          const int row = tile.first_row + line;
          if (line >= tile.rows) return -1;
          return G::up && !Shape::copies_input ? input_row<Layer>(params, row) : row;
        });
    const WarpMma<G> mma(params.args);

    constexpr int ahead = stages >= steps ? steps : stages - 1;
    MOEJIT_UNROLL
    for (int step = 0; step < ahead; ++step) copy_weights(step, shared.ring[step]);
    const int first_row = warp_index() / Shape::token_warps * warp_rows;
    const int first_token = warp_index() % Shape::token_warps * warp_tokens;
    Epilogue<G, S::mixed> epilogues[warp_rows / 32];
    MOEJIT_UNROLL
    for (int i = 0; i < warp_rows / 32; ++i) {
      const int first_column = (weight_tile * Shape::rows + first_row + 32 * i) / G::halves;
      epilogues[i].prepare(params.args, tile.expert, ColumnGroups::of_adjacent_blocks<G, S>(first_column));
    }
    if constexpr (!G::up) ptx::wait_for_previous_kernel();
    MOEJIT_UNROLL
    for (int step = 0; step < ahead; ++step) {
      gather.copy(shared.ring[step].tokens, step * Shape::depth);
      ptx::commit_copies();
    }
    MOEJIT_NO_UNROLL
    for (int line = ptx::thread_index(); line < tile.rows; line += threads) {
      shared.rows[line] = sorted_row<Layer>(params, tile.first_row + line);
    }

    float sums[warp_rows / 16][warp_tokens / 2] = {};
    const int count = tile.rows - first_token;
    int filling = ahead;
    int reading = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      ptx::wait_for_copies<ahead - 1>();
      ptx::sync_block();
      const auto refill = [&] {
        if (step + ahead < steps) {
          copy_weights(step + ahead, shared.ring[filling]);
          gather.copy(shared.ring[filling].tokens, (step + ahead) * Shape::depth);
        }
        ptx::commit_copies();
      };
      // A warp with many rows is bound by its MMAs. It issues its copies in their shadow, and does not branch between
      // them to skip absent tokens.
      constexpr bool mma_bound = warp_rows > 32 && warp_tokens > 32;
      if (!mma_bound) refill();
      if (mma_bound || count > 0) {
        Stage& stage = shared.ring[reading];
        mma.multiply(storage, sums, stage.weights, first_row, stage.tokens, first_token,
                     mma_bound ? warp_tokens : count, [&] {
                       if (mma_bound) refill();
                     });
      }
      filling = reading;
      reading = reading + 1 == stages ? 0 : reading + 1;
    }

    ptx::sync_block();
    MOEJIT_UNROLL
    for (int i = 0; i < warp_rows / 32; ++i) {
      epilogues[i].store(params, sums[2 * i], sums[2 * i + 1], shared.rows + first_token, tile.first_row + first_token,
                         count, shared.staging[warp_index()]);
    }
  }
};

template <class Layer, class Shape>
MOEJIT_DEVICE void stream_up(const Params& params) {
  StreamGemm<Gemm<Layer, true>, Shape>::run(params);
}

template <class Layer, class Shape>
MOEJIT_DEVICE void stream_down(const Params& params) {
  StreamGemm<Gemm<Layer, false>, Shape>::run(params);
}

}  // namespace moejit::device
