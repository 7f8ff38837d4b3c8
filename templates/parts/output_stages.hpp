// A down tile's way out. An SM stores only about 20 bytes a cycle, which would stop the tensor cores for a third of a
// short tile. So the results take the ring's next stages, and one warp has TMA store them during the next job.
#pragma once

#include "parts/epilogue.hpp"
#include "parts/slot_formats.hpp"
#include "parts/stage_ring.hpp"

namespace moejit::device {

/// Lives in shared memory.
template <class Layer, class Shape, class Stage>
class OutputStages {
  using Down = Gemm<Layer, false>;
  using Queue = JobQueue<Layer, Shape>;
  using Ring = StageRing<Stage, Shape>;
  static constexpr int warps = Shape::rows / 32;
  using Slots = SlotsOf<Layer, Shape>;
  /// Wide lines are padded against bank conflicts.
  static constexpr int line_chunks = Slots::bytes_of(Shape::rows) / sizeof(Chunk) + (Shape::compact ? 0 : 1);
  static constexpr int most_lines = sizeof(Stage) / (line_chunks * sizeof(Chunk)) / 16 * 16;

 public:
  /// Stages that follow each down job's own.
  static constexpr int count = Layer::gemm_only ? 0 : ceil_div(Shape::tokens, most_lines);

  MOEJIT_DEVICE void init() {
    for (ptx::Barrier& barrier : written_) ptx::init_barrier(&barrier, warps);
  }

  /// Called by each multiplying warp. `fill(tile, first, end)` puts its part of those tokens in the tile.
  template <class Fill>
  MOEJIT_DEVICE void write(Ring& ring, Fill fill) {
    MOEJIT_UNROLL
    for (int first = 0; first < count * lines; first += lines, ring.position.advance()) {
      fill(reinterpret_cast<Tile&>(ring.wait_until_full(false)), first, smaller(first + lines, Shape::tokens));
      ptx::fence_async_proxy();
      arrive_as_warp(&written_[ring.position.index]);
    }
  }

  /// Called by the storing warp. It works a job behind, so that the queue does not have to wait for it.
  MOEJIT_DEVICE void store_all(const Params& params, Queue& queue, typename Queue::Position position, Ring& ring) {
    Job previous{};
    int jobs = 0;
    u32 parities = 0;
    MOEJIT_NO_UNROLL
    for (;; position.advance(), ++jobs) {
      const Job job = queue.wait_for_job(position);
      if (jobs > 0) store(params, ring, parities, previous);
      if (job.kind == JobKind::stop) break;
      queue.finish_job(position);
      previous = job;
    }
    ptx::wait_until_runs_are_stored();
    if constexpr (Queue::sums) queue.report_down_tiles(params, jobs);
  }

 private:
  static constexpr int lines = 16 * ceil_div(Shape::tokens / 16, larger(count, 1));

  struct Tile {
    Chunk chunks[lines][line_chunks];
    MOEJIT_DEVICE Chunk* at(u32 line, u32 chunk) { return &chunks[line][chunk]; }
  };

  /// `parities` has a bit for each stage's `written_`.
  MOEJIT_DEVICE void store(const Params& params, Ring& ring, u32& parities, const Job& job) {
    const int first_column = Queue::first_column(job);
    const Rows output = Epilogue<Down, false>::destination(params);
    const int bytes = Slots::bytes_of(smaller(Shape::rows, Down::columns - first_column));
    const u64 policy = keeps_slot_rows_in_l2<Layer> ? ptx::keeping_l2_policy() : ptx::l2_policy(false);
    ring.skip(Queue::steps_of(job));
    MOEJIT_NO_UNROLL
    for (int first = 0; first < count * lines; first += lines, ring.position.advance()) {
      const int index = ring.position.index;
      ptx::wait_for_phase(&written_[index], static_cast<int>(parities >> index & 1));
      parities ^= 1U << index;
      if (ptx::elect_one()) {
        Tile& tile = reinterpret_cast<Tile&>(ring.stages[index]);
        u16* row = output.data + (job.tile.first_row + first) * output.stride + Slots::bytes_of(first_column) / 2;
        MOEJIT_UNROLL_BY(4)
        for (int line = 0; line < smaller(lines, job.tile.rows - first); ++line) {
          ptx::store_run(ptx::advanced(row, line, 2 * output.stride), tile.at(line, 0), bytes, policy);
        }
        ptx::wait_until_runs_are_read();
      }
      ring.release(index, warps);
    }
  }

  ptx::Barrier written_[Shape::stages];
};

}  // namespace moejit::device
