// Both GEMMs in one persistent kernel for Hopper, so the stream of weights never pauses between them.
// The first warpgroup feeds the others: one warp draws jobs, one fetches weights by TMA, and the others fetch token
// rows and store results. Each other warpgroup multiplies 128 weight rows by all of the tile's tokens, and at the end
// helps with the sum.
#pragma once

#include "parts/byte_epilogue.hpp"
#include "parts/output_stages.hpp"
#include "parts/token_feed.hpp"
#include "parts/token_sum.hpp"
#include "parts/weight_feed.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class WgmmaLayer {
 public:
  static MOEJIT_DEVICE void run(const Params& params, const TensorMaps& maps) {
    if constexpr (!quantizes) ptx::WgmmaSums<Shape::tokens>::declare();
    Shared& shared = shared_as<Shared, Shape::shared_bytes>();
    if (ptx::thread_index() == 0) {
      for (int stage = 0; stage < Shape::stages; ++stage) {
        ptx::init_barrier(&shared.full[stage], Weights::arrivals + Tokens::arrivals);
        ptx::init_barrier(&shared.empty[stage], Shape::blocks_per_ticket * multiplying_warps);
      }
      if constexpr (quantizes) {
        for (HalfMaxima& maxima : shared.maxima) maxima.init();
      }
      shared.outputs.init();
      shared.queue.init(Shape::threads - 32);
      ptx::fence_async_proxy();
    }
    if (ptx::thread_index() == 32) {
      ptx::prefetch_map(&maps.maps[TensorMaps::gate_up]);
      if (!gathers) ptx::prefetch_map(&maps.maps[TensorMaps::sorted_input]);
    }
    warm_parameters(params);
    Weights::warm_l2(params.args);
    paired ? ptx::sync_pair() : ptx::sync_block();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    // The shuffle shows the compiler that a warp takes one branch as a whole.
    const int warp = ptx::shuffle(warp_index(), 0);
    const Ring ring{shared.stages, shared.full, shared.empty, {}};
    if (warp < 4) {
      if constexpr (multiplying_warps > 4) ptx::shrink_registers<feeding_registers>();
      if (warp == 0) {
        shared.queue.schedule(params);
      } else if (warp == 1) {
        Weights::run(params.args, maps, shared.queue, ring, Outputs::count);
      } else {
        fetch_tokens_or_store(params, maps, shared, ring, warp == 3);
        if (warp == 3) leave_pair();
      }
    } else {
      if constexpr (multiplying_warps > 4) ptx::grow_registers<multiplying_registers>();
      multiply_jobs(params, shared, ring, warp - 4);
      leave_pair();
      if constexpr (Queue::sums) {
        sum_tokens<Layer, SlotsOf<Layer, Shape>, Shape::rows, sums_in_flight>(
            params, ptx::thread_index() - 128, [&] { shared.queue.wait_for_all_down_tiles(); });
      }
    }
  }

 private:
  using Up = Gemm<Layer, true>;
  using Down = Gemm<Layer, false>;
  using Queue = JobQueue<Layer, Shape>;
  using Weights = WeightFeed<Layer, Shape>;
  using Tokens = TokenFeed<Layer, Shape>;
  using Form = decltype(form_of<Layer, Shape>());
  using Stage = typename Form::Stage;
  using Sums = typename Form::Sums;
  using Outputs = OutputStages<Layer, Shape, Stage>;
  using Ring = StageRing<Stage, Shape>;
  static constexpr int multiplying_warps = Shape::rows / 32;
  static constexpr bool paired = Shape::blocks_per_ticket == 2;
  static constexpr bool quantizes = Tokens::quantizes;
  static constexpr bool gathers = Tokens::gathers;
  static constexpr bool foreign = Layer::weight_layout != WeightLayout::own;
  /// Of one thread in each of the three warpgroups.
  static constexpr int all_registers = 3 * (65536 / 384 / Shape::resident_blocks / 8 * 8);
  static constexpr int feeding_registers = Shape::resident_blocks > 1         ? 48
                                           : quantizes                        ? 56
                                           : (foreign&& Shape::tokens <= 128) ? 88
                                           : foreign || gathers               ? 72
                                                                              : 40;
  static constexpr int multiplying_registers = (all_registers - feeding_registers) / 2;
  /// So few threads keep memory busy only with many loads each.
  static constexpr int slots_in_flight = Shape::resident_blocks > 1 ? 8 : Shape::rows == 128 ? 27 : 20;
  static constexpr int sums_in_flight = larger(smaller(slots_in_flight / (Layer::slots_per_token + 1), 4), 1);

  struct Shared {
    Stage stages[Shape::stages];
    Staging staging[multiplying_warps];
    OneOf<quantizes, HalfMaxima[4], u8> maxima;
    Outputs outputs;
    Queue queue;
    ptx::Barrier full[Shape::stages];
    ptx::Barrier empty[Shape::stages];
  };

  /// For the warps that release stages: neither block may exit while the other can still arrive on its barriers. A sum
  /// waits for all that anyway.
  static MOEJIT_DEVICE void leave_pair() {
    if constexpr (paired && !Queue::sums) ptx::sync_pair();
  }

  /// Two warps gather. Otherwise the first fetches the tokens alone, and the second `stores` the down tiles.
  static MOEJIT_DEVICE void fetch_tokens_or_store(const Params& params, const TensorMaps& maps, Shared& shared,
                                                  Ring ring, bool stores) {
    Queue& queue = shared.queue;
    const auto fetch_for_up = [&](const Job& job, auto position) {
      if constexpr (gathers) {
        Tokens::gather(params, job, queue.rows(position), ring);
      } else if (stores) {
        ring.skip(Queue::steps_of(job));
      } else {
        Tokens::template copy_boxes<Up>(params, maps, job, ring);
      }
    };
    const auto first_down = queue.for_each(fetch_for_up, {}, JobKind::down);
    if constexpr (!Layer::gemm_only) {
      const auto fetch_for_down = [&](const Job& job, auto /*position*/) {
        Tokens::template copy_boxes<Down>(params, maps, job, ring);
        ring.pass_over(Outputs::count, Tokens::arrivals);
      };
      stores ? shared.outputs.store_all(params, queue, first_down, ring)
             : void(queue.for_each(fetch_for_down, first_down));
    }
    ptx::finish_copies();
  }

  static MOEJIT_DEVICE void multiply_jobs(const Params& params, Shared& shared, Ring ring, int warp) {
    Sums sums = {};
    if constexpr (!quantizes) ptx::WgmmaSums<Shape::tokens>::clear();
    shared.queue.for_each([&](const Job& job, auto position) {
      multiply(params, shared, ring, job, shared.queue.rows(position), sums, warp);
    });
  }

  static MOEJIT_DEVICE void multiply(const Params& params, Shared& shared, Ring& ring, const Job& job,
                                     const SortedRow* rows, Sums& sums, int warp) {
    const int expert = job.tile.expert;
    Queue::with_gemm(job, [&]<class G>(G /*gemm*/) { prefetch_column_terms<G>(params.args, job, warp); });
    // The shuffles keep these in uniform registers, and hide a single step, which ptxas would fail to pipeline.
    const Pass pass{warp,
                    ptx::shuffle(Queue::steps_of(job), 0),
                    ptx::shuffle(larger(ceil_div(job.tile.rows, 16), paired ? 1 : 0), 0),
                    Queue::is_gated(job),
                    Layer::transposed && !is_shared_slice<Layer>(ptx::shuffle(expert, 0)),
                    gathers && Queue::is_up(job)};
    Form::multiply(sums, ring, pass);

    Queue::with_gemm(job, [&]<class G>(G /*gemm*/) {
      if constexpr (quantizes) {
        store_byte_products<G>(params, shared, ring, job, rows, sums, warp);
      } else {
        if constexpr (Storage<G, Layer::transposed>::mixed) {
          if (!is_shared_slice<Layer>(expert)) return store<G, true>(params, shared, ring, job, rows, sums, warp);
        }
        store<G, false>(params, shared, ring, job, rows, sums, warp);
      }
    });
  }

  template <class G, bool Mixed>
  static MOEJIT_DEVICE void store(const Params& params, Shared& shared, Ring& ring, const Job& job,
                                  const SortedRow* rows, const Sums& sums, int warp) {
    const int expert = job.tile.expert;
    const int column = Queue::first_column(job);
    Epilogue<G, Mixed> epilogue;
    with_storage<G>(expert, [&]<class S>(S /*storage*/) {
      epilogue.prepare(params.args, expert, Form::Weights::template column_groups<G, S>(column, warp));
    });
    if constexpr (G::up) {
      epilogue.store(params, sums[0], sums[1], rows, job.tile.first_row, job.tile.rows, shared.staging[warp]);
    } else {
      shared.outputs.write(ring, [&](auto& tile, int first, int end) {
        epilogue.fill(tile, first, end, column, sums, rows, job.tile.rows);
      });
    }
  }

  template <class G>
  static MOEJIT_DEVICE void store_byte_products(const Params& params, Shared& shared, Ring& ring, const Job& job,
                                                const SortedRow* rows, const Sums& sums, int warp) {
    const ByteEpilogue<G, Form::blocks> epilogue(params.args, job.tile, rows, Queue::first_column(job), warp);
    if constexpr (Layer::gemm_only) {
      epilogue.store(params, sums, shared.staging[warp]);
    } else if constexpr (G::up) {
      epilogue.store_quantized(params, sums, shared.staging[warp], shared.maxima[warp % 4]);
    } else {
      static_assert(Form::blocks % Outputs::count == 0, "a stage has whole blocks of 64 tokens");
      shared.outputs.write(ring, [&](auto& tile, int first, int end) {
        epilogue.template fill<Shape::compact>(tile, first, end, sums);
      });
    }
  }

  /// The sums leave no registers to hold a bias or a scale through the main loop, so they wait in L2.
  template <class G>
  static MOEJIT_DEVICE void prefetch_column_terms(const Args& args, const Job& job, int warp) {
    const int half = lane_index() % G::halves;
    const int column = Queue::first_column(job) + 32 / G::halves * warp;
    if (G::has_bias(job.tile.expert, column)) ptx::prefetch_to_l2(G::bias_address(args, job.tile.expert, half, column));
    if constexpr (G::row_scaled) {
      if (const float* scale = G::scale_address(args, job.tile.expert, half, column, 0)) ptx::prefetch_to_l2(scale);
    }
  }
};

template <class Layer, class Shape>
MOEJIT_DEVICE void wgmma(const Params& params, const TensorMaps& maps) {
  WgmmaLayer<Layer, Shape>::run(params, maps);
}

}  // namespace moejit::device
