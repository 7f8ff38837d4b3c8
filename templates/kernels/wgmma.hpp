// Both GEMMs in one persistent kernel for Hopper, so the stream of weights never pauses between them.
// The first warpgroup feeds the others: one warp draws jobs, one fetches weights by TMA, and the others fetch token
// rows: by TMA where they are in expert order, else by cp.async, since TMA cannot gather. Each other warpgroup
// multiplies 128 weight rows by all of the tile's tokens.
#pragma once

#include "parts/epilogue.hpp"
#include "parts/job_queue.hpp"
#include "ptx/wgmma.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class WgmmaLayer {
 public:
  static MOEJIT_DEVICE void run(const Params& params, const TensorMaps& maps) {
    Shared& shared = shared_as<Shared, Shape::shared_bytes>();
    if (ptx::thread_index() == 0) {
      for (int stage = 0; stage < Shape::stages; ++stage) {
        ptx::init_barrier(&shared.full[stage], 1 + gather_threads);
        ptx::init_barrier(&shared.empty[stage], 4 * warpgroups);
      }
      shared.queue.init(4 * warpgroups);
      ptx::fence_async_proxy();
    }
    warm_l2(params.args);
    ptx::sync_block();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    // The shuffle shows the compiler that a warp takes one branch as a whole.
    const int warp = ptx::shuffle(warp_index(), 0);
    if (warp < 4) {
      if constexpr (warpgroups > 1) ptx::shrink_registers<72>();
      if (warp == 0) {
        shared.queue.schedule(params);
      } else if (warp >= 2) {
        if (gathers || ptx::thread_index() == 64) fetch_tokens(params, maps, shared);
      } else if (lane_index() == 0) {
        fetch_weights(maps, shared);
      }
    } else {
      if constexpr (warpgroups > 1) ptx::grow_registers<216>();
      multiply_jobs(params, shared, warp - 4);
    }
  }

 private:
  using Up = Gemm<Layer, true>;
  using Down = Gemm<Layer, false>;
  using Queue = JobQueue<Layer, Shape>;
  using StagePosition = RingPosition<Shape::stages>;
  using Sums = float[2][Shape::tokens / 2];
  static constexpr int depth = 64;  // One 128-byte swizzle atom
  static constexpr int warpgroups = Shape::rows / 128;
  static constexpr bool gathers = Layer::layout == Layout::tokens && !Shape::copies_input;
  static constexpr int gather_threads = gathers ? 64 : 1;

  struct Stage {
    SharedTile<64, depth> weights[warpgroups][2];
    SharedTile<Shape::tokens, depth> tokens;
  };
  struct Shared {
    Stage ring[Shape::stages];
    Staging staging[4 * warpgroups];
    Queue queue;
    ptx::Barrier full[Shape::stages];
    ptx::Barrier empty[Shape::stages];
  };

  template <class Work>
  static MOEJIT_DEVICE void with_gemm(const Job& job, Work work) {
    if (job.kind == JobKind::up) {
      work(Up{});
    } else {
      work(Down{});
    }
  }

  /// Memory would idle while the tokens are routed and sorted, so the first experts' weights are fetched on the chance
  /// that they are chosen.
  static MOEJIT_DEVICE void warm_l2(const Args& args) {
    constexpr i64 all_bytes = i64{2} * Layer::local_experts * Up::halves * Up::columns * Up::depth;
    constexpr int piece = 4096;
    const int pieces = static_cast<int>(smaller<i64>(all_bytes, args.tokens > 32 ? 12 << 20 : 6 << 20) / piece);
    const int index = ptx::thread_index() * ptx::block_count() + ptx::block_index();
    if (index < pieces) ptx::prefetch_run_to_l2(args.gate_up + index * (piece / 2), piece);
  }

  static MOEJIT_DEVICE int steps_of(const Job& job) {
    return job.kind == JobKind::up ? ceil_div(Up::depth, depth) : ceil_div(Down::depth, depth);
  }

  static MOEJIT_DEVICE void fetch_weights(const TensorMaps& maps, Shared& shared) {
    StagePosition stage;
    shared.queue.for_each([&](const Job& job, auto /*position*/) {
      const bool up = job.kind == JobKind::up;
      const bool is_shared = is_shared_slice<Layer>(job.tile.expert);
      const bool transposed = Layer::transposed && !is_shared;
      const bool parted = up && (transposed ? Storage<Up, true>::parted : Storage<Up, false>::parted);
      const int slice_start = is_shared ? (job.tile.expert - Layer::local_experts) * Layer::intermediate : 0;
      const int first_column = job.position.weight_tile * Shape::rows / (parted ? 2 : 1) + (up ? slice_start : 0);
      const TensorMap* map = &maps.maps[(is_shared ? TensorMaps::shared_gate_up : TensorMaps::gate_up) + (up ? 0 : 1)];
      const u64 policy = ptx::l2_policy(job.tile.is_only_tile != 0);
      const int steps = steps_of(job);
      for (int step = 0; step < steps; ++step, stage.advance()) {
        if (step == larger(steps - Shape::stages, 0)) shared.queue.ask_for_next();
        ptx::wait_for_phase(&shared.empty[stage.index], stage.parity ^ 1);
        ptx::arrive_expecting(&shared.full[stage.index], sizeof(Stage::weights));
        const int k = step * depth + (up ? 0 : slice_start);
        MOEJIT_UNROLL
        for (int block = 0; block < 2 * warpgroups; ++block) {
          const int column = first_column + 64 * (parted ? block / 2 : block);
          ptx::copy_box(&shared.ring[stage.index].weights[block / 2][block % 2], map, transposed ? column : k,
                        transposed ? k : column, parted ? block % 2 : 0, is_shared ? 0 : job.tile.expert,
                        &shared.full[stage.index], policy);
        }
      }
    });
  }

  static MOEJIT_DEVICE void fetch_tokens(const Params& params, const TensorMaps& maps, Shared& shared) {
    StagePosition stage;
    const auto for_each_stage = [&](const Job& job, auto fill) {
      MOEJIT_NO_UNROLL
      for (int step = 0; step < steps_of(job); ++step, stage.advance()) {
        ptx::wait_for_phase(&shared.empty[stage.index], stage.parity ^ 1);
        fill(shared.ring[stage.index].tokens, step * depth, &shared.full[stage.index]);
      }
    };
    shared.queue.for_each([&](const Job& job, auto position) {
      const bool up = job.kind == JobKind::up;
      if (gathers && up) {
        const RowGather<Layer, Shape::tokens, depth, larger(gather_threads, 32)> gather(params, true, [&](int line) {
          return line < job.tile.rows ? token_of<Layer>(shared.queue.rows(position)[line].slot) : -1;
        });
        return for_each_stage(job, [&](auto& tile, int k, ptx::Barrier* full) {
          gather.copy(tile, k);
          ptx::arrive_after_copies(full);
        });
      }
      const bool issues = ptx::thread_index() % gather_threads == 0;
      if (issues && !up) {
        Queue::wait_for_activations(params, job);
        ptx::fence_async_proxy_global();
      }
      const int boxes = issues ? ceil_div(job.tile.rows, 16) : 0;
      const TensorMap* map = &maps.maps[up ? TensorMaps::sorted_input : TensorMaps::activations];
      for_each_stage(job, [&](auto& tile, int k, ptx::Barrier* full) {
        if (!issues) return ptx::arrive(full);
        ptx::arrive_expecting(full, boxes * int{sizeof(SharedTile<16, depth>)});
        MOEJIT_NO_UNROLL
        for (int box = 0; box < boxes; ++box) {
          ptx::copy_box(tile.at(16 * box, 0), map, k, job.tile.first_row + 16 * box, 0, 0, full, ptx::l2_policy(false));
        }
      });
    });
    // A thread must not exit with copies in flight.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  static MOEJIT_DEVICE void multiply_jobs(const Params& params, Shared& shared, int warp) {
    StagePosition stage;
    Sums sums = {};
    shared.queue.for_each([&](const Job& job, auto position) {
      prefetch_bias(params, job, warp);
      with_storage<Down>(job.tile.expert, [&](auto storage) {
        multiply<decltype(storage)::transposed>(sums, shared, stage, job, warp / 4);
      });
      MOEJIT_UNROLL
      for (int i = 0; i < Shape::tokens; ++i) ptx::pin_register(sums[i % 2][i / 2]);
      with_gemm(job, [&]<class G>(G /*gemm*/) {
        const auto store = [&](auto epilogue) {
          with_storage<G>(job.tile.expert, [&]<class S>(S /*storage*/) {
            epilogue.prepare(params.args, job.tile.expert, column_groups<G, S>(job.position.weight_tile, warp));
          });
          epilogue.store(params, sums[0], sums[1], shared.queue.rows(position), job.tile.first_row, job.tile.rows,
                         shared.staging[warp]);
        };
        if constexpr (Storage<G, Layer::transposed>::mixed) {
          if (!is_shared_slice<Layer>(job.tile.expert)) return store(Epilogue<G, true>{});
        }
        store(Epilogue<G, false>{});
      });
      shared.queue.finish(position);
    });
  }

  /// The sums leave no registers to hold a bias through the main loop, so it waits in L2.
  static MOEJIT_DEVICE void prefetch_bias(const Params& params, const Job& job, int warp) {
    with_gemm(job, [&]<class G>(G /*gemm*/) {
      const int column = job.position.weight_tile * Shape::rows / G::halves + 32 / G::halves * warp;
      if (G::has_bias(job.tile.expert, column)) {
        ptx::prefetch_to_l2(G::bias_address(params.args, job.tile.expert, lane_index() % G::halves, column));
      }
    });
  }

  /// Each of a warpgroup's two wgmma calls covers 64 weight rows, 16 for each warp. Plain rows along K are dealt to the
  /// two calls 8 at a time instead, which gives a warp 32 adjacent columns and so whole 64-byte stores.
  template <class G, class S>
  static MOEJIT_DEVICE ColumnGroups column_groups(int weight_tile, int warp) {
    const int first = (weight_tile * Shape::rows + warp / 4 * 128) / G::halves;
    if constexpr (S::parted) return {first + warp % 4 * 16, 0, 8};
    if constexpr (S::transposed) return {first + warp % 4 * 16 / G::halves, 64 / G::halves, 8};
    return {first + warp % 4 * 32, 8, 16};
  }

  /// A matrix with the 128-byte swizzle, whose groups of 8 lines lie `group_stride` bytes apart.
  static MOEJIT_DEVICE u64 descriptor(u32 address, u32 group_stride) {
    return u64{group_stride / 16 | 1U << 30} << 32 | address / 16 % (1U << 14);
  }

  template <bool Transposed>
  static MOEJIT_DEVICE void multiply(Sums& sums, Shared& shared, StagePosition& stage, const Job& job, int warpgroup) {
    const bool up = job.kind == JobKind::up;
    const bool dealt = !Transposed && !(up && Layer::gated);
    const u32 group_stride = dealt ? 2048 : 1024;
    // The shuffles keep these in uniform registers, and hide a single step, which ptxas would fail to pipeline.
    const int steps = ptx::shuffle(steps_of(job), 0);
    const int units = ptx::shuffle(ceil_div(job.tile.rows, 16), 0);
    const auto release = [&](int index) {
      if (lane_index() == 0) ptx::arrive(&shared.empty[index]);
    };
    int previous = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < steps; ++step, stage.advance()) {
      const u32 weights = ptx::shared_address(shared.ring[stage.index].weights[warpgroup]);
      const ptx::StageDescriptors operands{
          {descriptor(weights, group_stride), descriptor(weights + (dealt ? 1024 : 8192), group_stride)},
          descriptor(ptx::shared_address(&shared.ring[stage.index].tokens), 1024)};
      ptx::wait_for_phase(&shared.full[stage.index], stage.parity);
      if (gathers && up) ptx::fence_async_proxy();  // cp.async wrote the tokens through the generic proxy
      ptx::Wgmma<Layer::dtype, Shape::tokens>::template start<Transposed>(sums[0], sums[1], operands, step > 0, units);
      ptx::wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = stage.index;
    }
    ptx::wgmma_wait<0>();
    release(previous);
  }
};

template <class Layer, class Shape>
MOEJIT_DEVICE void wgmma(const Params& params, const TensorMaps& maps) {
  WgmmaLayer<Layer, Shape>::run(params, maps);
}

}  // namespace moejit::device
