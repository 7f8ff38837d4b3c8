// Both GEMMs in one persistent kernel for Hopper, so the stream of weights never pauses between them.
// The first warpgroup feeds the others: one warp draws jobs, one fetches weights by TMA, and the others fetch token
// rows: by TMA where they are in expert order, else by cp.async, since TMA cannot gather. Each other warpgroup
// multiplies 128 weight rows by all of the tile's tokens.
#pragma once

#include "parts/quantize.hpp"
#include "parts/wgmma_forms.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class WgmmaLayer {
 public:
  static MOEJIT_DEVICE void run(const Params& params, const TensorMaps& maps) {
    Shared& shared = shared_as<Shared, Shape::shared_bytes>();
    if (ptx::thread_index() == 0) {
      for (int stage = 0; stage < Shape::stages; ++stage) {
        ptx::init_barrier(&shared.full[stage], (quantizes || foreign ? 1 : 0) + weight_threads + token_threads);
        ptx::init_barrier(&shared.empty[stage], multiplying_warps);
      }
      ptx::init_barrier(&shared.activations_stored, multiplying_warps);
      shared.queue.init(32 * multiplying_warps + token_threads + weight_threads);
      ptx::fence_async_proxy();
    }
    if (ptx::thread_index() == 32) {
      ptx::prefetch_map(&maps.maps[TensorMaps::gate_up]);
      if (!gathers) ptx::prefetch_map(&maps.maps[TensorMaps::sorted_input]);
    }
    warm_parameters(params);
    warm_l2(params.args);
    ptx::sync_block();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    // The shuffle shows the compiler that a warp takes one branch as a whole.
    const int warp = ptx::shuffle(warp_index(), 0);
    const Ring ring{shared.stages, shared.full, shared.empty, {}};
    if (warp < 4) {
      if constexpr (multiplying_warps > 4) ptx::shrink_registers<feeding_registers>();
      if (warp == 0) {
        shared.queue.schedule(params);
      } else if (warp >= 2) {
        if (ptx::thread_index() < 64 + token_threads) fetch_tokens(params, maps, shared.queue, ring);
      } else if (lane_index() < weight_threads) {
        fetch_weights(params.args, maps, shared.queue, ring);
      }
    } else {
      if constexpr (multiplying_warps > 4) ptx::grow_registers<(all_registers - feeding_registers) / 2>();
      multiply_jobs(params, shared, ring, warp - 4);
    }
  }

 private:
  using Up = Gemm<Layer, true>;
  using Down = Gemm<Layer, false>;
  using Queue = JobQueue<Layer, Shape>;
  using Form = decltype(form_of<Layer, Shape>());
  using Stage = typename Form::Stage;
  using Ring = StageRing<Stage, Shape::stages>;
  static constexpr int multiplying_warps = Shape::rows / 32;
  static constexpr bool quantizes = is_bytewise(Layer::weights);
  static constexpr bool gathers = Layer::layout == Layout::tokens && !Shape::copies_input;
  static constexpr bool foreign = Layer::weight_layout != WeightLayout::own;
  static constexpr bool reads_callers_bytes = Layer::quantized_input && !Shape::copies_input;
  static constexpr int weight_threads = foreign ? 32 : 1;
  static constexpr int token_threads = gathers ? 64 : quantizes ? 32 : 1;
  /// Of one thread in each of the three warpgroups.
  static constexpr int all_registers = 3 * (65536 / 384 / Shape::resident_blocks / 8 * 8);
  static constexpr int feeding_registers = Shape::resident_blocks > 1 ? 48
                                           : quantizes                ? 56
                                           : foreign || gathers       ? 72
                                                                      : 40;

  struct Shared {
    Stage stages[Shape::stages];
    Staging staging[multiplying_warps];
    Queue queue;
    ptx::Barrier full[Shape::stages];
    ptx::Barrier empty[Shape::stages];
    ptx::Barrier activations_stored;
  };

  template <class Work>
  static MOEJIT_DEVICE void with_gemm(const Job& job, Work work) {
    if (is_up(job)) {
      work(Up{});
    } else if constexpr (!Layer::gemm_only) {
      work(Down{});
    }
  }

  static MOEJIT_DEVICE bool is_up(const Job& job) { return Layer::gemm_only || job.kind == JobKind::up; }
  static MOEJIT_DEVICE bool is_gated(const Job& job) { return Layer::gated && is_up(job); }
  static MOEJIT_DEVICE int first_column(const Job& job) {
    return job.position.weight_tile * (is_gated(job) ? Shape::rows / 2 : Shape::rows);
  }
  static MOEJIT_DEVICE int steps_of(const Job& job) {
    return is_up(job) ? ceil_div(Up::depth, Shape::depth) : ceil_div(Down::depth, Shape::depth);
  }

  /// Memory would idle while the tokens are routed and sorted, so the first experts' weights are fetched on the chance
  /// that they are chosen.
  static MOEJIT_DEVICE void warm_l2(const Args& args) {
    constexpr int piece = 4096;
    constexpr i64 expert_bytes =
        foreign ? i64{Up::columns} * Up::depth * packing_of<Layer>.code_bits() / 8 : Up::expert_bytes;
    const i64 bytes = smaller<i64>(Layer::local_experts * expert_bytes, args.tokens > 32 ? 12 << 20 : 6 << 20);
    const int offset = (ptx::thread_index() * ptx::block_count() + ptx::block_index()) * piece;
    if (offset + piece <= bytes) ptx::prefetch_run_to_l2(static_cast<const u8*>(args.gate_up) + offset, piece);
  }

  static MOEJIT_DEVICE void fetch_weights(const Args& args, const TensorMaps& maps, Queue& queue, Ring ring) {
    queue.for_each([&](const Job& job, auto /*position*/) {
      WeightOrigin origin;
      with_gemm(job, [&]<class G>(G /*gemm*/) {
        const typename G::Window window = G::window(job.tile.expert);
        origin = {&maps.maps[(window.shared ? TensorMaps::shared_gate_up : TensorMaps::gate_up) + (G::up ? 0 : 1)],
                  window.matrix,
                  window.first_column + first_column(job),
                  window.first_k,
                  G::gated,
                  Layer::transposed && !window.shared,
                  ptx::l2_policy(job.tile.is_only_tile != 0)};
      });
      const int steps = steps_of(job);
      const bool issues = !foreign || lane_index() == 0;
      MOEJIT_NO_UNROLL
      for (int step = 0; step < steps; ++step, ring.position.advance()) {
        if (issues && step == larger(steps - Shape::stages, 0)) queue.ask_for_next();
        auto& weights = ring.wait_until_empty().weights;
        if constexpr (foreign) {
          weights.template copy_terms<32>(args.group_terms, origin.matrix, job.position.weight_tile,
                                          step * Shape::depth, origin.policy);
          ptx::arrive_after_copies(ring.filling());
        }
        if (issues) weights.fetch(origin, step * Shape::depth, ring.filling());
      }
    });
    if constexpr (foreign) finish_copies();
  }

  /// A thread must not exit with copies in flight.
  static MOEJIT_DEVICE void finish_copies() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  static MOEJIT_DEVICE void fetch_tokens(const Params& params, const TensorMaps& maps, Queue& queue, Ring ring) {
    const auto for_each_stage = [&](const Job& job, auto fill) {
      MOEJIT_NO_UNROLL
      for (int step = 0; step < steps_of(job); ++step, ring.position.advance()) fill(ring.wait_until_empty(), step);
    };
    queue.for_each([&](const Job& job, auto position) {
      const bool up = is_up(job);
      const bool issues = ptx::thread_index() == 64;
      if constexpr (gathers) {
        if (up) {
          const auto token_at = [&](int line) {
            return line < job.tile.rows ? token_of<Layer>(queue.rows(position)[line].slot) : -1;
          };
          constexpr int width = Up::depth / (quantizes ? 2 : 1);
          const RowGather<Shape::tokens, 64, token_threads, width, 64 * Shape::slices> gather(
              quantizes && !reads_callers_bytes ? Rows{reinterpret_cast<u16*>(params.scratch.input_bytes), width}
                                                : params.args.input,
              token_at);
          return for_each_stage(job, [&](Stage& stage, int step) {
            MOEJIT_UNROLL
            for (int slice = 0; slice < Shape::slices; ++slice)
              gather.copy(stage.tokens[slice], 64 * (Shape::slices * step + slice));
            if constexpr (quantizes) {
              fetch_scales<Up>(params, job, stage, step, token_at);
              if (issues) ptx::arrive(ring.filling());
            }
            ptx::arrive_after_copies(ring.filling());
          });
        }
      }
      if (!up && (issues || quantizes)) {
        Queue::wait_for_activations(params, job);
        ptx::fence_async_proxy_global();
      }
      const int boxes = Shape::slices * ceil_div(job.tile.rows, Shape::box_rows);
      const TensorMap* map = &maps.maps[up ? TensorMaps::sorted_input : TensorMaps::activations];
      for_each_stage(job, [&](Stage& stage, int step) {
        if (issues) {
          ptx::arrive_expecting(ring.filling(), boxes * int{sizeof(SharedTile<Shape::box_rows, 64>)});
          MOEJIT_NO_UNROLL
          for (int box = 0; box < boxes; ++box) {
            const int slice = box % Shape::slices;
            const int line = box / Shape::slices * Shape::box_rows;
            ptx::copy_box(stage.tokens[slice].at(line, 0), map, 64 * (Shape::slices * step + slice),
                          job.tile.first_row + line, 0, 0, ring.filling(), ptx::l2_policy(false));
          }
        }
        if constexpr (quantizes) {
          const auto row_at = [&](int line) { return line < job.tile.rows ? job.tile.first_row + line : -1; };
          with_gemm(job, [&]<class G>(G /*gemm*/) { fetch_scales<G>(params, job, stage, step, row_at); });
          ptx::arrive_after_copies(ring.filling());
        } else if (!issues) {
          ptx::arrive(ring.filling());
        }
      });
    });
    finish_copies();
  }

  template <class G, class RowAt>
  static MOEJIT_DEVICE void fetch_scales(const Params& params, const Job& job, Stage& stage, int step, RowAt row_at) {
    const int lane = ptx::thread_index() - 64;
    MOEJIT_UNROLL
    for (int first = 0; first < Shape::tokens; first += token_threads) {
      const int row = row_at(first + lane);
      if (row < 0) continue;
      ptx::copy_word_async(stage.token_scale(first + lane),
                           G::up && reads_callers_bytes ? given_scale<G>(params.args, row, step)
                                                        : row_scales<G>(params.scratch, row) + step,
                           true);
    }
    if (G::block_scaled && lane < Shape::rows / 64) {
      const float* scale = G::scale_address(params.args, job.tile.expert, lane % G::halves,
                                            first_column(job) + lane / 2 * 128 / G::halves, step * scale_block);
      ptx::copy_word_async(&stage.block_scales[lane / 2][lane % 2], scale, scale != nullptr);
    }
  }

  static MOEJIT_DEVICE void multiply_jobs(const Params& params, Shared& shared, Ring ring, int warp) {
    float sums[2][Shape::tokens / 2] = {};
    int stored_parity = 0;
    shared.queue.for_each([&](const Job& job, auto position) {
      const int expert = job.tile.expert;
      with_gemm(job, [&]<class G>(G /*gemm*/) { prefetch_column_terms<G>(params.args, job, warp); });
      // The shuffles keep these in uniform registers, and hide a single step, which ptxas would fail to pipeline.
      const Pass pass{warp, ptx::shuffle(steps_of(job), 0), ptx::shuffle(ceil_div(job.tile.rows, 16), 0), is_gated(job),
                      gathers && is_up(job)};
      with_storage<Down>(expert,
                         [&]<class S>(S /*storage*/) { Form::template multiply<S::transposed>(sums, ring, pass); });
      MOEJIT_UNROLL
      for (int i = 0; i < Shape::tokens; ++i) ptx::pin_register(sums[i % 2][i / 2]);

      with_gemm(job, [&]<class G>(G /*gemm*/) {
        const auto store = [&](auto epilogue) {
          with_storage<G>(expert, [&]<class S>(S /*storage*/) {
            epilogue.prepare(params.args, expert, Form::Weights::template column_groups<G, S>(first_column(job), warp));
          });
          epilogue.store(params, sums[0], sums[1], shared.queue.rows(position), job.tile.first_row, job.tile.rows,
                         shared.staging[warp]);
        };
        if constexpr (Storage<G, Layer::transposed>::mixed) {
          if (!is_shared_slice<Layer>(expert)) return store(Epilogue<G, true>{});
        }
        store(Epilogue<G, false>{});
      });
      if (quantizes && !Layer::gemm_only && is_up(job)) {
        arrive_as_warp(&shared.activations_stored);
        ptx::wait_for_phase(&shared.activations_stored, stored_parity);
        stored_parity ^= 1;
        if constexpr (quantizes && !Layer::gemm_only) quantize_activations(params, job, warp);
      }
    });
  }

  /// The sums leave no registers to hold a bias or a scale through the main loop, so they wait in L2.
  template <class G>
  static MOEJIT_DEVICE void prefetch_column_terms(const Args& args, const Job& job, int warp) {
    const int half = lane_index() % G::halves;
    const int column = first_column(job) + 32 / G::halves * warp;
    if (G::has_bias(job.tile.expert, column)) ptx::prefetch_to_l2(G::bias_address(args, job.tile.expert, half, column));
    if constexpr (G::row_scaled) {
      if (const float* scale = G::scale_address(args, job.tile.expert, half, column, 0)) ptx::prefetch_to_l2(scale);
    }
  }

  /// A scale's 128 columns came from several warps, so they are read back from L2, by rows.
  static MOEJIT_DEVICE void quantize_activations(const Params& params, const Job& job, int warp) {
    constexpr int chunks = Shape::rows / Up::halves / 8;
    constexpr int rows_at_once = 32 * multiplying_warps / chunks;
    constexpr int in_flight = smaller(4, ceil_div(Shape::tokens, rows_at_once));
    static_assert(chunks % 16 == 0);
    const int column = first_column(job) + lane_index() % chunks * 8;
    const int first_line = (32 * warp + lane_index()) / chunks;
    MOEJIT_NO_UNROLL
    for (int done = 0; done < job.tile.rows; done += in_flight * rows_at_once) {
      const auto exists = [&](int i) {
        return done + i * rows_at_once + first_line < job.tile.rows && column < Up::columns;
      };
      const auto row = [&](int i) { return i64{job.tile.first_row} + done + i * rows_at_once + first_line; };
      Chunk loaded[in_flight] = {};
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        if (exists(i))
          loaded[i] = *reinterpret_cast<const Chunk*>(params.scratch.activations + row(i) * Up::columns + column);
      }
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const Quantized value = quantize<Down>(params.args, loaded[i]);
        if (exists(i))
          store_quantized<Down>(params.scratch, params.scratch.activation_bytes + row(i) * Up::columns, row(i), column,
                                value);
      }
    }
  }
};

template <class Layer, class Shape>
MOEJIT_DEVICE void wgmma(const Params& params, const TensorMaps& maps) {
  WgmmaLayer<Layer, Shape>::run(params, maps);
}

}  // namespace moejit::device
