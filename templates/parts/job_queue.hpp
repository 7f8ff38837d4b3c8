// How the persistent kernel's blocks share the tiles of both GEMMs.
//
// A block draws a ticket from one counter whenever it is about to run out of work. A down tile needs its rows' up
// tiles, and those always have lower tickets, so they are with blocks that are running: no wait can last.
#pragma once

#include "parts/gemm.hpp"
#include "ptx/barrier.hpp"

namespace moejit::device {

/// A place in a ring of barriers.
template <int Size>
struct RingPosition {
  int index = 0;
  int parity = 0;

  MOEJIT_DEVICE void advance() {
    if (++index < Size) return;
    index = 0;
    parity ^= 1;
  }
};

MOEJIT_DEVICE void arrive_as_warp(ptx::Barrier* barrier) {
  ptx::sync_warp();
  if (lane_index() == 0) ptx::arrive(barrier);
}

enum class JobKind : int { up, down, stop };

struct Job {
  RowTile tile;
  JobKind kind;
  TilePosition position;
};

/// Lives in shared memory. One warp runs `schedule`; every other role calls `for_each`.
template <class Layer, class Shape>
class JobQueue {
 public:
  using Position = RingPosition<Shape::jobs>;
  static constexpr int up_tiles = Gemm<Layer, true>::weight_tiles(Shape::rows);
  static constexpr int down_tiles = Layer::gemm_only ? 0 : Gemm<Layer, false>::weight_tiles(Shape::rows);

  MOEJIT_DEVICE void init(int working_threads) {
    for (int i = 0; i < Shape::jobs; ++i) {
      ptx::init_barrier(&posted_[i], 32);
      ptx::init_barrier(&finished_[i], working_threads);
    }
    ptx::init_barrier(&wanted_, 1);
  }

  MOEJIT_DEVICE void schedule(const Params& params) {
    const int row_tiles = params.scratch.queue->tiles;
    const int lane = lane_index();
    Position position;
    Position previous;
    int* unreported = nullptr;
    for (int parity = 1;; parity ^= 1) {
      ptx::wait_for_phase(&wanted_, parity);
      const int ticket = lane == 0 ? ptx::atomic_add(&params.scratch.queue->next_ticket, 1) : 0;
      const Job job = job_for(params, ptx::shuffle(ticket, 0), row_tiles);
      SortedRow rows[ceil_div(Shape::tokens, 32)] = {};
      MOEJIT_UNROLL
      for (int line = 0; line < Shape::tokens; line += 32) {
        if (line + lane < job.tile.rows) rows[line / 32] = sorted_row<Layer>(params, job.tile.first_row + line + lane);
      }

      ptx::wait_for_phase(&finished_[position.index], position.parity ^ 1);
      if (lane == 0) jobs_[position.index] = job;
      MOEJIT_UNROLL
      for (int line = 0; line < Shape::tokens; line += 32) {
        if (line + lane < Shape::tokens) rows_[position.index][line + lane] = rows[line / 32];
      }
      ptx::arrive(&posted_[position.index]);

      // A release stalls until the stores before it have landed, so this warp makes it for the ones that multiply.
      if (unreported != nullptr) {
        ptx::wait_for_phase(&finished_[previous.index], previous.parity);
        if (lane == 0) ptx::increment_release(unreported);
      }
      if (job.kind == JobKind::stop) return;
      unreported = down_tiles > 0 && job.kind == JobKind::up
                       ? &params.scratch.tiles[job.position.row_tile].finished_up_tiles
                       : nullptr;
      previous = position;
      position.advance();
    }
  }

  /// Calls `work(job, position)` for every job of this block, in order.
  template <class Work>
  MOEJIT_DEVICE void for_each(Work work) {
    for (Position position;; position.advance()) {
      ptx::wait_for_phase(&posted_[position.index], position.parity);
      const Job job = jobs_[position.index];
      if (job.kind == JobKind::stop) return;
      work(job, position);
      ptx::arrive(&finished_[position.index]);
    }
  }

  [[nodiscard]] MOEJIT_DEVICE const SortedRow* rows(Position position) const { return rows_[position.index]; }

  /// One thread calls this once in each job, as late as it can without starving the block.
  MOEJIT_DEVICE void ask_for_next() { ptx::arrive(&wanted_); }

  static MOEJIT_DEVICE void wait_for_activations(const Params& params, const Job& job) {
    ptx::wait_for_count(&params.scratch.tiles[job.position.row_tile].finished_up_tiles, up_tiles);
  }

 private:
  /// All the up tiles come first, so that a down tile seldom has to wait for its rows.
  static MOEJIT_DEVICE Job job_for(const Params& params, int ticket, int row_tiles) {
    if (ticket >= row_tiles * (up_tiles + down_tiles)) return {{}, JobKind::stop, {}};
    const bool up = down_tiles == 0 || ticket < row_tiles * up_tiles;
    const int index = up ? ticket : ticket - row_tiles * up_tiles;
    const TilePosition position = tile_position<12>(index, row_tiles, up ? up_tiles : down_tiles);
    return {params.scratch.tiles[position.row_tile], up ? JobKind::up : JobKind::down, position};
  }

  Job jobs_[Shape::jobs];
  SortedRow rows_[Shape::jobs][Shape::tokens];
  ptx::Barrier posted_[Shape::jobs];
  ptx::Barrier finished_[Shape::jobs];
  ptx::Barrier wanted_;
};

}  // namespace moejit::device
