// How the persistent kernel's token rows, and their scales, reach its stages: by TMA where the rows are in expert
// order, and else by cp.async, since TMA cannot gather.
//
// While the tensor cores are busy, a scheduler issues only one other instruction in four cycles, and any more delay
// them. So addresses are worked out once for each job, and a step is little but its copies.
#pragma once

#include "parts/job_queue.hpp"
#include "parts/quantize.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class TokenFeed {
 public:
  static constexpr bool quantizes = is_bytewise(Layer::weights);
  static constexpr bool gathers = Layer::layout == Layout::tokens && !Shape::copies_input;
  /// On a stage's `full` barrier.
  static constexpr int arrivals = gathers ? 64 : 32;

  /// For the third and fourth warps. Eight threads copy each line of 128 bytes.
  template <class Ring>
  static MOEJIT_DEVICE void gather(const Params& params, const Job& job, const SortedRow* rows, Ring& ring) {
    constexpr int width = Up::depth / (quantizes ? 2 : 1);
    constexpr int stage_width = 64 * Shape::slices;
    constexpr int steps = ceil_div(width, stage_width);
    // Unrolling spares instructions, which only decoding and scaling are short of, and costs compile time.
    constexpr int unrolled_steps = Layer::weights == WeightFormat::native ? 1 : smaller(4 / Shape::slices, steps);
    constexpr int count = Shape::tokens / 8;
    // Predicates are few, so several lines share one. Those that do not exist repeat the last row.
    constexpr int sharing = ceil_div(count, 4);

    const Rows source = quantizes && !reads_callers_bytes
                            ? Rows{reinterpret_cast<u16*>(params.scratch.input_bytes), width}
                        : Shape::permutes_k ? Rows{params.scratch.slot_rows, width}
                                            : params.args.input;
    const auto token_at = [&](int line) { return token_of<Layer>(rows[line].slot); };
    const int mine = static_cast<int>(warp_index() % 2 * 32 + fresh_lane_index());
    const int first_line = mine / 8;
    const int first_k = mine % 8 * 8;
    const int lines_left = job.tile.rows - first_line;
    const u16* sources[count];
    MOEJIT_UNROLL
    for (int i = 0; i < count; ++i) {
      const auto token = static_cast<u32>(token_at(nearest_line(job, 8 * i + first_line)));
      sources[i] = ptx::advanced(source.data + first_k, token, 2 * static_cast<u32>(source.stride));
    }
    Scales<64> scales;
    if constexpr (quantizes) scales.template find<Up>(params, job, token_at);

    MOEJIT_NO_UNROLL
    for (int first_step = 0; first_step < steps; first_step += unrolled_steps) {
      MOEJIT_UNROLL
      for (const u16*& pointer : sources)
        pointer = ptx::advanced(pointer, smaller(first_step, unrolled_steps), 2 * stage_width);
      MOEJIT_UNROLL
      for (int step = 0; step < unrolled_steps; ++step, ring.position.advance()) {
        if (steps % unrolled_steps != 0 && first_step + step == steps) return;
        auto& stage = ring.wait_until_empty();
        MOEJIT_UNROLL
        for (int i = 0; i < Shape::slices * count; ++i) {
          const int slice = i / count;
          const int k = step * stage_width + 64 * slice;
          const bool inside = width % stage_width == 0 || first_step * stage_width + k + first_k < width;
          const bool exists = 8 * (i % count / sharing * sharing) < lines_left;
          ptx::copy_row_async<true>(stage.tokens[0].at(first_line, first_k / 8), 1024 * i, sources[i % count] + k,
                                    exists, inside);
        }
        if constexpr (quantizes) scales.copy(stage, first_step + step);
        ptx::arrive_after_copies(ring.filling());
      }
    }
  }

  /// For the third warp.
  template <class G, class Ring>
  static MOEJIT_DEVICE void copy_boxes(const Params& params, const TensorMaps& maps, const Job& job, Ring& ring) {
    if constexpr (!G::up) {
      Jobs::wait_for_activations(params, job);
      ptx::fence_async_proxy_global();
    }
    constexpr int box_bytes = 128 * Shape::box_rows;
    const int boxes = Shape::slices * ceil_div(job.tile.rows, Shape::box_rows);
    const TensorMap* map = &maps.maps[G::up ? TensorMaps::sorted_input : TensorMaps::activations];
    Scales<32> scales;
    if constexpr (quantizes) scales.template find<G>(params, job, [&](int line) { return job.tile.first_row + line; });
    MOEJIT_NO_UNROLL
    for (int step = 0; step < ceil_div(G::depth, Shape::depth); ++step, ring.position.advance()) {
      auto& stage = ring.wait_until_empty();
      if (ptx::elect_one()) {
        ptx::expect_bytes(ring.filling(), boxes * box_bytes);
        MOEJIT_NO_UNROLL
        for (u32 box = 0; static_cast<int>(box) < boxes; ++box) {
          const int slice = static_cast<int>(box % Shape::slices);
          const int line = static_cast<int>(box / Shape::slices * Shape::box_rows);
          ptx::copy_box(stage.tokens[slice].at(line, 0), map, 64 * (Shape::slices * step + slice),
                        job.tile.first_row + line, 0, 0, ring.filling(), ptx::l2_policy(false));
        }
        if constexpr (arrivals > (quantizes ? 32 : 0)) ptx::arrive(ring.filling(), arrivals - (quantizes ? 32 : 0));
      }
      if constexpr (quantizes) {
        scales.copy(stage, step);
        ptx::arrive_after_copies(ring.filling());
      }
    }
  }

 private:
  using Jobs = JobQueue<Layer, Shape>;
  using Up = Gemm<Layer, true>;
  static constexpr bool reads_callers_bytes = Layer::quantized_input && !Shape::copies_input;

  static MOEJIT_DEVICE int thread() { return ptx::thread_index() - 64; }

  /// The line of the tile whose row stands in for this one.
  static MOEJIT_DEVICE int nearest_line(const Job& job, int line) {
    return smaller(line, larger(job.tile.rows - 1, 0));
  }

  /// One thread's share of the scales of a job's tokens, step by step.
  template <int Threads>
  class Scales {
   public:
    /// `row_at(line)` is a row of the GEMM's input.
    template <class G, class RowAt>
    MOEJIT_DEVICE void find(const Params& params, const Job& job, RowAt row_at) {
      constexpr bool given = G::up && reads_callers_bytes;
      MOEJIT_UNROLL
      for (int i = 0; i < count; ++i) {
        const int row = row_at(nearest_line(job, i * Threads + thread()));
        tokens_[i] = given ? given_scale<G>(params.args, row, 0) : row_scales<G>(params.scratch, row);
      }
      step_bytes_ = given && (Layer::static_scales || !G::block_scaled) ? 0 : sizeof(float);
    }

    template <class Stage>
    MOEJIT_DEVICE void copy(Stage& stage, int step) const {
      MOEJIT_UNROLL
      for (int i = 0; i < count; ++i) {
        if (Shape::tokens % Threads == 0 || i * Threads + thread() < Shape::tokens)
          ptx::copy_word_async(stage.token_scales + thread() + i * Threads,
                               ptx::advanced(tokens_[i], step, step_bytes_), true);
      }
    }

   private:
    static constexpr int count = ceil_div(Shape::tokens, Threads);
    const float* tokens_[count];
    u32 step_bytes_;
  };
};

}  // namespace moejit::device
