// Routes the tokens and lists their slots in expert order, cut into row tiles. Each block takes a run of tokens. One
// block does both steps in one launch; several need a launch between the steps, to see each other's counts.
// The order within an expert varies from run to run, and no output depends on it.
#pragma once

#include "parts/router.hpp"
#include "parts/slot_list.hpp"
#include "parts/tile_list.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class Sorter {
 public:
  MOEJIT_DEVICE explicit Sorter(const Params& params)
      : params_(params), shared_(shared_as<Shared, Shape::shared_bytes>()) {
    warm_parameters(params);
    const int run = ceil_div(params.args.tokens, ptx::block_count());
    first_token_ = smaller(ptx::block_index() * run, params.args.tokens);
    end_token_ = smaller(first_token_ + run, params.args.tokens);
    for_each_expert([&](int expert) { shared_.counts[expert] = shared_.earlier[expert] = 0; });
    ptx::sync_block();
  }

  MOEJIT_DEVICE void route() {
    const Args& args = params_.args;
    const int lane = lane_index();
    MOEJIT_NO_UNROLL
    for (int token = first_token_ + warp_index(); token < end_token_; token += Shape::threads / 32) {
      const int slot = token * Layer::slots_per_token + lane;
      TokenRouter<Layer> router(args, token);
      const int id = router.select();
      const float routed_weight = router.weigh(id);
      if (lane < Layer::top_k) {
        count_slot(slot, local_expert<Layer>(args, id), routed_weight);
        report_choice(args, token, id, routed_weight);
      }
      const float weight = shared_weight<Layer>(args, token);
      if (lane < Layer::shared_slices) count_slot(slot + Layer::top_k, Layer::local_experts + lane, weight);
    }
    ptx::sync_block();
  }

  /// A GEMM alone has no router. With `Everybodys`, each block counts every block's entries, which spares a launch.
  template <bool Everybodys>
  MOEJIT_DEVICE void count_listed_slots() {
    const SlotList<Layer, Shape::threads> list(params_.args);
    list.for_each(Everybodys ? 0 : list.first(), Everybodys ? list.size() : list.end(),
                  [&](int entry, int /*slot*/, int expert) {
                    ptx::atomic_add(&shared_.counts[expert], 1);
                    if (Everybodys && entry < list.first()) ptx::atomic_add(&shared_.earlier[expert], 1);
                  });
    ptx::sync_block();
  }

  MOEJIT_DEVICE void take_callers_counts() {
    const Args& args = params_.args;
    const int most = Layer::layout == Layout::batched ? args.batch_rows : args.tokens;
    for_each_expert([&](int expert) { shared_.counts[expert] = smaller(larger(args.counts[expert], 0), most); });
    ptx::sync_block();
  }

  MOEJIT_DEVICE void publish_counts() {
    for_each_expert([&](int expert) {
      params_.scratch.block_counts[ptx::block_index() * experts + expert] = shared_.counts[expert];
    });
  }

  MOEJIT_DEVICE void add_all_blocks_counts() {
    // With fewer experts than threads, several threads share an expert's blocks.
    constexpr int sharers = larger(Shape::threads / experts, 1);
    MOEJIT_NO_UNROLL
    for (int i = ptx::thread_index(); i < sharers * experts; i += Shape::threads) {
      const int expert = i % experts;
      int all = 0;
      int earlier = 0;
      MOEJIT_NO_UNROLL
      for (int first = i / experts; first < ptx::block_count(); first += 16 * sharers) {
        MOEJIT_UNROLL
        for (int j = 0; j < 16; ++j) {
          const int block = first + j * sharers;
          const int count = block < ptx::block_count() ? params_.scratch.block_counts[block * experts + expert] : 0;
          all += count;
          earlier += block < ptx::block_index() ? count : 0;
        }
      }
      ptx::atomic_add(&shared_.counts[expert], all);
      ptx::atomic_add(&shared_.earlier[expert], earlier);
    }
    ptx::sync_block();
  }

  MOEJIT_DEVICE void sort() {
    if (warp_index() == 0) lay_out_experts();
    ptx::sync_block();
    for_each_expert(
        [&](int expert) { shared_.tiles.write(params_, expert, shared_.first_row[expert], shared_.counts[expert]); });
    if constexpr (Layer::layout == Layout::tokens && Layer::gemm_only) {
      place_listed_slots();
    } else if constexpr (Layer::layout == Layout::tokens) {
      const Scratch& scratch = params_.scratch;
      MOEJIT_NO_UNROLL
      for (int slot = first_token_ * Layer::slots_per_token + ptx::thread_index();
           slot < end_token_ * Layer::slots_per_token; slot += Shape::threads) {
        const int expert = scratch.slot_experts[slot];
        const SortedRow ranked = scratch.slot_ranks[slot];
        const int row = expert < 0 ? -1 : shared_.first_row[expert] + shared_.earlier[expert] + ranked.slot;
        if (row >= 0) scratch.rows[row] = {slot, ranked.weight};
        scratch.slot_places[slot] = row;
      }
    }
  }

 private:
  static constexpr int experts = Layer::local_experts + Layer::shared_slices;

  struct Shared {
    int counts[experts];
    int earlier[experts];  // The expert's slots in blocks before this one
    int first_row[experts];
    TileList<experts, Shape::mixes> tiles;
  };

  template <class Work>
  static MOEJIT_DEVICE void for_each_expert(Work work) {
    MOEJIT_NO_UNROLL
    for (int expert = ptx::thread_index(); expert < experts; expert += Shape::threads) work(expert);
  }

  MOEJIT_DEVICE void count_slot(int slot, int expert, float weight) {
    params_.scratch.slot_experts[slot] = expert;
    params_.scratch.slot_ranks[slot] = {expert < 0 ? 0 : ptx::atomic_add(&shared_.counts[expert], 1), weight};
  }

  /// A list may repeat slots, so its rows can run out.
  MOEJIT_DEVICE void place_listed_slots() {
    const Args& args = params_.args;
    const int slots = args.tokens * Layer::top_k;
    const SlotList<Layer, Shape::threads> list(args);
    list.for_each(list.first(), list.end(), [&](int /*entry*/, int slot, int expert) {
      const int row = shared_.first_row[expert] + ptx::atomic_add(&shared_.earlier[expert], 1);
      if (row < slots) params_.scratch.rows[row] = {slot, list.weight_of(slot)};
    });
    if (shared_.first_row[experts - 1] + shared_.counts[experts - 1] == slots) return;
    MOEJIT_NO_UNROLL
    for (int slot = first_token_ * Layer::top_k + warp_index(); slot < end_token_ * Layer::top_k;
         slot += Shape::threads / 32) {
      if (!list.may_skip(slot)) continue;
      auto* row = reinterpret_cast<Chunk*>(args.output.data + slot * args.output.stride);
      MOEJIT_NO_UNROLL
      for (int chunk = lane_index(); chunk < Layer::intermediate / 8; chunk += 32) row[chunk] = {};
    }
  }

  MOEJIT_DEVICE void lay_out_experts() {
    const int slots = params_.args.tokens * Layer::slots_per_token;
    prefix_sum<experts>(shared_.first_row, slots, [&](int expert) {
      return Layer::layout == Layout::batched ? params_.args.batch_rows : shared_.counts[expert];
    });
    shared_.tiles.count(params_, slots, [&](int expert) {
      // A caller's counts may claim more rows than there are.
      if (Layer::layout == Layout::sorted || (Layer::layout == Layout::tokens && Layer::gemm_only)) {
        shared_.counts[expert] = smaller(shared_.counts[expert], slots - shared_.first_row[expert]);
      }
      return shared_.counts[expert];
    });
  }

  const Params& params_;
  Shared& shared_;
  int first_token_;
  int end_token_;
};

template <class Layer, class Shape>
MOEJIT_DEVICE void route(const Params& params) {
  Sorter<Layer, Shape> sorter(params);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if constexpr (Layer::gemm_only) {
    sorter.template count_listed_slots<false>();
  } else {
    sorter.route();
  }
  sorter.publish_counts();
}

template <class Layer, class Shape>
MOEJIT_DEVICE void sort(const Params& params) {
  Sorter<Layer, Shape> sorter(params);
  ptx::let_next_kernel_start();  // `route` has waited, so the caller's tensors are ready
  ptx::wait_for_previous_kernel();
  sorter.add_all_blocks_counts();
  sorter.sort();
}

template <class Layer, class Shape>
MOEJIT_DEVICE void route_and_sort(const Params& params) {
  Sorter<Layer, Shape> sorter(params);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if constexpr (Layer::layout != Layout::tokens) {
    sorter.take_callers_counts();
  } else if constexpr (Layer::gemm_only) {
    sorter.template count_listed_slots<true>();
  } else {
    sorter.route();
  }
  sorter.sort();
}

}  // namespace moejit::device
