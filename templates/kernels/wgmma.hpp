// Both GEMMs in one persistent kernel for Hopper, so the stream of weights never pauses between them.
// The first warpgroup feeds the others: one warp draws jobs, one fetches weights by TMA, and two gather token rows,
// which TMA cannot do. Each other warpgroup multiplies 128 weight rows by all of the tile's tokens.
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
        gather_tokens(params, shared);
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
  static constexpr int gather_threads = 64;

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

  static MOEJIT_DEVICE void gather_tokens(const Params& params, Shared& shared) {
    StagePosition stage;
    shared.queue.for_each([&](const Job& job, auto position) {
      const bool up = job.kind == JobKind::up;
      const RowGather<Layer, Shape::tokens, depth, gather_threads> gather(params, up, [&](int line) {
        const int row = up ? token_of<Layer>(shared.queue.rows(position)[line].slot) : job.tile.first_row + line;
        return line < job.tile.rows ? row : -1;
      });
      if (!up) Queue::wait_for_activations(params, job);
      MOEJIT_NO_UNROLL
      for (int step = 0; step < steps_of(job); ++step, stage.advance()) {
        ptx::wait_for_phase(&shared.empty[stage.index], stage.parity ^ 1);
        gather.copy(shared.ring[stage.index].tokens, step * depth);
        ptx::arrive_after_copies(&shared.full[stage.index]);
      }
    });
    // A thread must not exit with copies in flight.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  static MOEJIT_DEVICE void multiply_jobs(const Params& params, Shared& shared, int warp) {
    StagePosition stage;
    Sums sums = {};
    shared.queue.for_each([&](const Job& job, auto position) {
      const bool gated = job.kind == JobKind::up && Layer::gated;
      prefetch_bias(params, job, warp);
      with_storage<Down>(job.tile.expert, [&](auto storage) {
        constexpr bool transposed = decltype(storage)::transposed;
        const Operands operands = operands_of(shared.ring[0], warp / 4, !transposed && !gated);
        multiply_narrowest<transposed, Shape::tokens>(sums, shared, stage, operands, steps_of(job),
                                                      ptx::shuffle(int{job.tile.rows}, 0));
      });
      MOEJIT_UNROLL
      for (int i = 0; i < Shape::tokens; ++i) ptx::pin_register(sums[i % 2][i / 2]);
      with_gemm(job, [&]<class G>(G /*gemm*/) {
        with_storage<G>(job.tile.expert, [&]<class S>(S /*storage*/) {
          Epilogue<G, S> epilogue;
          epilogue.prepare(params.args, job.tile.expert, column_groups<G, S>(job.position.weight_tile, warp));
          epilogue.store(params, sums[0], sums[1], shared.queue.rows(position), job.tile.first_row, job.tile.rows,
                         shared.staging[warp]);
        });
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

  /// A matrix with the 128-byte swizzle, whose groups of 8 lines lie `group_stride` apart. Both are in 16-byte units.
  static MOEJIT_DEVICE u64 descriptor(u32 start, u32 group_stride) {
    return u64{group_stride | 1U << 30} << 32 | start;
  }
  static MOEJIT_DEVICE u32 start_of(const void* tile) { return ptx::shared_address(tile) / 16 % (1U << 14); }

  /// Where a warpgroup's operands lie in stage 0.
  struct Operands {
    u32 weights[2];
    u32 weight_group_stride;
    u32 tokens;
  };

  static MOEJIT_DEVICE Operands operands_of(Stage& first, int warpgroup, bool dealt) {
    const u32 weights = start_of(first.weights[warpgroup]);
    return {{weights, weights + (dealt ? 64 : 512)}, dealt ? 128U : 64U, start_of(&first.tokens)};
  }

  /// N is part of the instruction, so there is a main loop for each multiple of 16 tokens.
  template <bool Transposed, int N>
  static MOEJIT_DEVICE void multiply_narrowest(Sums& sums, Shared& shared, StagePosition& stage,
                                               const Operands& operands, int steps, int tokens) {
    if constexpr (N > 16) {
      if (tokens <= N - 16) return multiply_narrowest<Transposed, N - 16>(sums, shared, stage, operands, steps, tokens);
    }
    const auto release = [&](int index) {
      if (lane_index() == 0) ptx::arrive(&shared.empty[index]);
    };
    int previous = 0;
    MOEJIT_NO_UNROLL
    for (int step = 0; step < steps; ++step, stage.advance()) {
      const u32 offset = stage.index * u32{sizeof(Stage) / 16};
      ptx::wait_for_phase(&shared.full[stage.index], stage.parity);
      if (Shape::trial & 1) ptx::fence_async_proxy();  // cp.async wrote the tokens through the generic proxy
      ptx::wgmma_fence();
      MOEJIT_UNROLL
      for (u32 k = 0; k < depth / 16; ++k) {
        MOEJIT_UNROLL
        for (u32 block = 0; block < 2; ++block) {
          ptx::Wgmma<Layer::dtype, N>::template start<Transposed>(
              sums[block],
              descriptor(operands.weights[block] + offset + k * (Transposed ? 128 : 2), operands.weight_group_stride),
              descriptor(operands.tokens + offset + 2 * k, 64), step > 0 || k > 0);
        }
      }
      ptx::wgmma_commit();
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
