// How the persistent kernel's blocks share the tiles of both GEMMs.
//
// A block draws a ticket from one counter whenever it is about to run out of work. A down tile needs its rows' up
// tiles, and those always have lower tickets, so they are with blocks that are running: no wait can last. The two
// blocks of a pair take the same tickets, and adjacent row tiles.
#pragma once

#include "parts/gemm.hpp"
#include "ptx/pair.hpp"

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

/// In the order in which every block meets them.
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
  static constexpr bool sums = Layer::layout == Layout::tokens && !Layer::gemm_only;

  template <class Work>
  static MOEJIT_DEVICE void with_gemm(const Job& job, Work work) {
    if (is_up(job)) {
      work(Gemm<Layer, true>{});
    } else if constexpr (!Layer::gemm_only) {
      work(Gemm<Layer, false>{});
    }
  }

  static MOEJIT_DEVICE bool is_up(const Job& job) { return Layer::gemm_only || job.kind == JobKind::up; }
  static MOEJIT_DEVICE bool is_gated(const Job& job) { return Layer::gated && is_up(job); }
  static MOEJIT_DEVICE int first_column(const Job& job) {
    return job.position.weight_tile * (is_gated(job) ? Shape::rows / 2 : Shape::rows);
  }
  static MOEJIT_DEVICE int steps_of(const Job& job) {
    return is_up(job) ? ceil_div(Layer::hidden, Shape::depth) : ceil_div(Layer::intermediate, Shape::depth);
  }

  MOEJIT_DEVICE void init(int working_threads) {
    for (int i = 0; i < Shape::jobs; ++i) {
      ptx::init_barrier(&posted_[i], 32);
      ptx::init_barrier(&finished_[i], working_threads);
    }
    ptx::init_barrier(&wanted_, Shape::blocks_per_ticket);
    ptx::init_barrier(&all_finished_, 1);
    if constexpr (paired) ptx::init_barrier(&mailed_, 1);
  }

  MOEJIT_DEVICE void schedule(const Params& params) {
    const int row_tiles = params.scratch.queue->tiles / Shape::blocks_per_ticket;
    const int lane = lane_index();
    Position position;
    Position previous;
    int* unreported = nullptr;
    for (int parity = 0;; parity ^= 1) {
      const Job job = job_for(params, draw_ticket(params, parity), row_tiles);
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
        if (lane == 0) ptx::add_release(unreported, 1);
      }
      if (job.kind == JobKind::stop) return;
      unreported = down_tiles > 0 && job.kind == JobKind::up
                       ? &params.scratch.tiles[job.position.row_tile].finished_up_tiles
                       : nullptr;
      previous = position;
      position.advance();
    }
  }

  /// Calls `work(job, position)` for this block's jobs in order, up to the first of that kind, whose place it returns.
  template <class Work>
  MOEJIT_DEVICE Position for_each(Work work, Position position = {}, JobKind until = JobKind::stop) {
    for (;; position.advance()) {
      const Job job = wait_for_job(position);
      if (job.kind >= until) return position;
      work(job, position);
      finish_job(position);
    }
  }

  MOEJIT_DEVICE Job wait_for_job(Position position) {
    ptx::wait_for_phase(&posted_[position.index], position.parity);
    return jobs_[position.index];
  }
  MOEJIT_DEVICE void finish_job(Position position) { ptx::arrive(&finished_[position.index]); }

  [[nodiscard]] MOEJIT_DEVICE const SortedRow* rows(Position position) const { return rows_[position.index]; }

  /// One thread calls this once in each job, as late as it can without starving the block.
  MOEJIT_DEVICE void ask_for_next() { paired ? ptx::arrive_in(0, &wanted_) : ptx::arrive(&wanted_); }

  /// One warp calls this after the last job, once it has stored this block's down tiles. Every ticket has been drawn
  /// by then, so the tiles that are left are with blocks that are running.
  MOEJIT_DEVICE void report_down_tiles(const Params& params, int count) {
    TileQueue& queue = *params.scratch.queue;
    const int all = queue.tiles * down_tiles;
    ptx::sync_warp();
    if (lane_index() == 0) ptx::add_release(&queue.finished_down_tiles, count);
    ptx::wait_for_count(&queue.finished_down_tiles, all);
    arrive_as_warp(&all_finished_);
  }

  MOEJIT_DEVICE void wait_for_all_down_tiles() { ptx::wait_for_phase(&all_finished_, 0); }

  static MOEJIT_DEVICE void wait_for_activations(const Params& params, const Job& job) {
    ptx::wait_for_count(&params.scratch.tiles[job.position.row_tile].finished_up_tiles, up_tiles);
  }

 private:
  static constexpr bool paired = Shape::blocks_per_ticket == 2;
  /// Where the running blocks cover several rows of tiles anyway, they go row by row, and so through memory in order.
  static constexpr int band = larger(up_tiles, down_tiles) <= 32 ? 1 : 12 / Shape::blocks_per_ticket;

  /// The first block of a pair draws for both. The whole warp waits, since a lone lane would spin instead of sleeping.
  MOEJIT_DEVICE int draw_ticket(const Params& params, int parity) {
    if (paired && ptx::rank_in_pair() == 1) {
      if (lane_index() == 0) ptx::arrive_expecting(&mailed_, sizeof mail_);
      return ptx::receive(&mail_, &mailed_, parity);
    }
    ptx::wait_for_phase(&wanted_, parity ^ 1);
    const int ticket = lane_index() == 0 ? ptx::atomic_add(&params.scratch.queue->next_ticket, 1) : 0;
    if (paired && lane_index() == 0) ptx::send_to(1, &mail_, ticket, &mailed_);
    return ptx::shuffle(ticket, 0);
  }

  /// All the up tiles come first, so that a down tile seldom has to wait for its rows.
  static MOEJIT_DEVICE Job job_for(const Params& params, int ticket, int row_tiles) {
    if (ticket >= row_tiles * (up_tiles + down_tiles)) return {{}, JobKind::stop, {}};
    const bool up = down_tiles == 0 || ticket < row_tiles * up_tiles;
    const int index = up ? ticket : ticket - row_tiles * up_tiles;
    TilePosition position = tile_position<band>(index, row_tiles, up ? up_tiles : down_tiles);
    if constexpr (paired) position.row_tile = 2 * position.row_tile + static_cast<int>(ptx::rank_in_pair());
    return {params.scratch.tiles[position.row_tile], up ? JobKind::up : JobKind::down, position};
  }

  Job jobs_[Shape::jobs];
  SortedRow rows_[Shape::jobs][Shape::tokens];
  ptx::Barrier posted_[Shape::jobs];
  ptx::Barrier finished_[Shape::jobs];
  ptx::Barrier wanted_;
  ptx::Barrier all_finished_;
  ptx::Barrier mailed_;
  int mail_;
};

}  // namespace moejit::device
